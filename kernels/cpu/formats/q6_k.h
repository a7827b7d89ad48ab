#pragma once

#include "cpu/formats/fields.h"

#define Q6_K_CODING ((byte_coding){.largest = 63, .offset = 32})

INLINE void Q6_K_unpack(unpacking *u) {
    words scales[4], tail[4];
    read_4_words(scales, u, 192);
    read_4_words(tail, u, 194);
    floats factor = low_halves(tail[3] >> 16);
    UNROLLED for (size_t i = 0; i < 4; i++) scale_signed_bytes(u->scales + 4 * i, factor, scales[i]);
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
