#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights IQ4_XS_unpack(const uint8_t *tile, int part) {
    words group = lane_units(part) / 2;
    words scale = bit_field(tile, 32 + 4 * group, 4) | bit_field(tile, 16 + 2 * group, 2) << 4;
    unpacked_weights w = {.coding = SIGNED_BYTES, .scale = splat_half(tile) * words_to_floats(scale - 32)};
    read_nibbles(w.q, tile + 8, 16, part);
    pick_levels(w.q, iq4_levels());
    return w;
}
