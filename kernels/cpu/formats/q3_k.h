#pragma once

#include "cpu/formats/fields.h"

#define Q3_K_CODING ((byte_coding){.largest = 7, .offset = 4})

INLINE void Q3_K_unpack(unpacking *u) {
    words tail[4], thirds[8];
    read_4_words(tail, u, 94);
    floats factor = low_halves(tail[3] >> 16);
    UNROLLED for (size_t i = 0; i < 4; i++) {
        words scales = byte_fields(straddling_word(tail + i % 2), i / 2 * 4, 4, 0) |
                       byte_fields(straddling_word(tail + 2), 2 * i, 2, 4);
        scales = (words)((byte_vector)scales - 32);
        UNROLLED for (uint32_t j = 0; j < 4; j++) u->scales[4 * i + j] =
            factor * words_to_floats(signed_byte(scales, j));
    }
    read_8_words(thirds, u, 0);
    ROLLED for (size_t half = 0; half < 2; half++) {
        words v[8], q[8];
        read_8_words(v, u, 32 + 32 * half);
        UNROLLED for (uint32_t i = 0; i < 4; i++) {
            UNROLLED for (int k = 0; k < 8; k++) {
                q[k] = byte_fields(v[k], 2 * i, 2, 0) | byte_fields(thirds[k] >> 4 * half, i, 1, 2);
            }
            put_32_weights(u, 4 * half + i, q);
        }
    }
}
