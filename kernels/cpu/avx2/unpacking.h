/* The steps of unpacking that differ between the instruction sets. avx512/unpacking.h says what each one does. */
#pragma once

#include "cpu/avx2/vector.h"

INLINE words repeat_16_bytes(const void *at) {
    return (words)_mm256_broadcastsi128_si256(load_16_bytes(at));
}

INLINE words pair_of_16_bytes(const uint8_t *at, size_t gap, int part) {
    return repeat_16_bytes(at + part * gap);
}

INLINE words pair_of_32_bytes(const uint8_t *at, size_t gap, int part) {
    return load_words(at + part * gap);
}

INLINE words pick_words(const uint8_t *at, size_t count, words indices) {
    ints first = _mm256_permutevar8x32_epi32(load_32_bytes(at), (ints)indices);
    if (count == 8) return (words)first;
    return (words)_mm256_blend_epi32(first, _mm256_permutevar8x32_epi32(load_32_bytes(at + 32), (ints)indices), 0xcc);
}

/* Both parts read the same words, so the compiler transposes them once. */
INLINE void stripe_words(words *v, const uint8_t *stripes, uint32_t stripe_groups) {
    UNROLLED for (size_t c = 0; c < 4; c++) v[c] = load_words(stripes + 2 * c / stripe_groups * 32);
    transpose_words(v);
}

INLINE words move_bits(words v, words from, uint32_t to) {
    return v >> from << to;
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

INLINE floats splat_half(const uint8_t *at) {
    return _mm256_cvtph_ps(_mm_set1_epi16((short)load_u16(at)));
}

/* One load a code, since gathers are slow on AMD's CPUs and under Intel's fix for Downfall. The empty statement keeps
 * the numbers in memory: loading them is cheaper than taking them from a register. */
INLINE words look_up_codes(const uint16_t *codebook, size_t count, words numbers) {
    (void)count;
    uint16_t n[16];
    memcpy(n, &numbers, sizeof n);
    __asm__("" : "+m"(n));
    const int16_t *c = (const int16_t *)codebook;
    return (words)_mm256_setr_epi16(c[n[0]], c[n[1]], c[n[2]], c[n[3]], c[n[4]], c[n[5]], c[n[6]], c[n[7]], c[n[8]],
                                    c[n[9]], c[n[10]], c[n[11]], c[n[12]], c[n[13]], c[n[14]], c[n[15]]);
}

INLINE void read_k_scales(unpacked_weights *w, const uint8_t *block, int part) {
    /* First the eight scales and then the eight minimums, as bytes. */
    ints head = (ints)repeat_16_bytes(block);
    words low = (words)_mm256_shuffle_epi32(head, _MM_SHUFFLE(3, 2, 3, 1)) >> (words){0, 0, 0, 4, 0, 0, 0, 4};
    words high = (words)_mm256_shuffle_epi32(head, _MM_SHUFFLE(2, 2, 1, 1)) >> 2;
    words numbers =
        (low & (words)_mm256_set1_epi64x(0x0f0f0f0f3f3f3f3f)) | (high & (words)_mm256_set1_epi64x(0x3030303000000000));
    words indices = lane_units(part) / 2 | 0x80808000;
    w->scale = splat_half(block) * words_to_floats(pick_bytes(numbers, indices));
    w->minimum = splat_half(block + 2) * words_to_floats(pick_bytes(numbers, indices + 8));
}
