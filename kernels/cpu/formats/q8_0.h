#pragma once

#include "cpu/formats/fields.h"

#define Q8_0_CODING SIGNED_BYTES

INLINE void Q8_0_unpack(unpacking *u) {
    words q[8];
    u->scales[0] = low_halves(read_1_word(u, 0));
    read_8_words(q, u, 2);
    UNROLLED for (int k = 0; k < 8; k++) q[k] ^= SIGNED_FLIP;
    put_32_weights(u, 0, q);
}
