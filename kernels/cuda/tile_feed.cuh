/* How a block of products_tiled.cu brings a task's rows and tokens to shared memory, a tile of columns at a time. */
#pragma once

#include "cuda/product_task.cuh"
#include "cuda/staging.cuh"
#include "cuda/tile_mma.cuh"

constexpr uint32_t MOST_WARPS = 8, LEAST_WARPS = 4;
/* The lanes that bring one row or one token, 64 bytes at a time. */
constexpr uint32_t COPY_TEAM = 4, TOKEN_CHUNKS = offsetof(packed_tile, padding) / CHUNK_BYTES;

ARITH constexpr uint32_t chunks_around(uint32_t bytes) {
    return DIVIDE_UP(bytes + CHUNK_BYTES - 1, CHUNK_BYTES);
}

/* Shared memory holds the task, the slabs, and each warp's stage. The sums of tensor cores take the stages' place. */
struct tile_layout {
    bool uses_tensor_cores;
    uint32_t warps, slab_tokens, slab_count, row_chunks, stages_at, sums_at, sums_stride, bytes;
};

/* A warp's rows, a tile at a time. Those past the band's end repeat its last. */
struct warp_rows {
    uint4 *stage, *own; /* the second is the row that the lane decodes */
    uint32_t format, row_chunks, tile_bytes, bytes_left, own_address;
    bool is_aligned;
    const uint8_t *next[2]; /* the two rows that the lane helps to bring */

    DEVICE warp_rows(const product_task &task, const tile_layout &at) : row_chunks(at.row_chunks) {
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

    /* There must be a next tile. */
    template <typename Formats> DEVICE void fetch_next() {
        constexpr bool IS_Q4_K = std::is_same_v<Formats, format_list<q4_k>>;
        constexpr uint32_t MOST_COPIES = DIVIDE_UP(chunks_around(Formats::MOST_TILE_BYTES), COPY_TEAM);
        uint32_t member = threadIdx.x % COPY_TEAM, bytes = IS_Q4_K ? q4_k::BYTES : least(bytes_left, tile_bytes);
        uint4 *to = stage + threadIdx.x % WARP / COPY_TEAM * row_chunks;
#pragma unroll
        for (uint32_t r = 0; r < 2; r++, to += WARP / COPY_TEAM * row_chunks) {
            chunk_span span(next[r], bytes, IS_Q4_K);
            if (member < span.count) start_copies<MOST_COPIES, COPY_TEAM>(to, span.first, member, span.count);
            next[r] += bytes;
        }
        bytes_left -= bytes;
    }

    template <typename Formats> DEVICE void decode(half_tile &h, uint32_t tile, uint32_t width) const {
        const uint8_t *start = reinterpret_cast<const uint8_t *>(own) + (own_address + tile * tile_bytes) % CHUNK_BYTES;
        decode_half<Formats>(h, format, is_aligned, start, lane_half(), width - tile * TILE_ELEMENTS);
    }
};

/* A slab is one tile of all the task's tokens. With two buffers, the next is in flight while one is used. */
struct slab_queue {
    static constexpr uint32_t PASSES = SLAB_TOKENS * COPY_TEAM / (LEAST_WARPS * WARP);
    uint32_t token_count, tile_count;
    uint32_t filled = 0, second_buffer; /* in bytes from the first buffer. The second is 0 where there is only one */
    const packed_tile *next[PASSES];    /* the tokens that the lane helps to bring */

    DEVICE slab_queue(const product_task &task, const tile_layout &at)
        : token_count(task.token_count), tile_count(DIVIDE_UP(task.in.width, TILE_ELEMENTS)),
          second_buffer((at.slab_count - 1) * at.slab_tokens * sizeof(packed_tile)) {
#pragma unroll
        for (uint32_t i = 0; i < PASSES; i++) {
            next[i] = packed_row(task.in, task.sources[least(own_token(i), token_count - 1)]);
        }
        if (second_buffer) fetch_next();
    }

    static DEVICE uint32_t own_token(uint32_t pass) {
        return (threadIdx.x + pass * blockDim.x) / COPY_TEAM;
    }

    static DEVICE packed_tile *buffer(uint32_t offset) {
        return reinterpret_cast<packed_tile *>(shared_at<uint8_t>(sizeof(product_task)) + offset);
    }

    DEVICE void fetch_next() {
#pragma unroll
        for (uint32_t i = 0; i < PASSES && own_token(i) < token_count; i++) {
            start_copies<TOKEN_CHUNKS / COPY_TEAM, COPY_TEAM>(buffer(filled)[own_token(i)].q, next[i]++->q,
                                                              threadIdx.x % COPY_TEAM, TOKEN_CHUNKS);
        }
    }

    /* The whole block calls, for each tile in turn. Each thread has finished its copies since the call before. */
    DEVICE const packed_tile *take(bool has_next) {
        const packed_tile *taken = buffer(filled);
        filled ^= second_buffer;
        sync_block();
        if (has_next || !second_buffer) fetch_next();
        if (!second_buffer) {
            finish_copies();
            sync_block();
        }
        return taken;
    }
};
