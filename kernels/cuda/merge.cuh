/* The weighted sum of a token's experts. A block owns a token, and a thread four columns at a time. */
#pragma once

#include "cuda/quad.cuh"

/* An output may lie across the link, so a group of them is asked for before any is used. */
constexpr uint32_t USE_GROUP = 8;

DEVICE void merge_quad(const merge_args &a, size_t token, uint32_t column) {
    float4 y = quad_of(0.0f);
    for (uint32_t rank = 0; rank < a.top_k; rank += USE_GROUP) {
        size_t use = token * a.top_k + rank;
        float4 outputs[USE_GROUP] = {};
#pragma unroll
        for (uint32_t i = 0; i < USE_GROUP; i++) {
            if (rank + i < a.top_k) outputs[i] = load_fresh<float4>(a.use_outputs[use + i] + column);
        }
#pragma unroll
        for (uint32_t i = 0; i < USE_GROUP; i++) {
            if (rank + i < a.top_k) y = quad_fma(a.weights[use + i], outputs[i], y);
        }
    }
    size_t at = token * a.width + column;
    if (a.shared) {
        y = quad_fma(a.shared_gate ? arith_sigmoid(a.shared_gate[token]) : 1.0f, load<float4>(a.shared + at), y);
    }
    store(a.out + at, a.residual_scale != 0.0f ? quad_fma(a.residual_scale, y, load<float4>(a.out + at)) : y);
}

DEVICE void merge_row(const merge_args &a) {
    for (uint32_t i = threadIdx.x * QUAD; i < a.width; i += blockDim.x * QUAD) merge_quad(a, blockIdx.x, i);
}
