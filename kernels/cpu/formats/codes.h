/* What the IQ1 to IQ3 formats share: numbers pick codes from ops/codebooks.h, and a code's nibbles pick levels.
 * Numbers and codes come in pairs, one in each half of a lane's word. */
#pragma once

#include "cpu/formats/fields.h"
#include "ops/codebooks.h"

/* One build serves all the formats. */
__attribute__((noinline)) static floats read_half_and_words(words *v, const uint8_t *block, size_t row_bytes,
                                                            size_t count) {
    for (size_t i = 0; i < count; i += 8) transpose_32_bytes(v + i, block + 2 + 4 * i, row_bytes);
    return low_halves(read_1_word(&(unpacking){.block = block, .row_bytes = row_bytes}, 0));
}

/* Returns the half that starts the block, and reads a multiple of 8 words after it. */
INLINE floats read_coded_block(words *v, const unpacking *u, size_t count) {
    return read_half_and_words(v, u->block, u->row_bytes, count);
}

/* Bytes `side` and `side + 2`, as a pair. */
INLINE words byte_pair(words v, uint32_t side) {
    return v >> 8 * side & 0x00ff00ff;
}

/* complete_signs, for seven bits in each byte. */
INLINE words complete_sign_bytes(words sevens) {
    static const uint8_t parity[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return sevens | pick_bytes(repeat_16_bytes(parity), (sevens ^ sevens >> 4) & 15 * EACH_BYTE);
}

/* Four bytes of signs, from a group's word of four times seven. */
INLINE words unpack_signs(words word) {
    words pair = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    return complete_sign_bytes(pair + (pair & 0x3f803f80));
}

/* `factor` times 2 * n + 1, where n is the nibble at `first_bit`. */
INLINE floats odd_scale(floats factor, words v, uint32_t first_bit) {
    return factor * words_to_floats((shift_bits(v, first_bit, 1) & 30) | 1);
}

/* From each nibble of `word_count` words. */
INLINE void set_odd_scales(floats *out, floats factor, const words *v, size_t word_count) {
    UNROLLED for (size_t i = 0; i < 8 * word_count; i++) out[i] = odd_scale(factor, v[i / 8], i % 8 * 4);
}

/* Byte n of nibbles[i] is nibble n of code i. */
INLINE void spread_codes(words *nibbles, words codes) {
    static const uint8_t firsts_then_seconds[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    codes = pick_bytes(codes, repeat_16_bytes(firsts_then_seconds));
    interleave_bytes(nibbles, codes & 15 * EACH_BYTE, codes >> 4 & 15 * EACH_BYTE);
}

#define IQ2_CODING ((byte_coding){.largest = 107, .offset = 64})

/* Two words at `q` from the first code, and two `gap` further on from the second. Their signs are bytes `side` and
 * `side + 2`. The three levels are the same in all the IQ2 formats. */
INLINE void expand_iq2(words *q, size_t gap, words codes, words signs, uint32_t side) {
    static const uint8_t levels[16] = {IQ2_S_LEVELS};
    static const uint8_t pairs[2][16] = {{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3},
                                         {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3}};
    words nibbles[2];
    spread_codes(nibbles, codes);
    UNROLLED for (uint32_t k = 0; k < 4; k++) {
        q[k / 2 * gap + k % 2] =
            signed_levels(pick_bytes(repeat_16_bytes(levels), repeat_16_bytes(pairs[k % 2])), nibbles[k / 2],
                          spread_byte(signs, side + k / 2 * 2), flag_bits(k), IQ2_CODING.offset);
    }
}

/* Words `first` and `first + 2` of a group, whose 32 signs are in order. */
INLINE void expand_iq3(words *q, uint32_t first, words codes, words signs, const uint8_t *levels, byte_coding coding) {
    words nibbles[2];
    spread_codes(nibbles, codes);
    UNROLLED for (uint32_t i = 0; i < 2; i++) {
        uint32_t k = first + 2 * i;
        q[k] =
            signed_levels(repeat_16_bytes(levels), nibbles[i], spread_byte(signs, k / 2), flag_bits(k), coding.offset);
    }
}
