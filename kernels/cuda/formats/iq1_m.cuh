/* IQ1_M: 32 code numbers, a nibble for each with three high bits and the sign of its shift, and four times 16 bits:
 * three of scale for each of four units, and a nibble of the block's half. */
#pragma once

#include "cuda/formats/levels.cuh"

struct iq1_m : quantised<FORMAT_IQ1_M, 256, 56> {
    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        uint32_t low = load<uint16_t>(block + size_t{2} * index), high = read_byte(block + (32 + index));
        uint32_t a = load<uint32_t>(block + 48), b = load<uint32_t>(block + 52);
        float factor = half_to_float((a >> 12 & 15) | (a >> 24 & 0xf0) | (b >> 4 & 0xf00) | (b >> 16 & 0xf000));
        uint32_t scale = (index < 8 ? a : b) >> (index / 4 % 2 * 16 + index % 4 * 3) & 7;
        uint4 q = iq1_unit(low, high, high >> 4, high >> 3 & 1, high >> 7);
        return {q, factor * static_cast<float>(2 * scale + 1) * 0.125f, 0.0f};
    }
};
