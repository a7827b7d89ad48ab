#pragma once

#include "cpu/formats/fields.h"

#define NVFP4_CODING FP4_CODING

INLINE void NVFP4_unpack(unpacking *u) {
    words v[8], bytes = read_1_word(u, 0);
    bytes &= (words)((byte_vector)bytes != 0x7f);
    /* Moved to bit 7, E4M3 is a half that is 256 times too small. */
    UNROLLED for (uint32_t i = 0; i < 4; i++) u->scales[i] =
        low_halves(shift_bits(bytes, 8 * i, 7) & 127 << 7) * 128.0f;

    read_8_words(v, u, 4);
    UNROLLED for (size_t i = 0; i < 2; i++) {
        words q[8];
        UNROLLED for (size_t k = 0; k < 8; k++) q[k] = byte_fields(v[4 * i + k / 4 * 2 + k % 2], k / 2 % 2 * 4, 4, 0);
        pick_levels(q, fp4_levels());
        put_32_weights(u, i, q);
    }
}
