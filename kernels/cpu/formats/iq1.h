/* What IQ1_S and IQ1_M share. A byte is 8 times its level's index, and 2 more where the shift is upwards. */
#pragma once

#include "cpu/formats/codes.h"

#define IQ1_CODING ((byte_coding){.largest = 18, .offset = 9})

/* For each group of a block and each side, a pair of numbers, which then become their codes. */
typedef union {
    words pairs[TILE_STEPS][2];
    uint32_t each_pair[TILE_STEPS * 2 * VECTOR_LANES];
    uint16_t each[TILE_STEPS * 4 * VECTOR_LANES];
} iq1_codes;

/* 2,048 codes are too many for permutations. A whole block is looked up before any is used, so that no wide load waits
 * for these narrow stores. The empty statements keep the compiler from making vector code of it. */
__attribute__((noinline)) static void look_up_iq1_codes(iq1_codes *c) {
    UNROLLED for (size_t i = 0; i < COUNT_OF(c->each_pair); i++) {
        uint32_t pair = c->each_pair[i];
        uint16_t first = iq1_s_codes[pair & 0xffff], second = iq1_s_codes[pair >> 16];
        c->each[2 * i] = first;
        __asm__("" ::: "memory");
        c->each[2 * i + 1] = second;
        __asm__("" ::: "memory");
    }
}

/* The 16 bits that a group has among `v`. */
INLINE words group_bits(const words *v, size_t group) {
    return group % 2 ? v[group / 2] >> 16 : v[group / 2] & 0xffff;
}

/* The high bits of a group's four numbers start `stride` bits apart. */
INLINE void find_iq1_codes(iq1_codes *c, const words *low, const words *high, uint32_t stride) {
    UNROLLED for (size_t group = 0; group < TILE_STEPS; group++) {
        words bits = group_bits(high, group);
        bits = bits << 8 | bits << (24 - 2 * stride);
        UNROLLED for (uint32_t side = 0; side < 2; side++) {
            c->pairs[group][side] = byte_pair(low[group], side) | (bits >> stride * side & 0x07000700);
        }
    }
    look_up_iq1_codes(c);
}

/* What the bytes gain unless bit `bit` of `bits` is set. */
INLINE words iq1_shift(words bits, uint32_t bit) {
    return spread_byte(shift_bits(~bits, bit, 1) & 2, 0);
}

/* `shifts` has one for each of the group's four codes. */
INLINE void put_iq1_group(unpacking *u, size_t group, const iq1_codes *c, const words *shifts) {
    static const uint8_t levels[2][16] = {{0, 8, 16, 0, 0, 8, 16, 0, 0, 8, 16}, {0, 0, 0, 0, 8, 8, 8, 8, 16, 16, 16}};
    words q[8], nibbles[2];
    UNROLLED for (size_t side = 0; side < 2; side++) {
        spread_codes(nibbles, c->pairs[group][side]);
        UNROLLED for (size_t k = 0; k < 4; k++) {
            size_t code = side + k / 2 * 2;
            q[2 * code + k % 2] = pick_bytes(repeat_16_bytes(levels[k % 2]), nibbles[k / 2]) | shifts[code];
        }
    }
    put_32_weights(u, group, q);
}

/* `factor` times 2 * n + 1, where n is the three bits at `first_bit`. */
INLINE floats iq1_scale(floats factor, words v, uint32_t first_bit) {
    return factor * words_to_floats((shift_bits(v, first_bit, 1) & 14) | 1);
}
