/* AVX-512 VNNI. */
#pragma once

#include "cpu/generic/x86.h"

typedef __m512 floats;
typedef __m512i ints;
enum { VECTOR_LANES = 16, VECTOR_REGISTERS = 32 };
#define INTRINSIC(name) _mm512_##name
/* dpbusd takes unsigned weights, so signed ones are raised by 128, which the activations' total takes back exactly. */
#define SIGNED_FLIP 0x80808080u

#include "cpu/generic/weights.h"

INLINE __m256 fold_to_8_lanes(const floats *parts) {
    return _mm512_castps512_ps256(parts[0]) + _mm512_extractf32x8_ps(parts[0], 1);
}

INLINE floats F16_load(const uint8_t *at) {
    return _mm512_cvtph_ps(load_32_bytes(at));
}

INLINE floats BF16_load(const uint8_t *at) {
    return (floats)((words)_mm512_cvtepu16_epi32(load_32_bytes(at)) << 16);
}

/* How many of a group's words add up with no further step: all, whatever their bytes. */
INLINE int words_together(byte_coding coding, int group_words) {
    (void)coding;
    return group_words;
}

typedef struct {
    words total;
} running_dot;

/* Adds the four products of a group's word k in each lane. */
INLINE void add_products(running_dot *dot, words weights, words inputs, int k, int together) {
    (void)k;
    (void)together;
    dot->total = (words)_mm512_dpbusd_epi32((ints)dot->total, (ints)weights, (ints)inputs);
}
