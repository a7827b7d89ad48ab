#pragma once

#include "cpu/formats/codes.h"

INLINE unpacked_weights IQ3_S_unpack(const uint8_t *tile, int part) {
    static const uint8_t levels[16] = {IQ3_S_LEVELS};
    words unit = lane_units(part), bytes = pick_words(tile + 2, 16, unit), ninth = bit_field(tile + 66, 4 * unit, 4);
    unpacked_weights w = {.coding = {BYTES_BELOW_32, 4},
                          .scale = odd_scale(tile, bit_field(tile + 94, 96 + unit / 2 * 4, 4), 1.0f)};
    UNROLLED for (uint32_t half = 0; half < 2; half++) {
        words numbers = byte_pair(bytes, (words){0} + 2 * half) | ((ninth << 8 | ninth << 23) >> 2 * half & 0x01000100);
        expand_iq3(&w, half, levels, look_up_codes(iq3_s_codes, 512, numbers), unit_byte_pair(tile + 74, part));
    }
    return w;
}
