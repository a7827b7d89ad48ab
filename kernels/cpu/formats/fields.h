/* The layouts that several formats share. A file in this folder defines NAME_CODING, and NAME_unpack, which unpacks one
 * block in each of a vector's rows and reads nothing outside those. A lane is a row, so the code reads as if for one,
 * a word at a time. ref/formats/ says what the bytes mean. Needs an unpacking.h. */
#pragma once

#include "cpu/generic/panel.h"

INLINE void read_4_words(words *v, const unpacking *u, size_t at) {
    transpose_16_bytes(v, u->block + at, u->row_bytes);
}

INLINE void read_8_words(words *v, const unpacking *u, size_t at) {
    transpose_32_bytes(v, u->block + at, u->row_bytes);
}

/* The block must have 16 bytes from `at` on. */
INLINE words read_1_word(const unpacking *u, size_t at) {
    words v[4];
    read_4_words(v, u, at);
    return v[0];
}

/* The word that starts in the middle of v[0]. */
INLINE words straddling_word(const words *v) {
    return v[0] >> 16 | v[1] << 16;
}

INLINE words shift_bits(words v, uint32_t from, uint32_t to) {
    return from > to ? v >> (from - to) : v << (to - from);
}

/* In each byte, the `bit_count` bits that start at bit `from`, alone at bit `to`. */
INLINE words byte_fields(words v, uint32_t from, uint32_t bit_count, uint32_t to) {
    return shift_bits(v, from, to) & (((1u << bit_count) - 1) << to) * EACH_BYTE;
}

/* One byte of each word, in all four of its bytes. */
INLINE words spread_byte(words v, uint32_t byte) {
    static const uint32_t starts[LANES] = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    return pick_bytes(v, (load_words(starts) + byte) * EACH_BYTE);
}

/* Within each 128 bits, the bytes of `a` and `b` in turn: the first eight of each, and then the rest. */
INLINE void interleave_bytes(words *out, words a, words b) {
    out[0] = (words)INTRINSIC(unpacklo_epi8)((ints)a, (ints)b);
    out[1] = (words)INTRINSIC(unpackhi_epi8)((ints)a, (ints)b);
}

/* The flags of word k, in a spread byte that holds those of words k and k ^ 1. */
INLINE uint32_t flag_bits(uint32_t k) {
    return 0x08040201u << k % 2 * 4;
}

/* Of 16 bytes, the low nibbles are the first 16 weights, and the high nibbles the next. */
INLINE void split_nibbles(words *q, const words *v) {
    UNROLLED for (uint32_t k = 0; k < 8; k++) q[k] = byte_fields(v[k % 4], k / 4 * 4, 4, 0);
}

INLINE void read_nibbles(words *q, const unpacking *u, size_t at) {
    words v[4];
    read_4_words(v, u, at);
    split_nibbles(q, v);
}

/* Bit i of `bits` goes above nibble i. */
INLINE void add_fifth_bits(words *q, words bits) {
    UNROLLED for (uint32_t k = 0; k < 8; k++) q[k] = add_where(q[k], 16, spread_byte(bits, k / 2), flag_bits(k));
}

INLINE void scale_bytes(floats *out, floats factor, words bytes) {
    UNROLLED for (int i = 0; i < 4; i++) out[i] = factor * words_to_floats(bytes >> 8 * i & 255);
}

INLINE words signed_byte(words v, uint32_t byte) {
    return (words)((signed_words)(v << (24 - 8 * byte)) >> 24);
}

/* Q4_K and Q5_K start alike: two halves, then a 6-bit scale and minimum for each group. */
INLINE void read_k_scales(unpacking *u) {
    words head[4];
    read_4_words(head, u, 0);
    UNROLLED for (uint32_t i = 0; i < 2; i++) {
        floats *out = i ? u->minimums : u->scales, factor = low_halves(head[0] >> 16 * i);
        scale_bytes(out, factor, byte_fields(head[1 + i], 0, 6, 0));
        scale_bytes(out + 4, factor, byte_fields(head[3], 4 * i, 4, 0) | byte_fields(head[1 + i], 6, 2, 4));
    }
}

INLINE void pick_levels(words *q, words levels) {
    UNROLLED for (int k = 0; k < 8; k++) q[k] = pick_bytes(levels, q[k]);
}

INLINE words iq4_levels(void) {
    static const int8_t levels[16] = {IQ4_LEVELS};
    return repeat_16_bytes(levels) ^ SIGNED_FLIP;
}

#define FP4_CODING ((byte_coding){.largest = 24, .offset = 12})

INLINE words fp4_levels(void) {
    static const int8_t levels[16] = {FP4_LEVELS};
    return (words)((byte_vector)repeat_16_bytes(levels) + 12);
}
