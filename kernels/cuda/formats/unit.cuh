/* How a file in this folder describes its block format, and the helpers that the descriptions share.
 *
 * A description is a struct that derives from `quantised` or `floating`. Its functions take a block in global or
 * shared memory, aligned to the largest power of two, up to 16, that divides its size.
 *   quantised   unit(block, index), as arith.h defines a unit; Q8_0 and Q4_0 also read one from aligned_bytes
 *   floating    element(at), and expand(out, at) for a unit's worth
 *   a KV cache's format also has encode(block, floats), and quad(row, column) for four values */
#pragma once

#include "cuda/quad.cuh"

template <uint32_t FORMAT, uint32_t BLOCK_ELEMENTS, uint32_t BLOCK_BYTES, bool MINIMUM = false> struct quantised {
    static constexpr uint32_t ID = FORMAT, ELEMENTS = BLOCK_ELEMENTS, BYTES = BLOCK_BYTES;
    static constexpr bool IS_FLOAT = BLOCK_ELEMENTS == 1, HAS_MINIMUM = MINIMUM;
};

template <uint32_t FORMAT, uint32_t BYTES> using floating = quantised<FORMAT, 1, BYTES>;

struct weight_unit {
    uint4 q; /* signed bytes */
    float scale, minimum;
};

constexpr uint32_t EACH_BYTE = 0x01010101;

DEVICE uint32_t read_byte(const uint8_t *at) {
    return load<uint8_t>(at);
}

DEVICE float read_half(const uint8_t *at) {
    return half_to_float(load<uint16_t>(at));
}

/* Four bytes at an even address. */
DEVICE uint32_t read_word(const uint8_t *at) {
    return load<uint16_t>(at) | static_cast<uint32_t>(load<uint16_t>(at + 2)) << 16;
}

/* Sixteen bytes at any address, from the aligned words that hold them and no others. */
DEVICE uint4 read_unaligned(const uint8_t *at) {
    uint32_t skew = reinterpret_cast<uintptr_t>(at) % 4, bits = 8 * skew;
    const uint8_t *words = at - skew;
    uint32_t a = load<uint32_t>(words), b = load<uint32_t>(words + 4), c = load<uint32_t>(words + 8);
    uint32_t d = load<uint32_t>(words + 12), e = load<uint32_t>(words + (skew ? 16 : 12));
    return {shift_pair(a, b, bits), shift_pair(b, c, bits), shift_pair(c, d, bits), shift_pair(d, e, bits)};
}

/* Bytes from a multiple of 8 on. At a constant, even offset they cost a few wide loads, which neighbours share. */
struct aligned_bytes {
    const uint8_t *start;

    DEVICE uint32_t whole_word(uint32_t offset) const {
        uint2 pair = load<uint2>(start + (offset & ~7u));
        return offset & 4 ? pair.y : pair.x;
    }

    DEVICE float half(uint32_t offset) const {
        return half_to_float(whole_word(offset) >> offset % 4 * 8);
    }

    DEVICE uint4 sixteen(uint32_t offset) const {
        auto word = [&](uint32_t at) {
            return at % 4 ? shift_pair(whole_word(at), whole_word(at + 4), 16) : whole_word(at);
        };
        return {word(offset), word(offset + 4), word(offset + 8), word(offset + 12)};
    }
};

/* Sixteen bytes at a multiple of 4. */
DEVICE uint4 read_words(const uint8_t *at) {
    return {load<uint32_t>(at), load<uint32_t>(at + 4), load<uint32_t>(at + 8), load<uint32_t>(at + 12)};
}

template <typename Function> DEVICE uint4 map_words(uint4 a, Function f) {
    return {f(a.x), f(a.y), f(a.z), f(a.w)};
}

/* From each byte, the field of `mask` that lies `shift` bits up. */
DEVICE uint4 fields(uint4 bytes, uint32_t shift, uint32_t mask) {
    return map_words(bytes, [=](uint32_t word) { return word >> shift & mask * EACH_BYTE; });
}

/* Puts `high` above the nibble in each byte. */
DEVICE uint4 above_nibbles(uint4 low, uint4 high) {
    return {low.x | high.x << 4, low.y | high.y << 4, low.z | high.z << 4, low.w | high.w << 4};
}

/* Byte i is bit i. */
DEVICE uint4 bits_to_bytes(uint32_t bits) {
    return map_words({bits, bits >> 4, bits >> 8, bits >> 12},
                     [](uint32_t word) { return (word & 15) * 0x204081 & EACH_BYTE; });
}

/* A unit's pairs of bits, where each 32 bytes hold four stripes of 32 pairs. */
DEVICE uint4 bit_pairs(const uint8_t *bytes, uint32_t index) {
    return fields(read_unaligned(bytes + (index / 8 * 32 + index % 2 * 16)), index / 2 % 4 * 2, 3);
}

/* Subtracts from each byte, all below 128, with no borrow between them. */
DEVICE uint32_t lower_bytes(uint32_t word, uint32_t by) {
    return (word + (128 - by) * EACH_BYTE) ^ 128 * EACH_BYTE;
}

DEVICE uint4 lower_bytes(uint4 words, uint32_t by) {
    return map_words(words, [=](uint32_t word) { return lower_bytes(word, by); });
}

/* Signed bytes. Each is raised by 128 and made the last byte of the float 2^23, since a card converts integers far more
 * slowly than it adds. */
DEVICE float4 bytes_to_quad(uint32_t word) {
    auto byte = [=](uint32_t n) {
        return float_from_bits(pick_bytes(word ^ 128 * EACH_BYTE, 0x4b000000, 0x7440 + n)) - (0x1p23f + 128);
    };
    return {byte(0), byte(1), byte(2), byte(3)};
}

/* Q4_K and Q5_K start alike: two halves, then a 6-bit scale and minimum for each group of 32. These are those of the
 * four groups around one, a byte each. */
struct k_numbers {
    uint32_t scales, minimums;

    DEVICE k_numbers(uint4 head, uint32_t group) {
        bool is_low = group < 4;
        uint32_t low_bits = (is_low ? 63 : 15) * EACH_BYTE, high_bits = is_low ? 0 : 48 * EACH_BYTE;
        scales = ((is_low ? head.y : head.w) & low_bits) | (head.y >> 2 & high_bits);
        minimums = ((is_low ? head.z : head.w >> 4) & low_bits) | (head.z >> 2 & high_bits);
    }
};

DEVICE weight_unit with_k_scales(uint4 q, const uint8_t *block, uint32_t group) {
    uint4 head = load<uint4>(block);
    k_numbers numbers(head, group);
    auto number = [=](uint32_t word) { return static_cast<float>(word >> group % 4 * 8 & 255); };
    float2 factors = unpack_halves(head.x);
    return {q, factors.x * number(numbers.scales), factors.y * number(numbers.minimums)};
}
