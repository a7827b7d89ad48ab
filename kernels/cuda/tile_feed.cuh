/* How a block of products_tiled.cu brings a task's rows and tokens to shared memory, a tile of columns at a time. */
#pragma once

#include "cuda/product_task.cuh"
#include "cuda/staging.cuh"
#include "cuda/tile_mma.cuh"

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

    template <typename Formats> DEVICE void fetch_next() {
        constexpr uint32_t MOST_COPIES = DIVIDE_UP(chunks_around(Formats::MOST_TILE_BYTES), COPY_TEAM);
        constexpr uint32_t Q4_K_CHUNKS = q4_k::BYTES / CHUNK_BYTES;
        if (bytes_left == 0) return;
        uint32_t lane = threadIdx.x % WARP, bytes = least(bytes_left, tile_bytes);
        uint4 *const to[] = {stage + lane / COPY_TEAM * row_chunks, stage + (lane + WARP) / COPY_TEAM * row_chunks};
        if (Formats::has(FORMAT_Q4_K) && format == FORMAT_Q4_K) {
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

    template <typename Formats> DEVICE void decode(half_tile &h, uint32_t tile, uint32_t width) const {
        const uint8_t *start = reinterpret_cast<const uint8_t *>(own) + (own_address + tile * tile_bytes) % CHUNK_BYTES;
        decode_half<Formats>(h, format, is_aligned, start, lane_half(), width - tile * TILE_ELEMENTS);
    }
};

/* The task's slabs, in the order of their use: all those of one tile, and then those of the next. */
struct slab_queue {
    const product_task &task;
    uint32_t slab_tokens, token_count, tile_count, tile = 0, first_token = 0;
    uint32_t offset = sizeof(product_task), other_offset; /* of the buffer that is filled next, and of the other */

    DEVICE slab_queue(const product_task &t, const tile_layout &at)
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
