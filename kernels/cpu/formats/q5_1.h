#pragma once

#include "cpu/formats/fields.h"

#define Q5_1_CODING ((byte_coding){.largest = 31, .has_minimum = true})

INLINE void Q5_1_unpack(unpacking *u) {
    words q[8], head[4];
    read_4_words(head, u, 0);
    u->scales[0] = low_halves(head[0]);
    u->minimums[0] = -low_halves(head[0] >> 16);
    read_nibbles(q, u, 8);
    add_fifth_bits(q, head[1]);
    put_32_weights(u, 0, q);
}
