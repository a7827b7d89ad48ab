#pragma once

#include "cpu/formats/codes.h"

INLINE unpacked_weights IQ3_XXS_unpack(const uint8_t *tile, int part) {
    static const uint8_t levels[16] = {IQ3_XXS_LEVELS};
    words bytes = pick_words(tile + 2, 16, lane_units(part)), word = pick_words(tile + 66, 8, lane_units(part) / 2);
    unpacked_weights w = {.coding = {BYTES_BELOW_128, 6}, .scale = odd_scale(tile, word >> 28, 0.25f)};
    UNROLLED for (uint32_t half = 0; half < 2; half++) {
        words numbers = byte_pair(bytes, (words){0} + 2 * half);
        expand_iq3(&w, half, levels, look_up_codes(iq3_xxs_codes, 256, numbers), packed_signs(word, part));
    }
    return w;
}
