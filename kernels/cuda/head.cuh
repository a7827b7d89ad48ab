/* One head in the shared memory of a block that is one warp, where RoPE can reach both halves of a pair. */
#pragma once

#include "cuda/formats.cuh"

using head_memory = float[MOST_HEAD_WIDTH];

DEVICE void read_head(float *head, const float *from, const attention_layer &l, bool is_normalised,
                      const float *weight) {
    float squares = 0;
    for (uint32_t i = threadIdx.x; i < l.head_width; i += WARP) {
        head[i] = from[i];
        squares = fmaf(head[i], head[i], squares);
    }
    if (is_normalised) {
        float factor = inverse_rms(team_sum<WARP>(squares), l.head_width, l.epsilon);
        for (uint32_t i = threadIdx.x; i < l.head_width; i += WARP) {
            head[i] = head[i] * factor * (weight ? weight[i] : 1.0f);
        }
    }
    sync_warp();
}

DEVICE void rotate(float *head, const attention_layer &l, uint32_t position) {
    for (uint32_t n = threadIdx.x; n < l.rope_pair_count; n += WARP) {
        uint32_t first = l.rope_pairs_are_adjacent ? 2 * n : n;
        uint32_t second = first + (l.rope_pairs_are_adjacent ? 1 : l.rope_pair_count);
        float sine, cosine, a = head[first], b = head[second];
        sincosf(static_cast<float>(position) * l.rope_rates[n], &sine, &cosine);
        head[first] = a * cosine - b * sine;
        head[second] = a * sine + b * cosine;
    }
    sync_warp();
}

template <typename Format> DEVICE void encode_head(uint8_t *cache, size_t index, const float *head, uint32_t width) {
    uint8_t *row = cache + index * bytes_of<Format>(width);
    for (uint32_t i = threadIdx.x * Format::ELEMENTS; i < width; i += WARP * Format::ELEMENTS) {
        Format::encode(row + bytes_of<Format>(i), head + i);
    }
}
