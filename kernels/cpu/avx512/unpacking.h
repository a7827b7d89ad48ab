/* The steps of unpacking that differ between the instruction sets. The files in formats/ are written on these. */
#pragma once

#include "cpu/avx512/vector.h"

/* In every 128 bits. */
INLINE words repeat_16_bytes(const void *at) {
    return (words)_mm512_broadcast_i32x4(load_16_bytes(at));
}

/* Lane r of v[k] is word k of the 16 bytes at `first + r * stride`. */
INLINE void transpose_16_bytes(words *v, const uint8_t *first, size_t stride) {
    const uint8_t *a = opaque(first), *b = opaque(a + 4 * stride), *c = opaque(b + 4 * stride);
    const uint8_t *d = opaque(c + 4 * stride);
    UNROLLED for (size_t i = 0; i < 4; i++) {
        ints rows = _mm512_castsi128_si512(load_16_bytes(a + i * stride));
        rows = _mm512_inserti32x4(rows, load_16_bytes(b + i * stride), 1);
        rows = _mm512_inserti32x4(rows, load_16_bytes(c + i * stride), 2);
        v[i] = (words)_mm512_inserti32x4(rows, load_16_bytes(d + i * stride), 3);
    }
    transpose_words(v);
}

INLINE ints join_32_bytes(const uint8_t *low, const uint8_t *high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(load_32_bytes(low)), load_32_bytes(high), 1);
}

/* The same for 32 bytes. */
INLINE void transpose_32_bytes(words *v, const uint8_t *first, size_t stride) {
    const uint8_t *a = opaque(first), *b = opaque(a + 4 * stride), *c = opaque(b + 4 * stride);
    const uint8_t *d = opaque(c + 4 * stride);
    UNROLLED for (size_t i = 0; i < 4; i++) {
        ints low = join_32_bytes(a + i * stride, b + i * stride), high = join_32_bytes(c + i * stride, d + i * stride);
        v[i] = (words)_mm512_shuffle_i32x4(low, high, _MM_SHUFFLE(2, 0, 2, 0));
        v[4 + i] = (words)_mm512_shuffle_i32x4(low, high, _MM_SHUFFLE(3, 1, 3, 1));
    }
    transpose_words(v);
    transpose_words(v + 4);
}

/* Moves a field within each byte, from a bit that is known only at run time. The caller masks the other bits. */
INLINE words move_bits(words v, uint32_t from, uint32_t to) {
    return (words)_mm512_rorv_epi32((ints)v, _mm512_set1_epi32((int)((from - to) % 32)));
}

/* Each byte of `bits` has one bit, which selects the bytes of `flags` that have it. */
INLINE __mmask64 flagged_bytes(words flags, uint32_t bits) {
    return _mm512_test_epi8_mask((ints)flags, _mm512_set1_epi32((int)bits));
}

/* `addend` has no bit in common with a byte of `v`. */
INLINE words add_where(words v, uint32_t addend, words flags, uint32_t bits) {
    return (words)_mm512_mask_add_epi8((ints)v, flagged_bytes(flags, bits), (ints)v, _mm512_set1_epi8((char)addend));
}

/* `offset` plus the levels that `indices` picks, or minus those that are flagged. */
INLINE words signed_levels(words levels, words indices, words flags, uint32_t bits, uint8_t offset) {
    ints raised = (ints)pick_bytes(levels + offset * EACH_BYTE, indices);
    return (words)_mm512_mask_sub_epi8(raised, flagged_bytes(flags, bits), _mm512_set1_epi8((char)(2 * offset)),
                                       raised);
}

/* The half in the low 16 bits of each word. */
INLINE floats low_halves(words v) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((ints)v));
}

/* For each 16-bit number, among 256 codes. A permutation looks in 64 of them, and the higher bits choose among the
 * answers. Gathers are slow on AMD's CPUs and under Intel's fix for Downfall. */
INLINE ints look_up_among_256(const uint16_t *codes, ints numbers) {
    ints found[4];
    UNROLLED for (size_t i = 0; i < 4; i++, codes += 64) {
        found[i] = _mm512_permutex2var_epi16((ints)load_words(codes), numbers, (ints)load_words(codes + 32));
    }
    __mmask32 is_odd = _mm512_test_epi16_mask(numbers, _mm512_set1_epi16(64));
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(numbers, _mm512_set1_epi16(128)),
                                   _mm512_mask_blend_epi16(is_odd, found[0], found[1]),
                                   _mm512_mask_blend_epi16(is_odd, found[2], found[3]));
}

INLINE words look_up_codes(const uint16_t *codebook, size_t count, words numbers) {
    ints codes = look_up_among_256(codebook, (ints)numbers);
    UNROLLED for (size_t first = 256; first < count; first += 256) {
        __mmask32 is_further = _mm512_cmpgt_epi16_mask((ints)numbers, _mm512_set1_epi16((short)(first - 1)));
        codes = _mm512_mask_blend_epi16(is_further, codes, look_up_among_256(codebook + first, (ints)numbers));
    }
    return (words)codes;
}
