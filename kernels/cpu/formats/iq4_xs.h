#pragma once

#include "cpu/formats/fields.h"

#define IQ4_XS_CODING SIGNED_BYTES

INLINE void IQ4_XS_unpack(unpacking *u) {
    words head[4];
    read_4_words(head, u, 0);
    floats factor = low_halves(head[0]);
    words low = head[1], high = head[0] >> 12;
    ROLLED for (size_t pair = 0; pair < 4; pair++) {
        words v[8], q[8];
        read_8_words(v, u, 8 + 32 * pair);
        UNROLLED for (size_t i = 0; i < 2; i++, low >>= 4, high >>= 2) {
            u->scales[2 * pair + i] = factor * words_to_floats(((low & 15) | (high & 48)) - 32);
            split_nibbles(q, v + 4 * i);
            pick_levels(q, iq4_levels());
            put_32_weights(u, 2 * pair + i, q);
        }
    }
}
