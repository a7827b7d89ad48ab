/* Dense matrices and experts for up to 16 tokens at a time, by dp4a. Bound by the bandwidth of VRAM, or of the link.
 *
 * As many blocks as fit the card stride over the tasks, so none is idle and no short wave comes last. A block brings a
 * band to shared memory in one piece, a tile for each thread at a time. A thread decodes its tile once, and then goes
 * over just the tokens that its task has. The tiles' sums are added in the order of arith.h: any other order makes a
 * hit differ from a miss.
 * A task whose expert is still in host memory first copies its own bands to the landing slot. */
#include "cuda/float_band.cuh"
#include "cuda/half_tile.cuh"
#include "cuda/watchdog.h"

namespace {

/* 128 registers a thread leave a multiprocessor room for twice the most threads. */
constexpr uint32_t MOST_THREADS = 256, LEAST_THREADS = 64, RESIDENT_THREADS = 2 * MOST_THREADS, MOST_RESIDENT = 4;
constexpr uint32_t MOST_BAND_ROWS = 128;
/* What a thread's share of the stage is at least, and for floats. */
constexpr uint32_t FLOAT_SHARE_BYTES = 128;
/* A short last tile is decoded whole, and the stage starts with a skew. */
constexpr uint32_t STAGE_SLACK_BYTES = quantised_formats::MOST_TILE_BYTES + 2 * CHUNK_BYTES;
static_assert(MOST_STEP_TOKENS / TEAM_TOKENS * LANES <= LEAST_THREADS, "a block has teams for a float row's tokens");

/* Shared memory holds the task, its sums, a sum for each token and thread, and the stage. */
struct block_layout {
    uint32_t sums_stride, tile_sums_at, stage_at, stage_bytes;

    uint32_t bytes() const {
        return stage_at + stage_bytes + STAGE_SLACK_BYTES;
    }
};

/* ---- A quantised band. Its tiles are numbered in the order of memory. */

/* `sums` is the thread's place among those of the first token. */
DEVICE void sum_tile(const product_task &task, const band &b, const uint8_t *tile, uint32_t column_tile, float *sums) {
    uint32_t columns = task.in.width - column_tile * TILE_ELEMENTS, format = b.layout.format;
    bool is_aligned = has_aligned_tiles(b.weights, b.layout.row_bytes);
#pragma unroll 1
    for (uint32_t half = 0; half < 2 && half * HALF_ELEMENTS < columns; half++) {
        half_tile h = {};
        decode_half<quantised_formats>(h, format, is_aligned, tile, half, columns);
        h.with_rule([&](auto rule) {
#pragma unroll 1
            for (uint32_t t = 0; t < task.token_count; t++) {
                const packed_tile *x = packed_row(task.in, task.sources[t]) + column_tile;
                float &sum = sums[t * blockDim.x];
                sum = add_half<decltype(rule)>(half ? sum : 0.0f, h, x, half,
                                               [](const uint4 *at) { return load_constant<uint4>(at); });
            }
        });
    }
}

/* Adds the sums of tiles `first` up to `end` to their rows. */
DEVICE void add_tiles(const task_sums &out, const float *tile_sums, uint32_t row_tiles, uint32_t first, uint32_t end) {
    uint32_t first_row = first / row_tiles, row_count = (end - 1) / row_tiles + 1 - first_row;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < row_count * out.token_count; i += blockDim.x) {
        uint32_t row = first_row + i % row_count, t = i / row_count, start = row * row_tiles;
        float &result = out.values[t * out.stride + row];
        float sum = start < first ? result : 0.0f;
        for (uint32_t tile = MAX(start, first); tile < least(start + row_tiles, end); tile++) {
            sum += tile_sums[t * blockDim.x + tile - first];
        }
        result = sum;
    }
}

DEVICE void sum_quantised_band(const product_task &task, const band &b, const block_layout &at, const task_sums &out) {
    uint32_t row_tiles = DIVIDE_UP(task.in.width, TILE_ELEMENTS), count = task.row_count * row_tiles;
    auto offset_of = [&](uint32_t tile) {
        return tile / row_tiles * b.layout.row_bytes + tile % row_tiles * b.layout.tile_bytes;
    };
    auto *tile_sums = shared_at<float>(at.tile_sums_at);
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += blockDim.x) {
        uint32_t end = least(first + blockDim.x, count), start = offset_of(first), own = first + threadIdx.x;
        const uint8_t *staged = stage_bytes(shared_at<uint4>(at.stage_at), b.weights + start, offset_of(end) - start);
        if (own < end) sum_tile(task, b, staged + (offset_of(own) - start), own % row_tiles, tile_sums + threadIdx.x);
        sync_block();
        add_tiles(out, tile_sums, row_tiles, first, end);
    }
}

/* ---- Copied experts. A band of whole steps is whole sectors, so no two tasks touch the same one. */

DEVICE void copy_from_host(const product_task &task, size_t offset, uint32_t bytes) {
    constexpr uint32_t TOGETHER = 8;
    const auto *from = reinterpret_cast<const uint4 *>(task.host_expert + offset);
    auto *to = reinterpret_cast<uint4 *>(const_cast<uint8_t *>(task.expert) + offset);
    uint32_t count = bytes / CHUNK_BYTES;
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < count; first += TOGETHER * blockDim.x) {
        uint4 chunks[TOGETHER] = {};
#pragma unroll
        for (uint32_t i = 0; i < TOGETHER; i++) {
            if (first + i * blockDim.x < count) chunks[i] = load_fresh<uint4>(from + first + i * blockDim.x);
        }
#pragma unroll
        for (uint32_t i = 0; i < TOGETHER; i++) {
            if (first + i * blockDim.x < count) store(to + first + i * blockDim.x, chunks[i]);
        }
    }
}

/* The task's bands, and with the first of gate and up the expert's vectors. */
DEVICE void land_task(const product_task &task, const expert_work &e) {
    uint32_t piece_count = !task.is_gated ? 1 : task.first_row ? 2 : 3;
#pragma unroll 1
    for (uint32_t piece = 0; piece < piece_count; piece++) {
        const band &b = task.bands[piece % 2];
        bool is_band = piece < 2;
        copy_from_host(task, is_band ? b.weights - task.expert : e.vectors_offset,
                       is_band ? task.row_count * b.layout.row_bytes : static_cast<uint32_t>(e.vectors_bytes));
    }
    sync_block();
}

/* ---- The kernel. */

/* Dense weights depend on no kernel, so a block's first band can be on its way while the kernel before still runs. */
DEVICE void prefetch_first_band(const product_work &work) {
    constexpr uint32_t LINE_BYTES = 128;
    if (!STARTS_EARLY || work.experts.rows || blockIdx.x >= work.dense.band_count) return;
    dense_matrix m = matrix_of_band(work.dense, blockIdx.x);
    uint32_t first_row = (blockIdx.x - m.first_band) * m.band_rows;
    uint32_t bytes = least(m.p.weights.rows - first_row, m.band_rows) * m.layout.row_bytes;
    const uint8_t *start = m.p.weights.data + static_cast<size_t>(first_row) * m.layout.row_bytes;
    for (uint32_t at = threadIdx.x * LINE_BYTES; at < bytes; at += blockDim.x * LINE_BYTES) prefetch_early(start + at);
}

DEVICE void run_task(const product_task &task, const product_work &work, const block_layout &at) {
    if (task.host_expert) land_task(task, work.experts);
    task_sums sums = {.values = shared_at<float>(sizeof(product_task)),
                      .stride = at.sums_stride,
                      .up_offset = STEP_ELEMENTS,
                      .token_count = task.token_count};
#pragma unroll 1
    for (uint32_t part = 0; part <= task.is_gated; part++) {
        const band &b = task.bands[part];
        task_sums own = sums;
        own.values += part * sums.up_offset;
        if (is_float_format(b.layout.format)) {
            sum_float_band(task, b, shared_at<uint4>(at.stage_at), at.stage_bytes, own);
        } else {
            sum_quantised_band(task, b, at, own);
        }
    }
    finish_task(task, work, sums);
}

/* Tasks that copy wait for the link, so they have up to half of the blocks to themselves, and no hit queues behind one.
 * Only a prompt has several launches, and it copies nothing. */
__global__ void __launch_bounds__(MOST_THREADS, RESIDENT_THREADS / MOST_THREADS)
    stream_products(uint32_t *halt, product_work work, block_layout at, uint32_t first_task, uint32_t end_task) {
    prefetch_first_band(work);
    if (is_halted(halt)) return;
    task_counts counts(work);
    uint32_t link_blocks = least(counts.copying, gridDim.x / 2);
    bool copies = blockIdx.x < link_blocks;
    uint32_t index = copies ? blockIdx.x : first_task + counts.copying + blockIdx.x - link_blocks;
    uint32_t end = copies ? counts.copying : least(counts.all, end_task);
    auto &task = shared_memory<product_task>();
#pragma unroll 1
    for (; index < end; index += copies ? link_blocks : gridDim.x - link_blocks) {
        describe_task(task, work, counts, index);
        if (task.token_count) run_task(task, work, at);
        sync_block();
    }
}

/* ---- The launch. */

/* Cuts the work into bands that give each of `threads` a tile. */
block_layout cut_for(product_work *work, uint32_t threads) {
    uint32_t token_count = least(most_tokens(*work), MOST_STEP_TOKENS);
    block_layout at = {};
    at.stage_bytes = threads * largest_over_matrices(*work, [](const row_layout &l) {
                         return is_float_format(l.format) ? FLOAT_SHARE_BYTES : MAX(l.tile_bytes, FLOAT_SHARE_BYTES);
                     });
    auto rows_for = [&](const row_layout &l) {
        if (is_float_format(l.format)) return float_rows_at_once(l.row_bytes, at.stage_bytes, threads, token_count);
        return least(MAX(threads / DIVIDE_UP(l.row_bytes, l.tile_bytes), 1u), MOST_BAND_ROWS);
    };
    const expert_work &e = work->experts;
    uint32_t expert_steps = e.rows && !e.is_up ? MAX(rows_for(e.first.layout) / STEP_ELEMENTS, 1u) : 1;
    cut_work(work, token_count, expert_steps * STEP_ELEMENTS, rows_for);

    at.sums_stride = ROUND_UP(MAX(largest_over_matrices(*work, rows_for), 2 * STEP_ELEMENTS), QUAD);
    at.tile_sums_at = sizeof(product_task) + sizeof(float) * token_count * at.sums_stride;
    at.stage_at = at.tile_sums_at + sizeof(float) * token_count * threads;
    return at;
}

} // namespace

/* A block waits for its band, so it is the largest that leaves room for another to work meanwhile. */
void cuda_stream_products(const op_batch *batch, product_work *work) {
    const auto *context = static_cast<const cuda_context *>(batch->context);
    uint32_t threads = MOST_THREADS;
    block_layout at = cut_for(work, threads);
    while (threads > LEAST_THREADS && blocks_that_fit(context, at.bytes()) < 2) {
        threads /= 2;
        at = cut_for(work, threads);
    }
    uint32_t resident = least(least(blocks_that_fit(context, at.bytes()), RESIDENT_THREADS / threads), MOST_RESIDENT);
    double task_products = 2.0 * MOST_BAND_ROWS * work->chunk_tokens * expert_input(work->experts).width;
    for_each_launch_of_tasks(batch, most_tasks(*work), task_products, PLAIN_RATE, [&](uint32_t first, uint32_t end) {
        uint32_t blocks = MAX(least(end - first, resident * context->processor_count), 2u);
        launch(batch, op_name(*work), stream_products, {blocks, threads, at.bytes()}, *work, at, first, end);
    });
}
