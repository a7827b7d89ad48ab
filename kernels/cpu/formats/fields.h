/* The layouts that several formats share. A file in this folder unpacks a tile, 256 weights of whole blocks, for both
 * instruction sets, and reads nothing outside it. ref/formats/ says what the bytes mean. Needs an unpacking.h. */
#pragma once

/* Up to 8 bits that lie within one of the 16 bytes at `at`. */
INLINE words bit_field(const uint8_t *at, words first_bit, uint32_t bit_count) {
    return pick_bytes(repeat_16_bytes(at), first_bit / 8 | 0x80808000) >> first_bit % 8 & ((1u << bit_count) - 1);
}

/* Where each lane's own word starts, for pick_bytes. */
INLINE words own_bytes(void) {
    return lane_units(0) / 4 * 4;
}

/* One byte of each word, in all four of its bytes. */
INLINE words spread_byte(words v, words byte) {
    return pick_bytes(v, (own_bytes() + byte) * EACH_BYTE);
}

/* The flags of a unit's word k, in a spread byte that holds those of words k and k ^ 1. */
INLINE uint32_t flag_bits(uint32_t k) {
    return 0x08040201u << k % 2 * 4;
}

/* v[k] is word k of the 16 bytes of each lane's group. The bytes of even groups lie `stride` apart, and those of an odd
 * group `gap` after the even one's. */
INLINE void group_words(words *v, const uint8_t *first, size_t gap, size_t stride, int part) {
    UNROLLED for (size_t c = 0; c < 4; c++) v[c] = pair_of_16_bytes(first + c * stride, gap, part);
    transpose_words(v);
}

/* The same where each group is a block, or a stripe of its own. */
INLINE void block_words(words *v, const uint8_t *first, size_t block_bytes, int part) {
    group_words(v, first, block_bytes, 2 * block_bytes, part);
}

/* The first four bytes of each lane's block of 32. */
INLINE words block_heads(const uint8_t *tile, size_t block_bytes, int part) {
    words v[4];
    block_words(v, tile, block_bytes, part);
    return v[0];
}

/* Sixteen bytes for each group: the low nibbles are its first unit, and the high nibbles its second. */
INLINE void read_nibbles(words *q, const uint8_t *first, size_t block_bytes, int part) {
    block_words(q, first, block_bytes, part);
    UNROLLED for (int k = 0; k < 4; k++) q[k] = q[k] >> lane_units(part) % 2 * 4 & 15 * EACH_BYTE;
}

/* Bit i of a group's word of `bits` goes above its nibble i. */
INLINE void add_fifth_bits(words *q, words bits, int part) {
    UNROLLED for (uint32_t k = 0; k < 4; k++) {
        q[k] = add_where(q[k], 16, spread_byte(bits, lane_units(part) % 2 * 2 + k / 2), flag_bits(k));
    }
}

/* Stripes of 32 bytes, whose fields of 1, 2 or 4 bits serve one group after another. They join `q` at bit `to`. */
INLINE void add_stripe_fields(words *q, const uint8_t *stripes, uint32_t bit_count, uint32_t to, int part) {
    words v[4], from = lane_units(part) / 2 * bit_count % 8;
    stripe_words(v, stripes, 8 / bit_count);
    UNROLLED for (int k = 0; k < 4; k++) {
        q[k] |= move_bits(v[k], from, to) & (((1u << bit_count) - 1) << to) * EACH_BYTE;
    }
}

INLINE void pick_levels(words *q, words levels) {
    UNROLLED for (int k = 0; k < 4; k++) q[k] = pick_bytes(levels, q[k]);
}

INLINE words iq4_levels(void) {
    static const int8_t levels[16] = {IQ4_LEVELS};
    return repeat_16_bytes(levels) ^ SIGNED_FLIP;
}

#define FP4_CODING ((byte_coding){BYTES_BELOW_32, 4})

INLINE words fp4_levels(void) {
    static const int8_t levels[16] = {FP4_LEVELS};
    return (words)((byte_vector)repeat_16_bytes(levels) + 16);
}
