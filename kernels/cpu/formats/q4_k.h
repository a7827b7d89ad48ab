#pragma once

#include "cpu/formats/fields.h"

#define Q4_K_CODING ((byte_coding){.largest = 15, .has_minimum = true})

INLINE void Q4_K_unpack(unpacking *u) {
    read_k_scales(u);
    ROLLED for (size_t stripe = 0; stripe < 4; stripe++) {
        words v[8], q[8];
        read_8_words(v, u, 16 + 32 * stripe);
        UNROLLED for (uint32_t i = 0; i < 2; i++) {
            UNROLLED for (int k = 0; k < 8; k++) q[k] = byte_fields(v[k], 4 * i, 4, 0);
            put_32_weights(u, 2 * stripe + i, q);
        }
    }
}
