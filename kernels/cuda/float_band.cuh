/* A band of F32, F16 or BF16 rows times up to 16 tokens, with the bits of arith.h.
 *
 * A team of 16 lanes owns a row and up to four tokens, and lane i holds their partial sums i. Such matrices are mostly
 * small, as a router is, and bound by latency. So whole rows come to shared memory in one trip, and a team asks for a
 * tile of its inputs before it uses any. */
#pragma once

#include "cuda/formats.cuh"
#include "cuda/product_task.cuh"
#include "cuda/staging.cuh"

constexpr uint32_t TEAM_TOKENS = 4;

/* The rows that a block takes at once. One that is longer than the stage goes alone, in segments. */
ARITH uint32_t float_rows_at_once(uint32_t row_bytes, uint32_t room_bytes, uint32_t threads, uint32_t token_count) {
    return least(MAX(room_bytes / row_bytes, 1u), threads / LANES / DIVIDE_UP(token_count, TEAM_TOKENS));
}

template <typename Format, uint32_t TOKENS, uint32_t DEPTH>
DEVICE void add_columns(float (&sums)[TEAM_TOKENS], const uint8_t *row, const float *const (&inputs)[TEAM_TOKENS],
                        uint32_t first) {
    float x[DEPTH][TOKENS];
#pragma unroll
    for (uint32_t i = 0; i < DEPTH * TOKENS; i++) {
        x[i / TOKENS][i % TOKENS] = load_constant<float>(inputs[i % TOKENS] + first + i / TOKENS * LANES);
    }
    row += bytes_of<Format>(first);
#pragma unroll
    for (uint32_t i = 0; i < DEPTH; i++) {
        float weight = Format::element(row + bytes_of<Format>(i * LANES));
#pragma unroll
        for (uint32_t t = 0; t < TOKENS; t++) sums[t] = fmaf(weight, x[i][t], sums[t]);
    }
}

template <typename Format, uint32_t TOKENS>
DEVICE void add_segment(float (&sums)[TEAM_TOKENS], const uint8_t *row, const float *const (&inputs)[TEAM_TOKENS],
                        uint32_t columns) {
    constexpr uint32_t DEPTH = TILE_ELEMENTS / LANES;
    uint32_t column = threadIdx.x % LANES;
#pragma unroll 1
    for (; column < columns / TILE_ELEMENTS * TILE_ELEMENTS; column += TILE_ELEMENTS) {
        add_columns<Format, TOKENS, DEPTH>(sums, row, inputs, column);
    }
#pragma unroll 1
    for (; column < columns; column += LANES) add_columns<Format, TOKENS, 1>(sums, row, inputs, column);
}

/* Rows `first` up to `end`, which are no more than float_rows_at_once. */
DEVICE void sum_float_rows(const product_task &task, const band &b, uint4 *stage, uint32_t room_bytes,
                           const task_sums &out, uint32_t first, uint32_t end) {
    uint32_t team = threadIdx.x / LANES, row = team % (end - first), first_token = team / (end - first) * TEAM_TOKENS;
    uint32_t row_bytes = b.layout.row_bytes, element_bytes = b.layout.tile_bytes / TILE_ELEMENTS;
    uint32_t segment_bytes = row_bytes <= room_bytes ? row_bytes : room_bytes - room_bytes % b.layout.tile_bytes;
    float sums[TEAM_TOKENS] = {};
#pragma unroll 1
    for (uint32_t done = 0; done < row_bytes; done += segment_bytes) {
        uint32_t bytes = least(row_bytes - done, segment_bytes);
        const uint8_t *staged =
            stage_bytes(stage, b.weights + (static_cast<size_t>(first) * row_bytes + done), bytes * (end - first));
        if (first_token < task.token_count) {
            const float *inputs[TEAM_TOKENS]; /* a short team repeats the last token */
#pragma unroll
            for (uint32_t t = 0; t < TEAM_TOKENS; t++) {
                size_t source = task.sources[least(first_token + t, task.token_count - 1)];
                inputs[t] = task.in.values + source * task.in.width + done / element_bytes;
            }
            float_formats::choose(b.layout.format, [&](auto f) {
                using Format = decltype(f);
                if (task.token_count == 1) {
                    add_segment<Format, 1>(sums, staged + row * bytes, inputs, bytes / Format::BYTES);
                } else {
                    add_segment<Format, TEAM_TOKENS>(sums, staged + row * bytes, inputs, bytes / Format::BYTES);
                }
            });
        }
        sync_block();
    }
#pragma unroll
    for (uint32_t t = 0; t < TEAM_TOKENS; t++) {
        if (first_token + t >= task.token_count) break;
        float sum = team_sum<LANES>(sums[t]);
        if (threadIdx.x % LANES == 0) out.values[(first_token + t) * out.stride + first + row] = sum;
    }
}

/* The whole block calls. `room_bytes` is the size of the stage. */
DEVICE void sum_float_band(const product_task &task, const band &b, uint4 *stage, uint32_t room_bytes,
                           const task_sums &out) {
    uint32_t at_once = float_rows_at_once(b.layout.row_bytes, room_bytes, blockDim.x, task.token_count);
#pragma unroll 1
    for (uint32_t first = 0; first < task.row_count; first += at_once) {
        sum_float_rows(task, b, stage, room_bytes, out, first, least(first + at_once, task.row_count));
    }
}
