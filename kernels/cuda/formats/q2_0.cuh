/* Q2_0: a half scale, then 64 pairs of bits in order, each 1 above its value. */
#pragma once

#include "cuda/formats/levels.cuh"

struct q2_0 : quantised<FORMAT_Q2_0, 64, 18> {
    static DEVICE uint2 eight_weights(const uint8_t *at) {
        using levels = level_table<-1, 0, 1, 2>;
        uint32_t pairs = load<uint16_t>(at);
        uint32_t even = levels::pick(pairs & 0x3333), odd = levels::pick(pairs >> 2 & 0x3333);
        return {pick_bytes(even, odd, 0x5140), pick_bytes(even, odd, 0x7362)};
    }

    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        uint2 first = eight_weights(block + (2 + 4 * index)), second = eight_weights(block + (4 + 4 * index));
        return {{first.x, first.y, second.x, second.y}, read_half(block), 0.0f};
    }
};
