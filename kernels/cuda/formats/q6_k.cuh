/* Q6_K: 256 nibbles in stripes of 64, their two high bits, a signed byte of scale for each unit, and a half. */
#pragma once

#include "cuda/formats/unit.cuh"

struct q6_k : quantised<FORMAT_Q6_K, 256, 210> {
    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        uint4 low = fields(read_unaligned(block + (index / 8 * 64 + index % 4 * 16)), index / 4 % 2 * 4, 15);
        uint4 q = lower_bytes(above_nibbles(low, bit_pairs(block + 128, index)), 32);
        return {q, read_half(block + 208) * static_cast<float>(load<int8_t>(block + 192 + index)), 0.0f};
    }
};
