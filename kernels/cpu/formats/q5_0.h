#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q5_0_unpack(const uint8_t *tile, int part) {
    words heads[4];
    block_words(heads, tile, 22, part);
    unpacked_weights w = {.coding = {BYTES_BELOW_32, 4}, .scale = low_halves(heads[0])};
    read_nibbles(w.q, tile + 6, 22, part);
    add_fifth_bits(w.q, heads[0] >> 16 | heads[1] << 16, part);
    return w;
}
