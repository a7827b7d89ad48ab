/* AVX2. */
#pragma once

#include "cpu/generic/x86.h"

typedef __m256 floats;
typedef __m256i ints;
enum { VECTOR_LANES = 8, VECTOR_REGISTERS = 16 };
#define INTRINSIC(name) _mm256_##name
#define SIGNED_FLIP 0u

#include "cpu/generic/weights.h"

INLINE __m256 fold_to_8_lanes(const floats *parts) {
    return parts[0] + parts[1];
}

INLINE floats F16_load(const uint8_t *at) {
    return _mm256_cvtph_ps(load_16_bytes(at));
}

INLINE floats BF16_load(const uint8_t *at) {
    return (floats)((words)_mm256_cvtepu16_epi32(load_16_bytes(at)) << 16);
}

/* How many of a group's words may share a 16-bit sum, in which each adds two products. 0 for signed bytes. */
INLINE int words_together(byte_coding coding, int group_words) {
    int fitting = INT16_MAX / (2 * 127 * coding.largest);
    return fitting >= group_words ? group_words : fitting >= 4 ? 4 : fitting >= 2 ? 2 : fitting;
}

typedef struct {
    words total;
    ints pairs;
} running_dot;

/* Adds the four products of a group's word k in each lane. The empty statement keeps the sums in this order, which
 * needs the fewest registers. */
INLINE void add_products(running_dot *dot, words weights, words inputs, int k, int together) {
    ints w = (ints)weights, x = (ints)inputs;
    ints pairs =
        together ? _mm256_maddubs_epi16(w, x) : _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    dot->pairs = together && k % together ? _mm256_add_epi16(dot->pairs, pairs) : pairs;
    if (together && (k + 1) % together) {
        __asm__("" : "+x"(dot->pairs));
    } else {
        dot->total += (words)_mm256_madd_epi16(dot->pairs, _mm256_set1_epi16(1));
        __asm__("" : "+x"(dot->total));
    }
}
