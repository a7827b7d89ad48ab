/* What the IQ2 and IQ3 formats share: numbers pick codes from ops/codebooks.h, and a code's nibbles pick levels.
 * Numbers, codes and bytes of signs come in pairs, one in each half of a lane's word. */
#pragma once

#include "cpu/formats/fields.h"
#include "ops/codebooks.h"

/* Two neighbouring bytes of each word, as a pair. */
INLINE words byte_pair(words v, words first_byte) {
    return pick_bytes(v, (own_bytes() + first_byte) * 0x10001 + 0x80018000);
}

/* A unit's two bytes, of 32 in memory. */
INLINE words unit_byte_pair(const uint8_t *at, int part) {
    return byte_pair(pick_words(at, 8, lane_units(part) / 2), lane_units(part) % 2 * 2);
}

/* complete_signs, for a pair of seven bits. */
INLINE words complete_sign_pair(words sevens) {
    static const uint8_t parity[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return sevens | pick_bytes(repeat_16_bytes(parity), (sevens ^ sevens >> 4) & 0x000f000f);
}

/* From a group's word of four times seven signs. */
INLINE words packed_signs(words word, int part) {
    word >>= lane_units(part) % 2 * 14;
    return complete_sign_pair((word & 0x7f) | (word << 9 & 0x7f0000));
}

/* The half that starts the block, times 2 * nibble + 1, times a power of two. */
INLINE floats odd_scale(const uint8_t *block, words nibble, float factor) {
    return splat_half(block) * floats_fma(words_to_floats(nibble), floats_splat(2 * factor), floats_splat(factor));
}

/* Byte n of nibbles[i] is nibble n of code i. */
INLINE void spread_codes(words *nibbles, words codes) {
    static const uint8_t firsts_then_seconds[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    codes = pick_bytes(codes, repeat_16_bytes(firsts_then_seconds));
    ints low = (ints)(codes & 15 * EACH_BYTE), high = (ints)(codes >> 4 & 15 * EACH_BYTE);
    nibbles[0] = (words)INTRINSIC(unpacklo_epi8)(low, high);
    nibbles[1] = (words)INTRINSIC(unpackhi_epi8)(low, high);
}

INLINE void set_signed_word(unpacked_weights *w, uint32_t k, words levels, words indices, words signs) {
    words flags = spread_byte(signs, (words){0} + k / 2 * 2);
    w->q[k] = signed_levels(levels, indices, flags, flag_bits(k), (uint8_t)(1 << w->coding.offset_log2));
}

/* The three levels are the same in all the IQ2 formats. */
INLINE unpacked_weights expand_iq2(words codes, words signs, floats scale) {
    static const uint8_t levels[16] = {IQ2_S_LEVELS};
    static const uint8_t pairs[2][16] = {{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3},
                                         {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3}};
    unpacked_weights w = {.coding = {BYTES_BELOW_128, 6}, .scale = scale};
    words nibbles[2];
    spread_codes(nibbles, codes);
    UNROLLED for (uint32_t k = 0; k < 4; k++) {
        set_signed_word(&w, k, pick_bytes(repeat_16_bytes(levels), repeat_16_bytes(pairs[k % 2])), nibbles[k / 2],
                        signs);
    }
    return w;
}

/* One half of the unit: its words 2 * half and the next. */
INLINE void expand_iq3(unpacked_weights *w, uint32_t half, const uint8_t *levels, words codes, words signs) {
    words nibbles[2];
    spread_codes(nibbles, codes);
    UNROLLED for (uint32_t i = 0; i < 2; i++) {
        set_signed_word(w, 2 * half + i, repeat_16_bytes(levels), nibbles[i], signs);
    }
}
