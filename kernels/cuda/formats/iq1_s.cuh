/* IQ1_S: a half, 32 code numbers, and 16 bits for each group of 32: three high bits for each of its numbers, three of
 * scale, and the sign of its shift. */
#pragma once

#include "cuda/formats/levels.cuh"

struct iq1_s : quantised<FORMAT_IQ1_S, 256, 50> {
    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        uint32_t low = load<uint16_t>(block + (2 + 2 * index)), bits = load<uint16_t>(block + (34 + index / 2 * 2));
        uint32_t high = bits >> index % 2 * 6;
        uint4 q = iq1_unit(low, high, high >> 3, bits >> 15, bits >> 15);
        return {q, odd_scale(block, bits >> 12 & 7) * 0.125f, 0.0f};
    }
};
