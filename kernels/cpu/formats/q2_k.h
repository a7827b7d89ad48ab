#pragma once

#include "cpu/formats/fields.h"

#define Q2_K_CODING ((byte_coding){.largest = 3, .has_minimum = true})

INLINE void Q2_K_unpack(unpacking *u) {
    words both[4], tail[4];
    read_4_words(both, u, 0);
    read_4_words(tail, u, 68);
    floats scale = low_halves(tail[3]), minimum = low_halves(tail[3] >> 16);
    ROLLED for (size_t half = 0; half < 2; half++) {
        words v[8], q[8];
        UNROLLED for (size_t i = 0; i < 8; i++) {
            words byte = both[2 * half + i / 4] >> i % 4 * 8;
            u->scales[8 * half + i] = scale * words_to_floats(byte & 15);
            u->minimums[8 * half + i] = minimum * words_to_floats(byte >> 4 & 15);
        }
        read_8_words(v, u, 16 + 32 * half);
        UNROLLED for (uint32_t i = 0; i < 4; i++) {
            UNROLLED for (int k = 0; k < 8; k++) q[k] = byte_fields(v[k], 2 * i, 2, 0);
            put_32_weights(u, 4 * half + i, q);
        }
    }
}
