/* Quantised matrices times many tokens: experts and dense matrices in a prompt, and tall dense ones in a step.
 *
 * A block owns a task, and goes along it a tile of columns at a time. Each warp brings its own 16 rows, and decodes
 * them once for up to 128 tokens. The tokens come in slabs that all the warps share. The next rows and the next slab
 * are in flight meanwhile. Gate and up take half of the warps each. tile_mma.cuh has the sums on tensor cores. A card
 * without them takes the same path with dp4a. */
#include "cuda/product_task.cuh"
#include "cuda/staging.cuh"
#include "cuda/tile_mma.cuh"
#include "cuda/watchdog.h"

namespace {

constexpr uint32_t MOST_WARPS = 8, LEAST_WARPS = 4, PLAIN_TOKENS = 32;
/* The lanes that bring one row or one token, 64 bytes at a time. */
constexpr uint32_t COPY_TEAM = 4, TOKEN_CHUNKS = offsetof(packed_tile, padding) / CHUNK_BYTES;
static_assert(2 * SLAB_TOKENS == MOST_CHUNK_TOKENS && MOST_JOB_ROWS <= SLAB_TOKENS, "a task has at most two slabs");
static_assert(LEAST_WARPS / 2 * WARP_ROWS % STEP_ELEMENTS == 0, "a band of gate and up is whole steps");

ARITH constexpr uint32_t chunks_around(uint32_t bytes) {
    return DIVIDE_UP(bytes + CHUNK_BYTES - 1, CHUNK_BYTES);
}

/* Shared memory holds the task, the slabs, and each warp's stage. The sums of tensor cores take the stages' place. */
struct block_layout {
    bool uses_tensor_cores;
    uint32_t warps, slab_tokens, slab_count, row_chunks, stages_at, sums_at, sums_stride, bytes;
};

/* A warp's rows, a tile at a time. Those past the band's end repeat its last. */
struct warp_rows {
    uint4 *stage, *own; /* the second is the row that the lane decodes */
    uint32_t format, row_chunks, tile_bytes, bytes_left, own_address;
    bool is_aligned;
    const uint8_t *next[2]; /* the two rows that the lane helps to bring */

    DEVICE warp_rows(const product_task &task, const block_layout &at) : row_chunks(at.row_chunks) {
        uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, band_warps = blockDim.x / WARP >> task.is_gated;
        const band &b = task.bands[warp >= band_warps];
        auto row_at = [&](uint32_t row) {
            row = least((warp & (band_warps - 1)) * WARP_ROWS + row, task.row_count - 1);
            return b.weights + row * b.layout.row_bytes;
        };
        stage = shared_at<uint4>(at.stages_at) + warp * WARP_ROWS * row_chunks;
        own = stage + lane % WARP_ROWS * row_chunks;
        format = b.layout.format;
        tile_bytes = b.layout.tile_bytes;
        bytes_left = b.layout.row_bytes;
        own_address = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(row_at(lane % WARP_ROWS)));
        is_aligned = has_aligned_tiles(b.weights, b.layout.row_bytes);
        next[0] = row_at(lane / COPY_TEAM);
        next[1] = row_at(lane / COPY_TEAM + WARP / COPY_TEAM);
    }

    DEVICE void fetch_next() {
        constexpr uint32_t MOST_COPIES = DIVIDE_UP(chunks_around(quantised_formats::MOST_TILE_BYTES), COPY_TEAM);
        constexpr uint32_t Q4_K_CHUNKS = q4_k::BYTES / CHUNK_BYTES;
        if (bytes_left == 0) return;
        uint32_t lane = threadIdx.x % WARP, bytes = least(bytes_left, tile_bytes);
        uint4 *const to[] = {stage + lane / COPY_TEAM * row_chunks, stage + (lane + WARP) / COPY_TEAM * row_chunks};
        if (format == FORMAT_Q4_K) {
#pragma unroll
            for (uint32_t r = 0; r < 2; r++) {
                start_copies<DIVIDE_UP(Q4_K_CHUNKS, COPY_TEAM)>(to[r], reinterpret_cast<const uint4 *>(next[r]),
                                                                lane % COPY_TEAM, COPY_TEAM, Q4_K_CHUNKS);
            }
        } else {
#pragma unroll
            for (uint32_t r = 0; r < 2; r++) {
                chunk_span span(next[r], bytes);
                start_copies<MOST_COPIES>(to[r], span.first, lane % COPY_TEAM, COPY_TEAM, span.count);
            }
        }
        next[0] += bytes;
        next[1] += bytes;
        bytes_left -= bytes;
    }

    DEVICE void decode(half_tile &h, uint32_t tile, uint32_t width) const {
        const uint8_t *start = reinterpret_cast<const uint8_t *>(own) + (own_address + tile * tile_bytes) % CHUNK_BYTES;
        decode_half(h, format, is_aligned, start, lane_half(), width - tile * TILE_ELEMENTS);
    }
};

/* The task's slabs, in the order of their use: all those of one tile, and then those of the next. */
struct slab_queue {
    const product_task &task;
    uint32_t slab_tokens, token_count, tile_count, tile = 0, first_token = 0;
    uint32_t offset = sizeof(product_task), other_offset; /* of the buffer that is filled next, and of the other */

    DEVICE slab_queue(const product_task &t, const block_layout &at)
        : task(t), slab_tokens(at.slab_tokens), token_count(t.token_count),
          tile_count(DIVIDE_UP(t.in.width, TILE_ELEMENTS)),
          other_offset(offset + (at.slab_count - 1) * at.slab_tokens * sizeof(packed_tile)) {}

    DEVICE void fetch_next() {
        if (tile == tile_count) return;
        uint32_t count = least(token_count - first_token, slab_tokens);
#pragma unroll 1
        for (uint32_t t = threadIdx.x / COPY_TEAM; t < count; t += blockDim.x / COPY_TEAM) {
            const packed_tile *from = packed_row(task.in, task.sources[first_token + t]) + tile;
            start_copies<TOKEN_CHUNKS / COPY_TEAM>(shared_at<packed_tile>(offset)[t].q, from->q,
                                                   threadIdx.x % COPY_TEAM, COPY_TEAM, TOKEN_CHUNKS);
        }
        first_token += count;
        if (first_token < token_count) return;
        first_token = 0;
        tile++;
    }

    DEVICE bool looks_ahead() const {
        return offset != other_offset;
    }

    /* The whole block calls. With two buffers, each thread has finished its copies since the call before. */
    DEVICE const packed_tile *take() {
        uint32_t taken = offset;
        offset = other_offset;
        other_offset = taken;
        sync_block();
        fetch_next();
        if (!looks_ahead()) {
            finish_copies();
            sync_block();
        }
        return shared_at<packed_tile>(taken);
    }
};

/* ---- With dp4a. The lanes of second halves run a token behind, and go on with the sums of the first. */

DEVICE void add_plainly(float *totals, uint32_t stride, const half_tile &h, const packed_tile *slab, uint32_t count) {
    uint32_t half = lane_half();
    totals += threadIdx.x / WARP * WARP_ROWS + threadIdx.x % WARP_ROWS;
    h.with_rule([&](auto rule) {
        float handed = 0;
#pragma unroll 1
        for (uint32_t turn = 0; turn <= count; turn++) {
            uint32_t t = least(turn - half, count - 1);
            float sum = add_half<decltype(rule)>(half ? handed : 0.0f, h, slab + t, half,
                                                 [](const uint4 *at) { return load<uint4>(at); });
            if (half && turn) totals[t * stride] += sum;
            handed = shuffle_xor<WARP>(sum, WARP_ROWS);
        }
    });
}

/* ---- On tensor cores. */

/* The first is that of the slab in hand. A swap brings up the other, since registers cannot be indexed. */
struct task_totals {
    slab_sums first = {}, second = {};

    DEVICE void swap() {
#pragma unroll
        for (uint32_t i = 0; i < SLAB_TOKENS / MMA_TOKENS * 4; i++) {
            float held = first[i / 4][i % 4];
            first[i / 4][i % 4] = second[i / 4][i % 4];
            second[i / 4][i % 4] = held;
        }
    }
};

template <typename Kind>
DEVICE void add_tile(task_totals &totals, const row_fragments &fragments, warp_rows &rows, slab_queue &slabs) {
    row_scales<Kind> scales(rows.stage, rows.row_chunks);
    rows.fetch_next();
#pragma unroll 1
    for (uint32_t first = 0; first < slabs.token_count; first += SLAB_TOKENS) {
        if (first) finish_copies();
        add_slab(totals.first, fragments, scales, slabs.take(), slabs.token_count - first);
        if (slabs.token_count > SLAB_TOKENS) totals.swap();
    }
}

/* ---- The kernel. Its loop has one switch on the format, for both kinds of arithmetic. */

__global__ void __launch_bounds__(MOST_WARPS *WARP, 1)
    tile_products(uint32_t *halt, product_work work, block_layout at, uint32_t first_task) {
    if (is_halted(halt)) return;
    task_counts counts(work);
    if (first_task + blockIdx.x >= counts.all) return;
    auto &task = shared_memory<product_task>();
    describe_task(task, work, counts, first_task + blockIdx.x);
    if (task.token_count == 0) return;

    warp_rows rows(task, at);
    slab_queue slabs(task, at);
    rows.fetch_next();
    if (slabs.looks_ahead()) slabs.fetch_next();
    bool is_plain = !HAS_TENSOR_CORES || !at.uses_tensor_cores;
    uint32_t kind = kind_among(quantised_formats(), rows.format);
    auto *sums = shared_at<float>(at.sums_at);
    for (uint32_t i = threadIdx.x; is_plain && i < slabs.token_count * at.sums_stride; i += blockDim.x) sums[i] = 0.0f;

    task_totals totals;
#pragma unroll 1
    for (uint32_t tile = 0; tile < slabs.tile_count; tile++) {
        finish_copies();
        sync_warp();
        row_fragments fragments;
        if (!is_plain && rows.format == FORMAT_Q4_K) {
            take_q4_k(fragments, rows.own);
        } else {
            half_tile h = {};
            rows.decode(h, tile, task.in.width);
            if (is_plain) {
                sync_warp();
                rows.fetch_next();
                add_plainly(sums, at.sums_stride, h, slabs.take(), slabs.token_count);
                continue;
            }
            pass_through_stage(fragments, h, rows.own);
        }
        tile_kinds::choose(kind, [&](auto k) { add_tile<decltype(k)>(totals, fragments, rows, slabs); });
    }

#pragma unroll 1
    for (uint32_t first = 0; first < slabs.token_count; first += SLAB_TOKENS) {
        task_sums slab = {.values = sums,
                          .stride = at.sums_stride,
                          .up_offset = blockDim.x / WARP / 2 * WARP_ROWS,
                          .first_token = first,
                          .token_count = least(slabs.token_count - first, SLAB_TOKENS)};
        if (!is_plain) {
            sync_block();
            store_slab_sums(sums + threadIdx.x / WARP * WARP_ROWS, slab.stride, totals.first, slab.token_count);
            memcpy(totals.first, totals.second, sizeof totals.first);
        }
        finish_task(task, work, slab);
    }
}

/* ---- The launch. */

block_layout lay_out(const product_work &work, bool uses_tensor_cores, uint32_t warps, uint32_t slab_count) {
    uint32_t most_slab_tokens = uses_tensor_cores ? SLAB_TOKENS : PLAIN_TOKENS;
    uint32_t row_chunks = chunks_around(largest_over_matrices(work, [](const row_layout &l) { return l.tile_bytes; }));
    block_layout at = {};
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
block_layout choose_layout(const op_batch *batch, const product_work &work, uint32_t width) {
    constexpr uint32_t MOST_SHORT_WIDTH = 4 * TILE_ELEMENTS;
    const auto *context = static_cast<const cuda_context *>(batch->context);
    bool uses_tensor_cores = has_fast_path(batch, FAST_EXPERTS);
    bool prefers_large = is_long_ubatch(batch) && width > MOST_SHORT_WIDTH;
    for (uint32_t warps = prefers_large ? MOST_WARPS : LEAST_WARPS; warps <= MOST_WARPS; warps *= 2) {
        for (uint32_t slab_count = 2; slab_count; slab_count--) {
            block_layout at = lay_out(work, uses_tensor_cores, warps, slab_count);
            if (blocks_that_fit(context, at.bytes) * warps >= MOST_WARPS) return at;
        }
    }
    return lay_out(work, uses_tensor_cores, LEAST_WARPS, 1);
}

} // namespace

uint32_t cuda_tile_kind(uint32_t format) {
    return kind_among(quantised_formats(), format);
}

void cuda_tile_products(const op_batch *batch, product_work *work) {
    uint32_t width = MAX(expert_input(work->experts).width, work->dense.in.width);
    block_layout at = choose_layout(batch, *work, width);
    uint32_t rows = at.warps * WARP_ROWS, chunk_tokens = at.uses_tensor_cores ? MOST_CHUNK_TOKENS : PLAIN_TOKENS;
    cut_work(work, chunk_tokens, work->experts.is_up ? rows / 2 : rows, [=](const row_layout &) { return rows; });
    double task_products = 1.0 * rows * chunk_tokens * width, rate = at.uses_tensor_cores ? TENSOR_RATE : PLAIN_RATE;
    for_each_launch_of_tasks(batch, most_tasks(*work), task_products, rate, [&](uint32_t first, uint32_t end) {
        launch(batch, op_name(*work), tile_products, {end - first, at.warps * WARP, at.bytes}, *work, at, first);
    });
}
