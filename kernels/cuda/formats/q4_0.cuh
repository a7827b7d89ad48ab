/* Q4_0: a half scale, then 32 nibbles, each 8 above its value. */
#pragma once

#include "cuda/formats/unit.cuh"

struct q4_0 : quantised<FORMAT_Q4_0, 32, 18> {
    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        uint4 nibbles = fields(read_unaligned(block + 2), 4 * index, 15);
        return {lower_bytes(nibbles, 8), read_half(block), 0.0f};
    }

    static DEVICE weight_unit unit(aligned_bytes blocks, uint32_t index) {
        uint32_t block = index / 2 * BYTES;
        return {lower_bytes(fields(blocks.sixteen(block + 2), index % 2 * 4, 15), 8), blocks.half(block), 0.0f};
    }

    static DEVICE float4 quad(const uint8_t *row, size_t column) {
        const uint8_t *block = row + column / ELEMENTS * BYTES;
        uint32_t nibbles = read_word(block + 2 + column % 16) >> column / 16 % 2 * 4 & 15 * EACH_BYTE;
        return bytes_to_quad(lower_bytes(nibbles, 8)) * read_half(block);
    }

    static DEVICE void encode(uint8_t *block, const float *in) {
        float extreme = 0;
        for (uint32_t i = 0; i < ELEMENTS; i++) {
            extreme = magnitude_bits(in[i]) > magnitude_bits(extreme) ? in[i] : extreme;
        }
        store(block, float_to_half(extreme / -8.0f));
        float factor = fabsf(extreme) > 1e-30f ? -8.0f / extreme : 0.0f;
        auto level = [=](uint32_t i) { return least(round_to_int(in[i] * factor) + 8, 15); };
        for (uint32_t i = 0; i < 16; i++) block[2 + i] = static_cast<uint8_t>(level(i) | level(i + 16) << 4);
    }
};
