#pragma once

#include "cpu/formats/fields.h"

#define Q4_1_CODING ((byte_coding){.largest = 15, .has_minimum = true})

INLINE void Q4_1_unpack(unpacking *u) {
    words q[8], halves = read_1_word(u, 0);
    u->scales[0] = low_halves(halves);
    u->minimums[0] = -low_halves(halves >> 16);
    read_nibbles(q, u, 4);
    put_32_weights(u, 0, q);
}
