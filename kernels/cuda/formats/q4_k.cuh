/* Q4_K: 16 bytes of scales and minimums, then 256 nibbles in stripes of 32. */
#pragma once

#include "cuda/formats/unit.cuh"

struct q4_k : quantised<FORMAT_Q4_K, 256, 144, true> {
    static DEVICE uint4 nibbles(const uint8_t *stripes, uint32_t index) {
        return fields(load<uint4>(stripes + (index / 4 * 32 + index % 2 * 16)), index / 2 % 2 * 4, 15);
    }

    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        return with_k_scales(nibbles(block + 16, index), block, index / 2);
    }
};
