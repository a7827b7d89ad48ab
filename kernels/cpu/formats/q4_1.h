#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q4_1_unpack(const uint8_t *tile, int part) {
    words heads = block_heads(tile, 20, part);
    unpacked_weights w = {.coding = WITH_MINIMUM, .scale = low_halves(heads), .minimum = -low_halves(heads >> 16)};
    read_nibbles(w.q, tile + 4, 20, part);
    return w;
}
