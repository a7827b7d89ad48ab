#pragma once

#include "cpu/formats/fields.h"

#define Q4_0_CODING ((byte_coding){.largest = 15, .offset = 8})

INLINE void Q4_0_unpack(unpacking *u) {
    words q[8];
    u->scales[0] = low_halves(read_1_word(u, 0));
    read_nibbles(q, u, 2);
    put_32_weights(u, 0, q);
}
