#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q4_K_unpack(const uint8_t *tile, int part) {
    unpacked_weights w = {.coding = WITH_MINIMUM};
    read_k_scales(&w, tile, part);
    add_stripe_fields(w.q, tile + 16, 4, 0, part);
    return w;
}
