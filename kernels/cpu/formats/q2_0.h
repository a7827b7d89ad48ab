#pragma once

#include "cpu/formats/fields.h"

#define Q2_0_CODING ((byte_coding){.largest = 3, .offset = 1})

/* Byte n of q[k] is pair n of byte k. Each interleaving halves the fields, and leaves a byte's four rows together. */
INLINE void spread_bit_pairs(words *q, words v) {
    static const uint8_t by_place[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    v = pick_bytes(v, repeat_16_bytes(by_place));
    words nibbles[2];
    interleave_bytes(nibbles, v, v >> 4);
    UNROLLED for (size_t i = 0; i < 2; i++) {
        interleave_bytes(q + 2 * i, byte_fields(nibbles[i], 0, 2, 0), byte_fields(nibbles[i], 2, 2, 0));
    }
}

INLINE void Q2_0_unpack(unpacking *u) {
    words v[4];
    u->scales[0] = u->scales[1] = low_halves(read_1_word(u, 0));
    read_4_words(v, u, 2);
    UNROLLED for (size_t group = 0; group < 2; group++) {
        words q[8];
        UNROLLED for (size_t i = 0; i < 2; i++) spread_bit_pairs(q + 4 * i, v[2 * group + i]);
        put_32_weights(u, group, q);
    }
}
