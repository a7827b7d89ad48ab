#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights NVFP4_unpack(const uint8_t *tile, int part) {
    words v[4], unit = lane_units(part), is_second = -(unit % 2);
    group_words(v, tile, 0, 36, part);
    /* Moved to bit 7, E4M3 is a half that is 256 times too small. */
    words bits = v[0] >> unit % 4 * 8 & 255;
    unpacked_weights w = {.coding = FP4_CODING,
                          .scale = low_halves((bits & 127 & (words)(bits != 0x7f)) << 7) * 128.0f};

    group_words(v, tile + 4, 16, 36, part);
    UNROLLED for (uint32_t k = 0; k < 4; k++) {
        w.q[k] = ((v[k % 2] & ~is_second) | (v[2 + k % 2] & is_second)) >> k / 2 * 4 & 15 * EACH_BYTE;
    }
    pick_levels(w.q, fp4_levels());
    return w;
}
