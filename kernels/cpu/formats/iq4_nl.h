#pragma once

#include "cpu/formats/fields.h"

#define IQ4_NL_CODING SIGNED_BYTES

INLINE void IQ4_NL_unpack(unpacking *u) {
    words q[8];
    u->scales[0] = low_halves(read_1_word(u, 0));
    read_nibbles(q, u, 2);
    pick_levels(q, iq4_levels());
    put_32_weights(u, 0, q);
}
