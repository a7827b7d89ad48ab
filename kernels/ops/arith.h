/* The one definition of an expert's arithmetic, shared by the reference, the vector code and CUDA. Every step is an
 * exact integer operation or a single IEEE rounding, so that a hit and a miss give the same bits wherever they run.
 *
 * Activations. Each 32 values share one step: q = rint(x * quantise_factor(peak)), where peak is their largest
 *   magnitude and the step is quantise_step(peak).
 * Quantised weights. Each is `scale * q - minimum`, with q a signed byte. A group is the weights that share a scale:
 *   32 of them, or a unit of 16 in the formats of HAS_UNIT_GROUPS. A tile is 256 consecutive columns, or what is left
 *   of a row. Its sum starts at +0, and takes its groups in ascending order:
 *       sum = fma(scale * dot(q, activation q), step, sum)
 *       sum = fma(-minimum, step * total(activation q), sum)        only in a format that has a minimum
 *   A row starts at +0, and adds its tiles' sums in ascending order. So a matrix kernel holds two floats for each
 *   output, and a row's tiles can be summed side by side.
 * Float weights. They take f32 activations. Element i adds to partial sum i % 16: sum = fma(w, x, sum). The 16 partial
 *   sums start at +0 and fold in halves: lane i takes lane i + 8, then i + 4, i + 2 and i + 1.
 * An expert is down(gated_product(gate x, up x)), with the product quantised like any activation. Each matrix's
 *   result is multiplied by its scale and then takes its bias, where the layout has those.
 *
 * Values that are not finite. No op turns a NaN or an infinity into a plausible number, so one that a token meets goes
 *   on to its logits, and the select op reports it. Sums and products see to that themselves. A maximum, a ranking or a
 *   function that saturates needs magnitude_bits, checked_logit or unless_broken. */
#pragma once

#include "catalog/catalog.h"

#include <float.h>
#include <math.h>
#include <string.h>

#ifdef __CUDACC__
#define ARITH static inline __host__ __device__
#else
#define ARITH static inline
#endif

enum { UNIT_ELEMENTS = 16, STEP_ELEMENTS = 32, TILE_ELEMENTS = 256, LANES = 16 };

/* A constant of the IQ4 formats. */
#define IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
/* The 4-bit floats of MXFP4 and NVFP4, doubled to make them whole. The scale takes the half. */
#define FP4_LEVELS 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

/* Eight signs from the low seven bits: the IQ formats that store seven make the number of minuses even. */
ARITH uint32_t complete_signs(uint32_t bits) {
    bits &= 127;
    return bits | (0x6996u >> ((bits ^ bits >> 4) & 15) & 1) << 7;
}

#define HAS_UNIT_GROUPS(format)                                                                                        \
    ((format) == FORMAT_Q2_K || (format) == FORMAT_Q3_K || (format) == FORMAT_Q6_K || (format) == FORMAT_IQ2_XS ||     \
     (format) == FORMAT_IQ2_S || (format) == FORMAT_IQ1_M || (format) == FORMAT_NVFP4)

ARITH bool is_float_format(uint32_t format) {
    return format == FORMAT_F32 || format == FORMAT_F16 || format == FORMAT_BF16;
}

/* `result`, bit for bit, when `source` is finite, and otherwise NaN. */
ARITH float unless_broken(float result, float source) {
    return result - (source - source); /* NOLINT(misc-redundant-expression) */
}

/* An integer that orders as |value| does, with NaN above infinity. A float maximum would pass over a NaN. */
ARITH uint32_t magnitude_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & 0x7fffffffu;
}

ARITH float magnitude_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The largest magnitude of STEP_ELEMENTS values. */
ARITH float quantise_peak(const float *values) {
    uint32_t peak = 0;
    for (int i = 0; i < STEP_ELEMENTS; i++) peak = MAX(peak, magnitude_bits(values[i]));
    return magnitude_of(peak);
}

ARITH float quantise_step(float peak) {
    return peak / 127.0f;
}

/* The threshold keeps the factor finite. */
ARITH float quantise_factor(float peak) {
    return peak > 1e-30f ? 127.0f / peak : 0.0f;
}

/* e^x within 2 ulp, for x clamped to [-87, 87]: x = n ln 2 + r, and a Taylor series in r. */
ARITH float arith_exp(float x) {
    x = x < -87.0f ? -87.0f : x;
    x = x > 87.0f ? 87.0f : x;
    float shifted = fmaf(x, 1.44269504f, 12582912.0f); /* 1.5 * 2^23 leaves n in the low bits */
    float n = shifted - 12582912.0f;
    float r = fmaf(n, -1.42860677e-6f, fmaf(n, -0.693145752f, x));
    float p = 1.0f / 5040;
    p = fmaf(p, r, 1.0f / 720);
    p = fmaf(p, r, 1.0f / 120);
    p = fmaf(p, r, 1.0f / 24);
    p = fmaf(p, r, 1.0f / 6);
    p = fmaf(p, r, 0.5f);
    p = fmaf(p, r, 1.0f);
    p = fmaf(p, r, 1.0f);
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return p * power;
}

ARITH float arith_sigmoid(float x) {
    return unless_broken(1.0f / (1.0f + arith_exp(-x)), x);
}

ARITH float arith_silu(float x) {
    return x / (1.0f + arith_exp(-x));
}

/* The tanh form: (1 + tanh(y)) / 2 is sigmoid(2y). */
ARITH float arith_gelu(float x) {
    return x / (1.0f + arith_exp(-1.59576912f * x * fmaf(0.044715f * x, x, 1.0f)));
}

ARITH float clamped(float x, float least, float most) {
    return unless_broken(x < least ? least : x > most ? most : x, x);
}

ARITH float gated_product(act_fn act, float gate, float up) {
    if (act.limit != 0.0f) {
        gate = clamped(gate, -FLT_MAX, act.limit);
        up = clamped(up, -act.limit, act.limit);
    }
    switch (act.kind) {
    case ACT_SILU:
        return arith_silu(gate) * up;
    case ACT_GELU:
        return arith_gelu(gate) * up;
    case ACT_OFFSET_SWISH:
        return gate / (1.0f + arith_exp(-act.alpha * gate)) * (up + 1.0f);
    default:
        return NAN;
    }
}

ARITH float arith_softplus(float x) {
    return x > 20.0f ? x : log1pf(arith_exp(x));
}

/* The logarithm of what a DeltaNet head keeps of its state. */
ARITH float decay_exponent(float rate, float alpha) {
    return unless_broken(unless_broken(rate * arith_softplus(alpha), rate), alpha);
}

/* A norm's factor. Squares that overflow would otherwise make the whole row 0. */
ARITH float norm_factor(float mean_square, float epsilon) {
    return unless_broken(1.0f / sqrtf(mean_square + epsilon), mean_square);
}

ARITH float capped_logit(float logit, float cap) {
    return unless_broken(cap * tanhf(logit / cap), logit);
}

/* A logit of the router or of the output, as it is ranked: one that is not finite comes first, as +infinity. */
ARITH float checked_logit(float logit) {
    return fabsf(logit) <= FLT_MAX ? logit : INFINITY;
}

/* A token's logit after its bias and penalties. It is never +infinity, which marks a fault of the model's. */
ARITH float adjusted_logit(float logit, float bias, float repeat, float subtract) {
    logit += bias;
    logit = (logit > 0.0f ? logit / repeat : logit * repeat) - subtract;
    return logit > FLT_MAX ? FLT_MAX : logit;
}

/* The same for the select op, where no ban may hide a logit that is not finite. */
ARITH float checked_adjusted_logit(float logit, float bias, float repeat, float subtract) {
    return fabsf(logit) <= FLT_MAX ? adjusted_logit(logit, bias, repeat, subtract) : INFINITY;
}

/* An integer that orders as the value does, with NaN lowest, and the lower index winning a tie. Never 0. */
ARITH uint64_t ranking_key(float value, uint32_t index) {
    value = value >= -INFINITY ? value + 0.0f : -INFINITY;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~index;
}

ARITH uint32_t ranked_index(uint64_t key) {
    return ~(uint32_t)key;
}

ARITH float ranked_value(uint64_t key) {
    uint32_t bits = (uint32_t)(key >> 32);
    bits = bits >> 31 ? bits & 0x7fffffffu : ~bits;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ARITH uint32_t first_visible_key(uint32_t position, uint32_t window) {
    return window && position >= window ? position + 1 - window : 0;
}
