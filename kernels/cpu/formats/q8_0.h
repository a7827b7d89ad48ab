#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q8_0_unpack(const uint8_t *tile, int part) {
    unpacked_weights w = {.coding = SIGNED_BYTES, .scale = low_halves(block_heads(tile, 34, part))};
    UNROLLED for (size_t c = 0; c < 4; c++) w.q[c] = pair_of_32_bytes(tile + 68 * c + 2, 34, part) ^ SIGNED_FLIP;
    transpose_words(w.q);
    return w;
}
