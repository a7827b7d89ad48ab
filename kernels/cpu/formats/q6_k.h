#pragma once

#include "cpu/formats/fields.h"

INLINE unpacked_weights Q6_K_unpack(const uint8_t *tile, int part) {
    words unit = lane_units(part), in_top_byte = pick_bytes(repeat_16_bytes(tile + 192), unit << 24);
    unpacked_weights w = {.coding = {BYTES_BELOW_64, 5},
                          .scale = splat_half(tile + 208) * words_to_floats((words)((signed_words)in_top_byte >> 24))};
    UNROLLED for (size_t half = 0; half < 2; half++) {
        words low = pair_of_32_bytes(tile + 64 * half, 32, part);
        words high = pair_of_32_bytes(tile + 128 + 32 * half, 0, part) >> (unit & 2);
        w.q[2 * half] = (low & 15 * EACH_BYTE) | (high << 4 & 48 * EACH_BYTE);
        w.q[2 * half + 1] = (low >> 4 & 15 * EACH_BYTE) | (high & 48 * EACH_BYTE);
    }
    transpose_words(w.q);
    return w;
}
