#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q5_K_unpack(const uint8_t *tile, int part) {
    unpacked_weights w = {.coding = WITH_MINIMUM};
    read_k_scales(&w, tile, part);
    add_stripe_fields(w.q, tile + 48, 4, 0, part);
    add_stripe_fields(w.q, tile + 16, 1, 4, part);
    return w;
}
