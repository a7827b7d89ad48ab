/* Formats whose bits pick among uneven levels, directly or through a codebook. The levels are constants in registers,
 * and a byte permutation looks four of them up at once. */
#pragma once

#include "cuda/formats/unit.cuh"
#include "ops/codebooks.h"

template <int... LEVELS> struct level_table {
    static DEVICE constexpr uint32_t four_levels(uint32_t first) {
        constexpr int levels[16] = {LEVELS...};
        uint32_t word = 0;
        for (uint32_t i = 0; i < 4; i++) word |= (levels[first + i] & 255u) << 8 * i;
        return word;
    }

    /* Byte n is the level that nibble n names, among the eight from FIRST. */
    template <uint32_t FIRST = 0> static DEVICE uint32_t pick(uint32_t selector) {
        constexpr uint32_t low = four_levels(FIRST), high = four_levels(FIRST + 4);
        return pick_bytes(low, high, selector);
    }

    /* For a nibble in each byte: look in both halves of the table, and let bit 3 choose between them. */
    static DEVICE uint4 of_nibbles(uint4 nibbles) {
        return map_words(nibbles, [](uint32_t word) {
            uint32_t selector = pick_bytes(word | word >> 4, 0, 0x4420), within = selector & 0x7777;
            return pick_bytes(pick<0>(within), pick<8>(within), 0x3210 | (selector & 0x8888) >> 1);
        });
    }

    /* Bit i of `signs` negates weight i. No codebook has a level of 0, so nothing carries between bytes. */
    static DEVICE uint4 of_iq3_codes(uint4 codes, uint32_t signs) {
        auto negate = [](uint32_t word, uint32_t ones) { return (word ^ ones * 255) + ones; };
        uint4 ones = bits_to_bytes(signs);
        return {negate(pick(codes.x), ones.x), negate(pick(codes.y), ones.y), negate(pick(codes.z), ones.z),
                negate(pick(codes.w), ones.w)};
    }

    static DEVICE uint4 of_iq2_codes(uint32_t first, uint32_t second, uint32_t signs) {
        return of_iq3_codes({first & 0x3333, first >> 2 & 0x3333, second & 0x3333, second >> 2 & 0x3333}, signs);
    }
};

/* A unit's signs, from the low seven bits of each argument. */
DEVICE uint32_t unit_signs(uint32_t first, uint32_t second) {
    return complete_signs(first) | complete_signs(second) << 8;
}

/* The block's half times the odd number that the low nibble of `bits` stands for. */
DEVICE float odd_scale(const uint8_t *block, uint32_t bits) {
    return read_half(block) * static_cast<float>(2 * (bits & 15) + 1);
}

/* In eighths. Each of the two codes has a byte of `low` and three high bits, and is shifted down by a 1 or up by a 0.
 */
DEVICE uint4 iq1_unit(uint32_t low, uint32_t first_high, uint32_t second_high, uint32_t first_down,
                      uint32_t second_down) {
    using levels = level_table<-7, 1, 9, 0, -9, -1, 7, 0>;
    auto four = [](uint32_t code, uint32_t down) { return levels::pick((code & 0x3333) | down * 0x4444); };
    uint32_t first = iq1_s_codes[(low & 255) | (first_high & 7) << 8];
    uint32_t second = iq1_s_codes[low >> 8 | (second_high & 7) << 8];
    return {four(first, first_down), four(first >> 2, first_down), four(second, second_down),
            four(second >> 2, second_down)};
}
