#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q5_1_unpack(const uint8_t *tile, int part) {
    words heads[4];
    block_words(heads, tile, 24, part);
    unpacked_weights w = {
        .coding = WITH_MINIMUM, .scale = low_halves(heads[0]), .minimum = -low_halves(heads[0] >> 16)};
    read_nibbles(w.q, tile + 8, 24, part);
    add_fifth_bits(w.q, heads[1], part);
    return w;
}
