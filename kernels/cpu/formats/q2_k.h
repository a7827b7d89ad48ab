#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q2_K_unpack(const uint8_t *tile, int part) {
    words both = bit_field(tile, 8 * lane_units(part), 8);
    unpacked_weights w = {.coding = WITH_MINIMUM,
                          .scale = splat_half(tile + 80) * words_to_floats(both & 15),
                          .minimum = splat_half(tile + 82) * words_to_floats(both >> 4)};
    add_stripe_fields(w.q, tile + 16, 2, 0, part);
    return w;
}
