/* Q8_0: a half scale, then 32 signed bytes. */
#pragma once

#include "cuda/formats/unit.cuh"

struct q8_0 : quantised<FORMAT_Q8_0, 32, 34> {
    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        return {read_unaligned(block + (2 + index * UNIT_ELEMENTS)), read_half(block), 0.0f};
    }

    static DEVICE weight_unit unit(aligned_bytes blocks, uint32_t index) {
        uint32_t block = index / 2 * BYTES;
        return {blocks.sixteen(block + 2 + index % 2 * UNIT_ELEMENTS), blocks.half(block), 0.0f};
    }

    static DEVICE float4 quad(const uint8_t *row, size_t column) {
        const uint8_t *block = row + column / ELEMENTS * BYTES;
        return bytes_to_quad(read_word(block + 2 + column % ELEMENTS)) * read_half(block);
    }

    static DEVICE void encode(uint8_t *block, const float *in) {
        float peak = quantise_peak(in);
        store(block, float_to_half(quantise_step(peak)));
        float factor = quantise_factor(peak);
        for (uint32_t i = 0; i < ELEMENTS; i++) block[2 + i] = static_cast<uint8_t>(round_to_int(in[i] * factor));
    }
};
