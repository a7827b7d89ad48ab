#pragma once

#include "cpu/formats/fields.h"

#define MXFP4_CODING FP4_CODING

INLINE void MXFP4_unpack(unpacking *u) {
    words q[8], exponent = read_1_word(u, 0) & 255, is_subnormal = (words)((signed_words)exponent < 2);
    u->scales[0] = (floats)((is_subnormal & (exponent + 1) << 21) | (~is_subnormal & (exponent - 1) << 23));
    read_nibbles(q, u, 1);
    pick_levels(q, fp4_levels());
    put_32_weights(u, 0, q);
}
