/* NVFP4: an unsigned E4M3 scale for each of 4 units, then 64 floats of 4 bits in stripes of 8. */
#pragma once

#include "cuda/formats/levels.cuh"

struct nvfp4 : quantised<FORMAT_NVFP4, 64, 36> {
    static DEVICE weight_unit unit(const uint8_t *block, uint32_t index) {
        uint32_t a = load<uint32_t>(block + (4 + 8 * index)), b = load<uint32_t>(block + (8 + 8 * index));
        /* Moved to bit 7, E4M3 is a half that is 256 times too small. */
        uint32_t bits = read_byte(block + index);
        float scale = bits == 0x7f ? 0.0f : half_to_float((bits & 127) << 7) * 128.0f;
        return {level_table<FP4_LEVELS>::of_nibbles(fields({a, b, a >> 4, b >> 4}, 0, 15)), scale, 0.0f};
    }
};
