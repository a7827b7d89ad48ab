#pragma once

#include "cpu/formats/fields.h"

#define Q5_0_CODING ((byte_coding){.largest = 31, .offset = 16})

INLINE void Q5_0_unpack(unpacking *u) {
    words q[8], head[4];
    read_4_words(head, u, 0);
    u->scales[0] = low_halves(head[0]);
    read_nibbles(q, u, 6);
    add_fifth_bits(q, straddling_word(head));
    put_32_weights(u, 0, q);
}
