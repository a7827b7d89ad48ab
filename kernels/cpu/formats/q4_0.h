#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q4_0_unpack(const uint8_t *tile, int part) {
    unpacked_weights w = {.coding = {BYTES_BELOW_32, 3}, .scale = low_halves(block_heads(tile, 18, part))};
    read_nibbles(w.q, tile + 2, 18, part);
    return w;
}
