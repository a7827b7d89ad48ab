/* Quantised matrices times many tokens: experts and dense matrices in a prompt, and tall dense ones in a step.
 *
 * A block owns a task, and goes along it a tile of columns at a time. Each warp brings its own 16 rows, and decodes
 * them once for up to 64 tokens, which all the warps share. The next tile is in flight meanwhile. Gate and up take half
 * of the warps each. tile_mma.cuh has the sums on tensor cores. A card without them takes dp4a, and so do a gate and an
 * up of different kinds, since a block's warps must meet at the same barriers. */
#include "cuda/tile_feed.cuh"
#include "cuda/watchdog.h"

namespace {

constexpr uint32_t MOST_THREADS = MOST_WARPS * WARP, PLAIN_TOKENS = 32;
static_assert(SLAB_TOKENS == MOST_CHUNK_TOKENS, "a slab is a tile of all the task's tokens");
static_assert(LEAST_WARPS / 2 * WARP_ROWS % STEP_ELEMENTS == 0, "a band of gate and up is whole steps");

/* False when the block has nothing to do. */
DEVICE bool begin_task(uint32_t *halt, const product_work &work, uint32_t index) {
    if (is_halted(halt)) return false;
    task_counts counts(work);
    if (index >= counts.all) return false;
    auto &task = shared_memory<product_task>();
    describe_task(task, work, counts, index);
    return task.token_count;
}

DEVICE task_sums sums_of(const product_task &task, const tile_layout &at) {
    return {.values = shared_at<float>(at.sums_at),
            .stride = at.sums_stride,
            .up_offset = at.warps / 2 * WARP_ROWS,
            .token_count = task.token_count};
}

/* ---- On tensor cores. */

template <typename Kind> DEVICE void add_tiles(slab_sums &totals, const product_task &task, const tile_layout &at) {
    using formats = formats_of_kind<Kind>;
    warp_rows rows(task, at);
    uint4 starts = load_dot_starts(rows.stage);
    rows.fetch_next<formats>();
    slab_queue slabs(task, at);
#pragma unroll 1
    for (uint32_t tile = 0; tile < slabs.tile_count; tile++) {
        finish_copies();
        sync_warp();
        row_fragments fragments;
        if constexpr (Kind::IS_Q4_K) {
            take_q4_k(fragments, rows.own);
        } else {
            half_tile h = {};
            rows.decode<formats>(h, tile, task.in.width);
            pass_through_stage<Kind>(fragments, h, rows.own);
        }
        row_scales<Kind> scales(rows.stage, rows.row_chunks, starts);
        bool has_next = tile + 1 < slabs.tile_count;
        if (has_next) rows.fetch_next<formats>();
        add_slab(totals, fragments, scales, slabs.take(has_next), slabs.token_count);
    }
}

__global__ void __launch_bounds__(MOST_THREADS, 1)
    tile_products(uint32_t *halt, product_work work, tile_layout at, uint32_t first_task) {
    if (!HAS_TENSOR_CORES || !begin_task(halt, work, first_task + blockIdx.x)) return;
    const auto &task = shared_memory<product_task>();
    slab_sums totals = {};
    tile_kinds::choose(kind_among(quantised_formats(), task.bands[0].layout.format),
                       [&](auto kind) { add_tiles<decltype(kind)>(totals, task, at); });
    task_sums sums = sums_of(task, at);
    sync_block();
    store_slab_sums(sums.values + threadIdx.x / WARP * WARP_ROWS, sums.stride, totals, sums.token_count);
    finish_task(task, work, sums);
}

/* ---- With dp4a. The lanes of second halves run a token behind, and go on with the sums of the first. */

DEVICE void add_plainly(const task_sums &sums, const half_tile &h, const packed_tile *slab) {
    uint32_t half = lane_half(), count = sums.token_count;
    float *totals = sums.values + threadIdx.x / WARP * WARP_ROWS + threadIdx.x % WARP_ROWS;
    h.with_rule([&](auto rule) {
        float handed = 0;
#pragma unroll 1
        for (uint32_t turn = 0; turn <= count; turn++) {
            uint32_t t = least(turn - half, count - 1);
            float sum = add_half<decltype(rule)>(half ? handed : 0.0f, h, slab + t, half,
                                                 [](const uint4 *at) { return load<uint4>(at); });
            if (half && turn) totals[t * sums.stride] += sum;
            handed = shuffle_xor<WARP>(sum, WARP_ROWS);
        }
    });
}

__global__ void __launch_bounds__(MOST_THREADS, 1)
    tile_products_plainly(uint32_t *halt, product_work work, tile_layout at, uint32_t first_task) {
    if (!begin_task(halt, work, first_task + blockIdx.x)) return;
    const auto &task = shared_memory<product_task>();
    warp_rows rows(task, at);
    rows.fetch_next<quantised_formats>();
    slab_queue slabs(task, at);
    task_sums sums = sums_of(task, at);
    for (uint32_t i = threadIdx.x; i < sums.token_count * sums.stride; i += blockDim.x) sums.values[i] = 0.0f;
#pragma unroll 1
    for (uint32_t tile = 0; tile < slabs.tile_count; tile++) {
        finish_copies();
        sync_warp();
        half_tile h = {};
        rows.decode<quantised_formats>(h, tile, task.in.width);
        sync_warp();
        bool has_next = tile + 1 < slabs.tile_count;
        if (has_next) rows.fetch_next<quantised_formats>();
        add_plainly(sums, h, slabs.take(has_next));
    }
    finish_task(task, work, sums);
}

/* ---- The launch. */

tile_layout lay_out(const product_work &work, bool uses_tensor_cores, uint32_t warps, uint32_t slab_count) {
    uint32_t most_slab_tokens = uses_tensor_cores ? SLAB_TOKENS : PLAIN_TOKENS;
    uint32_t row_chunks = chunks_around(largest_over_matrices(work, [](const row_layout &l) { return l.tile_bytes; }));
    tile_layout at = {};
    at.uses_tensor_cores = uses_tensor_cores;
    at.slab_tokens = least(ROUND_UP(most_tokens(work), MMA_TOKENS), most_slab_tokens);
    at.warps = warps;
    at.slab_count = slab_count;
    /* Odd numbers of chunks spread the rows over the banks. */
    at.row_chunks = MAX(row_chunks, uses_tensor_cores ? DECODED_CHUNKS : 0) | 1;
    at.sums_stride = warps * WARP_ROWS + QUAD;
    at.stages_at = sizeof(product_task) + sizeof(packed_tile) * slab_count * at.slab_tokens;
    uint32_t stages_end = at.stages_at + warps * WARP_ROWS * at.row_chunks * CHUNK_BYTES;
    at.sums_at = uses_tensor_cores ? at.stages_at : stages_end;
    at.bytes = MAX(stages_end, at.sums_at + sizeof(float) * at.slab_tokens * at.sums_stride);
    return at;
}

/* The first choice that gives a multiprocessor MOST_WARPS, or else the smallest. A large block reads the tokens least
 * often. Two small ones hide each other's waits, which matters more in a step and over short rows. */
tile_layout choose_layout(const op_batch *batch, const product_work &work, uint32_t width) {
    constexpr uint32_t MOST_SHORT_WIDTH = 4 * TILE_ELEMENTS;
    const auto *context = static_cast<const cuda_context *>(batch->context);
    auto kind = [](const expert_matrix &m) { return kind_among(quantised_formats(), m.layout.format); };
    bool uses_tensor_cores =
        has_fast_path(batch, FAST_PRODUCTS) && kind(work.experts.first) == kind(work.experts.second);
    bool prefers_large = is_long_ubatch(batch) && width > MOST_SHORT_WIDTH;
    for (uint32_t warps = prefers_large ? MOST_WARPS : LEAST_WARPS; warps <= MOST_WARPS; warps *= 2) {
        for (uint32_t slab_count = 2; slab_count; slab_count--) {
            tile_layout at = lay_out(work, uses_tensor_cores, warps, slab_count);
            if (blocks_that_fit(context, at.bytes) * warps >= MOST_WARPS) return at;
        }
    }
    return lay_out(work, uses_tensor_cores, LEAST_WARPS, 1);
}

} // namespace

void cuda_tile_products(const op_batch *batch, product_work *work) {
    uint32_t width = MAX(expert_input(work->experts).width, work->dense.in.width);
    tile_layout at = choose_layout(batch, *work, width);
    uint32_t rows = at.warps * WARP_ROWS, chunk_tokens = at.slab_tokens;
    cut_work(work, chunk_tokens, work->experts.is_up ? rows / 2 : rows, [=](const row_layout &) { return rows; });
    double task_products = 1.0 * rows * chunk_tokens * width, rate = at.uses_tensor_cores ? TENSOR_RATE : PLAIN_RATE;
    for_each_launch_of_tasks(batch, most_tasks(*work), task_products, rate, [&](uint32_t first, uint32_t end) {
        launch(batch, op_name(*work), at.uses_tensor_cores ? tile_products : tile_products_plainly,
               {end - first, at.warps * WARP, at.bytes}, *work, at, first);
    });
}
