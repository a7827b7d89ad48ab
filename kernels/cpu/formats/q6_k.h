#pragma once

#include "cpu/formats/fields.h"

#define Q6_K_CODING ((byte_coding){.largest = 63, .offset = 32})

INLINE void Q6_K_unpack(unpacking *u) {
    words tail[8];
    read_8_words(tail, u, 178);
    floats factor = low_halves(tail[7] >> 16);
    UNROLLED for (size_t i = 0; i < 16; i++) {
        u->scales[i] = factor * words_to_floats(signed_byte(tail[(14 + i) / 4], (14 + i) % 4));
    }
    ROLLED for (size_t half = 0; half < 2; half++) {
        words low[2][8], high[8], q[8];
        read_8_words(high, u, 128 + 32 * half);
        UNROLLED for (size_t i = 0; i < 4; i++) {
            if (i < 2) read_8_words(low[i], u, 64 * half + 32 * i);
            UNROLLED for (int k = 0; k < 8; k++) {
                q[k] = byte_fields(low[i % 2][k], i / 2 * 4, 4, 0) | byte_fields(high[k], 2 * i, 2, 4);
            }
            put_32_weights(u, 4 * half + i, q);
        }
    }
}
