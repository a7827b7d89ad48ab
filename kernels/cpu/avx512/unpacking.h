/* The steps of unpacking that differ between the instruction sets. The files in formats/ are written on these. */
#pragma once

#include "cpu/avx512/vector.h"

/* In every 128 bits. */
INLINE words repeat_16_bytes(const void *at) {
    return (words)_mm512_broadcast_i32x4(load_16_bytes(at));
}

/* The lanes of even groups get the bytes at `at`, and those of odd groups the bytes `gap` further on. */
INLINE words pair_of_16_bytes(const uint8_t *at, size_t gap, int part) {
    (void)part;
    words first = repeat_16_bytes(at);
    return gap ? (words)_mm512_mask_broadcast_i32x4((ints)first, 0xff00, load_16_bytes(at + gap)) : first;
}

INLINE words pair_of_32_bytes(const uint8_t *at, size_t gap, int part) {
    (void)part;
    if (gap == 0) return (words)_mm512_broadcast_i64x4(load_32_bytes(at));
    if (gap == 32) return load_words(at);
    return (words)_mm512_inserti64x4(_mm512_castsi256_si512(load_32_bytes(at)), load_32_bytes(at + gap), 1);
}

/* From 8 or 16 words in memory. Of 16, each half of the tile's units must choose within its own half. */
INLINE words pick_words(const uint8_t *at, size_t count, words indices) {
    return (words)_mm512_permutexvar_epi32((ints)indices, (ints)pair_of_32_bytes(at, count == 8 ? 0 : 32, 0));
}

/* Where each stripe of 32 bytes serves 2, 4 or 8 groups: v[k] is word k of the 16 bytes that serve the lane's unit. */
INLINE void stripe_words(words *v, const uint8_t *stripes, uint32_t stripe_groups) {
    words indices = lane_units(0) / 2 / stripe_groups * 8 + lane_units(0) % 2 * 4;
    UNROLLED for (uint32_t k = 0; k < 4; k++) {
        v[k] = stripe_groups > 2 ? pick_words(stripes, 64 / stripe_groups, indices + k)
                                 : (words)_mm512_permutex2var_epi32((ints)load_words(stripes), (ints)(indices + k),
                                                                    (ints)load_words(stripes + 64));
    }
}

/* Moves a field within each byte. The other bits are left for the caller to mask. */
INLINE words move_bits(words v, words from, uint32_t to) {
    return (words)_mm512_rorv_epi32((ints)v, (ints)((from - to) % 32));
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

INLINE floats splat_half(const uint8_t *at) {
    return _mm512_cvtph_ps(_mm256_set1_epi16((short)load_u16(at)));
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

/* Q4_K and Q5_K start alike: two halves, then a 6-bit scale and minimum for each group. */
INLINE void read_k_scales(unpacked_weights *w, const uint8_t *block, int part) {
    /* First each group's scale in an even lane, and its minimum in the next. A lane takes the byte with the number's
     * low four bits, and above it the byte with the other two. */
    words bytes = pick_bytes(repeat_16_bytes(block), (words){0x404, 0x808, 0x505, 0x909, 0x606, 0xa0a, 0x707, 0xb0b,
                                                             0x40c, 0x80c, 0x50d, 0x90d, 0x60e, 0xa0e, 0x70f, 0xb0f});
    words low = bytes >> (words){0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 0, 4, 0, 4, 0, 4};
    words high = bytes >> (words){0, 0, 0, 0, 0, 0, 0, 0, 10, 10, 10, 10, 10, 10, 10, 10};
    int halves;
    memcpy(&halves, block, sizeof halves);
    floats factors = _mm512_cvtph_ps(_mm256_set1_epi32(halves)) * words_to_floats((low & 15) | (high & 48));
    w->scale = _mm512_permutexvar_ps((ints)(lane_units(part) & 14), factors);
    w->minimum = _mm512_permutexvar_ps((ints)(lane_units(part) | 1), factors);
}
