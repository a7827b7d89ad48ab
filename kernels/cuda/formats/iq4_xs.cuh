/* IQ4_XS: a half, the high bits and then the nibbles of 8 scales, and 8 stripes of IQ4_NL's nibbles. */
#pragma once

#include "cuda/formats/levels.cuh"

struct iq4_xs : quantised<FORMAT_IQ4_XS, 256, 136> {
    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        uint32_t group = index / 2;
        uint2 head = load<uint2>(block);
        uint32_t scale = (head.y >> 4 * group & 15) | (head.x >> (16 + 2 * group) & 3) << 4;
        uint4 nibbles = fields(read_words(block + (8 + 16 * group)), index % 2 * 4, 15);
        return {level_table<IQ4_LEVELS>::of_nibbles(nibbles),
                half_to_float(head.x) * (static_cast<float>(scale) - 32.0f), 0.0f};
    }
};
