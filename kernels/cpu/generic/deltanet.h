/* Gated DeltaNet, a head at a time and token by token, so that a prompt keeps the head's state in the cache. */
#pragma once

#include "cpu/generic/elementwise.h"

static void convolve(const op_batch *batch, const deltanet_layer *l, float *qkv, uint32_t head) {
    size_t width = l->head_width, last = l->conv_taps - 1, first_channel = head * width;
    size_t channels = (2 * (size_t)l->key_head_count + l->value_head_count) * width;
    float taps[MOST_CONV_TAPS][MOST_STATE_WIDTH];
    for (size_t n = 0; n <= last; n++) {
        for (size_t c = 0; c < width; c++) taps[n][c] = l->conv[(first_channel + c) * l->conv_taps + n];
    }
    for (size_t t = 0; t < batch->token_count; t++) {
        float *row = qkv + t * channels + first_channel, sums[MOST_STATE_WIDTH] = {0};
        float *history = l->history + batch->positions[t].sequence * last * channels + first_channel;
        for (size_t n = 0; n <= last; n++) {
            float *in = n < last ? history + n * channels : row;
            if (n < last && batch->positions[t].position == 0) memset(in, 0, width * sizeof(float));
            for (size_t c = 0; c < width; c++) sums[c] = fmaf(taps[n][c], in[c], sums[c]);
            if (n) memcpy(history + (n - 1) * channels, in, width * sizeof(float));
        }
        for (size_t c = 0; c < width; c++) row[c] = arith_silu(sums[c]);
        if (head >= 2 * l->key_head_count) continue;
        float factor = norm_factor(dot_floats(row, row, width), l->epsilon);
        for (size_t c = 0; c < width; c++) row[c] *= factor;
    }
}

enum { WIDE_VECTORS = 4, WIDE_STRIP = WIDE_VECTORS * VECTOR_LANES };

/* On one strip of the state's columns, which learn independently. */
INLINE void apply_delta_rule(float *out, float *state, const float *q, const float *k, const float *v, size_t width,
                             float decay, float beta, size_t vectors) {
    floats recalled[WIDE_VECTORS] = {0}, correction[WIDE_VECTORS], answer[WIDE_VECTORS] = {0};
    for (size_t i = 0; i < width; i++) {
        UNROLLED for (size_t j = 0; j < vectors; j++) {
            recalled[j] =
                floats_fma(floats_load(state + i * width + j * VECTOR_LANES), floats_splat(k[i]), recalled[j]);
        }
    }
    UNROLLED for (size_t j = 0; j < vectors; j++) {
        correction[j] = (floats_load(v + j * VECTOR_LANES) - recalled[j] * decay) * beta;
    }
    for (size_t i = 0; i < width; i++) {
        UNROLLED for (size_t j = 0; j < vectors; j++) {
            float *at = state + i * width + j * VECTOR_LANES;
            floats learnt = floats_fma(floats_splat(k[i]), correction[j], floats_load(at) * decay);
            floats_store(at, learnt);
            answer[j] = floats_fma(learnt, floats_splat(q[i]), answer[j]);
        }
    }
    UNROLLED for (size_t j = 0; j < vectors; j++) floats_store(out + j * VECTOR_LANES, answer[j] / sqrtf((float)width));
}

static void recur(const op_batch *batch, const deltanet_layer *l, const deltanet_inputs *in, float *out,
                  uint32_t head) {
    size_t width = l->head_width, key_heads = l->key_head_count, heads = l->value_head_count;
    for (size_t t = 0; t < batch->token_count; t++) {
        float *state = l->state + (batch->positions[t].sequence * heads + head) * width * width;
        if (batch->positions[t].position == 0) memset(state, 0, width * width * sizeof(float));
        /* Strips would read a cold state in strides, which the hardware does not prefetch. */
        for (size_t i = 0; !batch->is_prefill && i < width * width; i += LINE_BYTES / sizeof(float))
            __builtin_prefetch(state + i);

        const float *row = in->qkv + t * (2 * key_heads + heads) * width;
        const float *q = row + head % key_heads * width, *v = row + (2 * key_heads + head) * width;
        size_t at = t * heads + head;
        float decay = arith_exp(decay_exponent(l->decay_rate[head], in->alpha[at] + l->decay_bias[head]));
        float beta = arith_sigmoid(in->beta[at]), *o = out + at * width;
        const float *k = q + key_heads * width;
        size_t j = 0;
        for (; j + WIDE_STRIP <= width; j += WIDE_STRIP) {
            apply_delta_rule(o + j, state + j, q, k, v + j, width, decay, beta, WIDE_VECTORS);
        }
        if (j < width) apply_delta_rule(o + j, state + j, q, k, v + j, width, decay, beta, STRIP_VECTORS);
        normalise(o, o, l->norm, width, l->epsilon);
        const float *gates = in->gate + at * width;
        if (l->has_sigmoid_gate) {
            for (size_t i = 0; i < width; i++) o[i] *= arith_sigmoid(gates[i]);
        } else {
            gate(o, (act_fn){.kind = ACT_SILU}, gates, o, width);
        }
    }
}
