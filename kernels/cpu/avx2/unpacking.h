/* The steps of unpacking that differ between the instruction sets. avx512/unpacking.h says what each one does. */
#pragma once

#include "cpu/avx2/vector.h"

INLINE words repeat_16_bytes(const void *at) {
    return (words)_mm256_broadcastsi128_si256(load_16_bytes(at));
}

INLINE void transpose_16_bytes(words *v, const uint8_t *first, size_t stride) {
    const uint8_t *low = opaque(first), *high = opaque(low + 4 * stride);
    UNROLLED for (size_t i = 0; i < 4; i++) {
        v[i] = (words)_mm256_set_m128i(load_16_bytes(high + i * stride), load_16_bytes(low + i * stride));
    }
    transpose_words(v);
}

INLINE void transpose_32_bytes(words *v, const uint8_t *first, size_t stride) {
    transpose_16_bytes(v, first, stride);
    transpose_16_bytes(v + 4, first + 16, stride);
}

INLINE words move_bits(words v, uint32_t from, uint32_t to) {
    return (words)_mm256_srlv_epi32((ints)v, _mm256_set1_epi32((int)from)) << to;
}

INLINE words add_where(words v, uint32_t addend, words flags, uint32_t bits) {
    return v | ((words)_mm256_cmpeq_epi8((ints)(flags & bits), _mm256_set1_epi32((int)bits)) & addend * EACH_BYTE);
}

INLINE words signed_levels(words levels, words indices, words flags, uint32_t bits, uint8_t offset) {
    byte_vector signs = (byte_vector)(flags & bits) + 127; /* negative where the bit is set */
    return (words)((byte_vector)_mm256_sign_epi8((ints)pick_bytes(levels, indices), (ints)signs) + offset);
}

INLINE floats low_halves(words v) {
    ints fours = (ints)pick_bytes(v, (words){0x05040100, 0x0d0c0908, 0, 0, 0x05040100, 0x0d0c0908});
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(fours, _MM_SHUFFLE(0, 0, 2, 0))));
}

INLINE __m128i look_up_8_codes(const uint16_t *codebook, const uint16_t *n) {
    const int16_t *c = (const int16_t *)codebook;
    return _mm_setr_epi16(c[n[0]], c[n[1]], c[n[2]], c[n[3]], c[n[4]], c[n[5]], c[n[6]], c[n[7]]);
}

/* One load a code, since gathers are slow on AMD's CPUs and under Intel's fix for Downfall. The empty statement keeps
 * the numbers in memory: loading them is cheaper than taking them from a register. */
INLINE words look_up_codes(const uint16_t *codebook, size_t count, words numbers) {
    (void)count;
    uint16_t n[16];
    _mm256_storeu_si256((ints *)n, (ints)numbers);
    __asm__("" : "+m"(n));
    __m128i low = look_up_8_codes(codebook, n), high = look_up_8_codes(codebook, n + 8);
    return (words)_mm256_set_m128i(high, low);
}
