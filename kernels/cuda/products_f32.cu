/* F32 matrices, such as routers, in a long ubatch: all of an op's in one launch.
 *
 * A block owns 64 rows by 64 tokens, and a thread 4 by 4 of them, each 16 apart. They go 32 columns at a time through
 * shared memory, with the next in flight. An output is one sum in the order of the columns, whatever the card. */
#include "cuda/product_task.cuh"
#include "cuda/staging.cuh"
#include "cuda/watchdog.h"

namespace {

constexpr uint32_t SIDE = 64, SPREAD = 16, OWNED = SIDE / SPREAD, THREADS = SPREAD * SPREAD;
constexpr uint32_t ROW_CHUNKS = STEP_ELEMENTS / QUAD, COPY_TEAM = THREADS / SIDE;

/* An odd number of chunks spreads the rows over the banks. */
using panel = uint4[SIDE][ROW_CHUNKS | 1];

struct block_memory {
    product_task task;
    panel weights[2], inputs[2];
};
constexpr uint32_t SUMS_STRIDE = SIDE + QUAD;
static_assert(sizeof(float) * SIDE * SUMS_STRIDE <= sizeof block_memory::weights, "the sums take the weights' place");

DEVICE void add_panels(float (&sums)[OWNED][OWNED], const panel &weights, const panel &inputs) {
#pragma unroll 2
    for (uint32_t c = 0; c < ROW_CHUNKS; c++) {
        float4 w[OWNED], x[OWNED];
#pragma unroll
        for (uint32_t i = 0; i < OWNED; i++) {
            w[i] = load<float4>(&weights[threadIdx.x % SPREAD + i * SPREAD][c]);
            x[i] = load<float4>(&inputs[threadIdx.x / SPREAD + i * SPREAD][c]);
        }
#pragma unroll
        for (uint32_t i = 0; i < OWNED * OWNED; i++) {
            sums[i / OWNED][i % OWNED] = quad_dot(w[i % OWNED], x[i / OWNED], sums[i / OWNED][i % OWNED]);
        }
    }
}

/* Rows and tokens past the task's repeat its last. */
__global__ void __launch_bounds__(THREADS, 2) multiply_f32(uint32_t *halt, product_work work, uint32_t first_task) {
    if (is_halted(halt)) return;
    auto &memory = shared_memory<block_memory>();
    const product_task &task = memory.task;
    if (threadIdx.x < WARP) describe_dense_task(memory.task, work, first_task + blockIdx.x);
    sync_block();
    if (task.token_count == 0) return;

    uint32_t width = task.in.width, copied = threadIdx.x / COPY_TEAM;
    const auto *row =
        reinterpret_cast<const uint4 *>(task.bands[0].weights) + least(copied, task.row_count - 1) * (width / QUAD);
    const auto *token = reinterpret_cast<const uint4 *>(task.in.values) +
                        static_cast<size_t>(task.sources[least(copied, task.token_count - 1)]) * (width / QUAD);
    auto fetch = [&](uint32_t step) {
        uint32_t first = threadIdx.x % COPY_TEAM, done = step * ROW_CHUNKS;
        start_copies<ROW_CHUNKS / COPY_TEAM, COPY_TEAM>(memory.weights[step % 2][copied], row + done, first,
                                                        ROW_CHUNKS);
        start_copies<ROW_CHUNKS / COPY_TEAM, COPY_TEAM>(memory.inputs[step % 2][copied], token + done, first,
                                                        ROW_CHUNKS);
    };
    float sums[OWNED][OWNED] = {};
    fetch(0);
#pragma unroll 1
    for (uint32_t step = 0; step < width / STEP_ELEMENTS; step++) {
        finish_copies();
        sync_block();
        if (step + 1 < width / STEP_ELEMENTS) fetch(step + 1);
        add_panels(sums, memory.weights[step % 2], memory.inputs[step % 2]);
    }

    sync_block();
    auto *out = reinterpret_cast<float *>(memory.weights);
#pragma unroll
    for (uint32_t i = 0; i < OWNED * OWNED; i++) {
        uint32_t t = threadIdx.x / SPREAD + i / OWNED * SPREAD, r = threadIdx.x % SPREAD + i % OWNED * SPREAD;
        out[t * SUMS_STRIDE + r] = sums[i / OWNED][i % OWNED];
    }
    sync_block();
    store_products(task, {.values = out, .stride = SUMS_STRIDE, .up_offset = 0, .token_count = task.token_count});
}

} // namespace

void cuda_multiply_f32(const op_batch *batch, product_work *work) {
    cut_work(work, SIDE, SIDE, [](const row_layout &) { return SIDE; });
    double task_products = 1.0 * SIDE * SIDE * work->dense.in.width;
    for_each_launch_of_tasks(batch, most_tasks(*work), task_products, PLAIN_RATE, [&](uint32_t first, uint32_t end) {
        launch(batch, "multiply", multiply_f32, {end - first, THREADS, sizeof(block_memory)}, *work, first);
    });
}
