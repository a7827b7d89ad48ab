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

/* The low or the high two of four raised levels. Each is made the last byte of the half 1024. */
template <typename Format> DEVICE uint32_t levels_to_halves(uint32_t raised, bool is_high) {
    return subtract_halves(pick_bytes(raised, 0x64, is_high ? 0x4342 : 0x4140),
                           (0x6400 + level_bytes<Format>::BIAS) * 0x10001);
}

/* A tile's rows, from the warp's first column on. */
template <typename Format> struct staged_tile {
    const uint8_t *first;
    uint32_t stride;

    /* A part of a key in a group. The lane's own terms come first, so that the others can be an instruction's offset.
     */
    DEVICE const uint8_t *at(uint32_t own_key, uint32_t own_bytes, uint32_t key, uint32_t part) const {
        const uint8_t *own = first + (own_key * stride + own_bytes);
        return own + (key * stride + bytes_of<Format>(part * PART_COLUMNS));
    }

    /* What this lane gives to ldmatrix, for the first 16 columns of a part of the group from `key`. */
    DEVICE const uint4 *matrix_row(uint32_t key, uint32_t part) const {
        return reinterpret_cast<const uint4 *>(
            at(threadIdx.x % GROUP_KEYS, threadIdx.x % WARP / GROUP_KEYS * sizeof(uint4), key, part));
    }

    DEVICE float scale(uint32_t own_key, uint32_t key, uint32_t part) const {
        return read_half(at(own_key, 0, key, part));
    }

    /* The bytes of two neighbouring columns, within the part's first or second sixteen. */
    DEVICE uint32_t pair(uint32_t own_key, uint32_t own_pair, uint32_t key, uint32_t part, size_t sixteen,
                         size_t skipped_pairs = 0) const {
        return load<uint16_t>(at(own_key, 2 + 2 * own_pair, key, part) + sixteen * level_bytes<Format>::SECOND_AT +
                              2 * skipped_pairs);
    }
};

/* An A for each 16 columns, whose rows are the keys from `first`. */
template <typename Format> struct key_fragments {
    uint4 halves[2];
    float scales[2] = {}; /* of keys g and g + 8 */

    DEVICE key_fragments(staged_tile<Format> keys, uint32_t first, uint32_t part) {
#pragma unroll
        for (uint32_t i = 0; i < 2; i++) {
            if constexpr (Format::IS_FLOAT) {
                halves[i] = load_fragments(keys.matrix_row(first, part) + size_t{2} * i);
            } else {
                auto word = [&](uint32_t key, uint32_t skipped_pairs) {
                    uint32_t bytes = keys.pair(lane_g(), lane_t(), first + key, part, i, skipped_pairs);
                    return levels_to_halves<Format>(level_bytes<Format>::raised(bytes, i), false);
                };
                halves[i] = {word(0, 0), word(8, 0), word(0, 4), word(8, 4)};
                scales[i] = keys.scale(lane_g(), first + 8 * i, part);
            }
        }
    }
};

/* Four Bs, whose rows are keys. B number n has columns 8n + g of halves, but columns n / 2 * 16 + 2g + n % 2 of levels.
 */
template <typename Format> struct value_fragments {
    uint2 halves[4];
    float4 scales; /* of keys 2t, 2t + 1, 2t + 8 and 2t + 9 */

    DEVICE void read(staged_tile<Format> values, uint32_t first, uint32_t part) {
        if constexpr (Format::IS_FLOAT) {
#pragma unroll
            for (uint32_t n = 0; n < 4; n += 2) {
                uint4 b = load_transposed_fragments(values.matrix_row(first, part) + n);
                halves[n] = {b.x, b.y};
                halves[n + 1] = {b.z, b.w};
            }
            scales = quad_of(1.0f);
        } else {
#pragma unroll
            for (uint32_t n = 0; n < 4; n += 2) {
                auto pair = [&](uint32_t key) { return values.pair(2 * lane_t(), lane_g(), first + key, part, n / 2); };
                auto levels = [&](uint32_t key) {
                    return level_bytes<Format>::raised(pick_bytes(pair(key), pair(key + 1), 0x5140), n / 2);
                };
                uint32_t low = levels(0), high = levels(8);
                halves[n] = {levels_to_halves<Format>(low, false), levels_to_halves<Format>(high, false)};
                halves[n + 1] = {levels_to_halves<Format>(low, true), levels_to_halves<Format>(high, true)};
            }
            auto scale = [&](uint32_t key) { return values.scale(2 * lane_t(), first + key, part); };
            scales = {scale(0), scale(1), scale(8), scale(9)};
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

/* Stores the part's row g, given the first two sums of each B, or nothing if `part` is NULL. The whole warp calls.
 * Of halves a lane has two columns of each B, so neighbours trade until each has four of one. */
DEVICE void store_part(float *part, const float2 (&sums)[4], bool is_of_halves) {
    uint32_t t = lane_t(), column = is_of_halves ? t % 2 * 8 + t / 2 * QUAD : t * QUAD;
#pragma unroll
    for (size_t n = 0; n < 4; n += 2) {
        float2 low = sums[n], high = sums[n + 1];
        float4 quad = {low.x, high.x, low.y, high.y};
        if (is_of_halves) {
            float2 given = t % 2 ? low : high, got = {shuffle_xor<WARP>(given.x, 1), shuffle_xor<WARP>(given.y, 1)};
            quad = t % 2 ? float4{got.x, got.y, high.x, high.y} : float4{low.x, low.y, got.x, got.y};
        }
        if (part) store(part + 8 * n + column, quad);
    }
}
