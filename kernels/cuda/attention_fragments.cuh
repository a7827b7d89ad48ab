/* Keys and values in shared memory, as the operands of an mma, 16 keys by 32 columns at a time.
 *
 * Halves come by ldmatrix. A quantised block's levels become halves exactly, and its scale stays apart, since their
 * product would not fit a half. `g` and `t` are those of intrinsics.cuh. */
#pragma once

#include "cuda/formats.cuh"

constexpr uint32_t GROUP_KEYS = 16, PART_COLUMNS = 32;

DEVICE uint32_t lane_g() {
    return threadIdx.x % WARP / 4;
}

DEVICE uint32_t lane_t() {
    return threadIdx.x % 4;
}

/* A group's rows: key n is at `memory + starts[n]`. */
struct staged_group {
    const uint8_t *memory;
    const uint32_t *starts;

    template <typename Format> DEVICE const uint8_t *part(uint32_t key, uint32_t column) const {
        return memory + (starts[key] + bytes_of<Format>(column));
    }

    /* What this lane gives to ldmatrix, for the first 16 columns of a part. */
    DEVICE const uint4 *matrix_row(uint32_t column) const {
        return reinterpret_cast<const uint4 *>(part<f16>(threadIdx.x % GROUP_KEYS, column)) + threadIdx.x % WARP / 16;
    }
};

/* How a block keeps the levels of each 16 of its columns: from which byte, and raised by how much. */
template <typename Format> struct level_bytes;

template <> struct level_bytes<q8_0> {
    static constexpr uint32_t BIAS = 128, SECOND_AT = 16;

    static DEVICE uint32_t raised(uint32_t bytes, uint32_t) {
        return bytes ^ BIAS * EACH_BYTE;
    }
};

template <> struct level_bytes<q4_0> {
    static constexpr uint32_t BIAS = 8, SECOND_AT = 0;

    static DEVICE uint32_t raised(uint32_t bytes, uint32_t sixteen) {
        return bytes >> 4 * sixteen & 15 * EACH_BYTE;
    }
};

/* The bytes of two neighbouring columns, within the first or the second sixteen. */
template <typename Format> DEVICE uint32_t read_pair(const uint8_t *block, size_t sixteen, size_t pair) {
    return load<uint16_t>(block + 2 + sixteen * level_bytes<Format>::SECOND_AT + 2 * pair);
}

/* The low or the high two of four raised levels. Each is made the last byte of the half 1024. */
template <typename Format> DEVICE uint32_t levels_to_halves(uint32_t raised, bool is_high) {
    return subtract_halves(pick_bytes(raised, 0x64, is_high ? 0x4342 : 0x4140),
                           (0x6400 + level_bytes<Format>::BIAS) * 0x10001);
}

/* An A for each 16 columns, whose rows are keys. */
template <typename Format> struct key_fragments {
    uint4 halves[2];
    float scales[2] = {}; /* of keys g and g + 8 */

    DEVICE key_fragments(staged_group keys, uint32_t column) {
        if constexpr (Format::IS_FLOAT) {
            halves[0] = load_fragments(keys.matrix_row(column));
            halves[1] = load_fragments(keys.matrix_row(column) + 2);
        } else {
            const uint8_t *blocks[] = {keys.part<Format>(lane_g(), column), keys.part<Format>(lane_g() + 8, column)};
#pragma unroll
            for (uint32_t i = 0; i < 2; i++) {
                auto word = [&](uint32_t row, uint32_t pair) {
                    uint32_t bytes = read_pair<Format>(blocks[row] + 2 * static_cast<size_t>(lane_t()), i, pair);
                    return levels_to_halves<Format>(level_bytes<Format>::raised(bytes, i), false);
                };
                halves[i] = {word(0, 0), word(1, 0), word(0, 4), word(1, 4)};
                scales[i] = read_half(blocks[i]);
            }
        }
    }
};

/* Four Bs, whose rows are keys. B number n has columns 8n + g of halves, but columns n / 2 * 16 + 2g + n % 2 of levels.
 */
template <typename Format> struct value_fragments {
    uint2 halves[4];
    float4 scales; /* of keys 2t, 2t + 1, 2t + 8 and 2t + 9 */

    DEVICE void read(staged_group values, uint32_t column) {
        if constexpr (Format::IS_FLOAT) {
#pragma unroll
            for (uint32_t n = 0; n < 4; n += 2) {
                uint4 b = load_transposed_fragments(values.matrix_row(column) + n);
                halves[n] = {b.x, b.y};
                halves[n + 1] = {b.z, b.w};
            }
            scales = quad_of(1.0f);
        } else {
            auto block = [&](uint32_t key) { return values.part<Format>(2 * lane_t() + key, column); };
            const uint8_t *blocks[] = {block(0), block(1), block(8), block(9)};
#pragma unroll
            for (uint32_t n = 0; n < 4; n += 2) {
                auto levels = [&](uint32_t row) {
                    uint32_t bytes = pick_bytes(read_pair<Format>(blocks[row], n / 2, lane_g()),
                                                read_pair<Format>(blocks[row + 1], n / 2, lane_g()), 0x5140);
                    return level_bytes<Format>::raised(bytes, n / 2);
                };
                uint32_t low = levels(0), high = levels(2);
                halves[n] = {levels_to_halves<Format>(low, false), levels_to_halves<Format>(high, false)};
                halves[n + 1] = {levels_to_halves<Format>(low, true), levels_to_halves<Format>(high, true)};
            }
            scales = {read_half(blocks[0]), read_half(blocks[1]), read_half(blocks[2]), read_half(blocks[3])};
        }
    }

    /* Zeros the keys that `is_kept` does not name, since a weight of 0 would not cancel a NaN. */
    template <typename Test> DEVICE void keep(Test is_kept) {
        uint32_t key = 2 * lane_t();
        auto mask = [&](uint32_t first) {
            return (is_kept(first) ? 0xffffu : 0) | (is_kept(first + 1) ? 0xffff0000 : 0);
        };
#pragma unroll
        for (uint2 &b : halves) b = {b.x & mask(key), b.y & mask(key + 8)};
        scales = {is_kept(key) ? scales.x : 0, is_kept(key + 1) ? scales.y : 0, is_kept(key + 8) ? scales.z : 0,
                  is_kept(key + 9) ? scales.w : 0};
    }
};

/* Stores the part's row g, given the first two sums of each B. */
DEVICE void store_part(float *part, const float2 (&sums)[4], bool is_of_halves) {
#pragma unroll
    for (size_t n = 0; n < 4; n += 2) {
        float *at = part + 8 * n;
        size_t t = lane_t();
        if (is_of_halves) {
            store(at + 2 * t, sums[n]);
            store(at + 8 + 2 * t, sums[n + 1]);
        } else {
            store(at + 4 * t, float4{sums[n].x, sums[n + 1].x, sums[n].y, sums[n + 1].y});
        }
    }
}
