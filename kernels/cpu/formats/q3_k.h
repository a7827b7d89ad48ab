#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q3_K_unpack(const uint8_t *tile, int part) {
    words unit = lane_units(part);
    words low = bit_field(tile + 94, 16 + unit % 8 * 8 + unit / 8 * 4, 4);
    words high = bit_field(tile + 94, 80 + unit % 4 * 8 + unit / 4 * 2, 2);
    unpacked_weights w = {.coding = {BYTES_BELOW_32, 2},
                          .scale = splat_half(tile + 108) * words_to_floats((low | high << 4) - 32)};
    add_stripe_fields(w.q, tile + 32, 2, 0, part);
    add_stripe_fields(w.q, tile, 1, 2, part);
    return w;
}
