#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights MXFP4_unpack(const uint8_t *tile, int part) {
    words exponent = block_heads(tile, 17, part) & 255, is_subnormal = (words)((signed_words)exponent < 2);
    words scale = (is_subnormal & (exponent + 1) << 21) | (~is_subnormal & (exponent - 1) << 23);
    unpacked_weights w = {.coding = FP4_CODING, .scale = (floats)scale};
    read_nibbles(w.q, tile + 1, 17, part);
    pick_levels(w.q, fp4_levels());
    return w;
}
