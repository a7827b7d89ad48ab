/* Half a tile of one row, decoded into a thread's registers, and its sums with a token by dp4a. The switch on the
 * format ends with the decoding, so every format shares the loops over tokens. */
#pragma once

#include "cuda/formats.cuh"

constexpr uint32_t HALF_ELEMENTS = TILE_ELEMENTS / 2, HALF_UNITS = HALF_ELEMENTS / UNIT_ELEMENTS;
constexpr uint32_t HALF_STEPS = HALF_ELEMENTS / STEP_ELEMENTS;

/* What arith.h does with a format's groups. */
template <uint32_t UNITS, bool MINIMUM> struct group_rule {
    static constexpr uint32_t GROUP_UNITS = UNITS, HALF_GROUPS = HALF_UNITS / UNITS;
    static constexpr bool HAS_MINIMUM = MINIMUM;
};

struct half_tile {
    uint4 q[HALF_UNITS];
    float scales[HALF_UNITS], minimums[HALF_UNITS]; /* by group */
    bool has_unit_groups, has_minimum;

    template <typename Action> DEVICE void with_rule(Action action) const {
        if (!has_unit_groups && has_minimum) {
            action(group_rule<2, true>());
        } else if (!has_unit_groups) {
            action(group_rule<2, false>());
        } else if (!has_minimum) {
            action(group_rule<1, false>());
        } else {
            action(group_rule<1, true>());
        }
    }
};

/* A row may end within the half, after `columns`. The groups beyond get zeros, as their activations' steps are. */
template <typename Format, typename UnitAt> DEVICE void take_units(half_tile &h, uint32_t columns, UnitAt unit_at) {
    constexpr uint32_t GROUP_UNITS = HAS_UNIT_GROUPS(Format::ID) ? 1 : 2;
    h.has_unit_groups = GROUP_UNITS == 1;
    h.has_minimum = Format::HAS_MINIMUM;
#pragma unroll
    for (uint32_t u = 0; u < HALF_UNITS; u++) {
        weight_unit unit = unit_at(u);
        h.q[u] = unit.q;
        if (u % GROUP_UNITS) continue;
        h.scales[u / GROUP_UNITS] = u * UNIT_ELEMENTS < columns ? unit.scale : 0.0f;
        h.minimums[u / GROUP_UNITS] = u * UNIT_ELEMENTS < columns ? unit.minimum : 0.0f;
    }
}

/* `tile` lies in shared memory, with room for a whole one, and its row has `columns` from there on. `is_aligned` says
 * that all of a warp's tiles start a chunk. */
template <typename Formats>
DEVICE void decode_half(half_tile &h, uint32_t format, bool is_aligned, const uint8_t *tile, uint32_t half,
                        uint32_t columns) {
    Formats::choose(format, [&](auto f) {
        using Format = decltype(f);
        if constexpr (Format::ELEMENTS == TILE_ELEMENTS) {
            take_units<Format>(h, HALF_ELEMENTS,
                               [=](uint32_t u) { return Format::unit(tile, half % 2 * HALF_UNITS + u); });
        } else {
            const uint8_t *blocks = tile + half * bytes_of<Format>(HALF_ELEMENTS);
            uint32_t left = columns - least(columns, half * HALF_ELEMENTS);
            if constexpr (Format::ID == FORMAT_Q8_0 || Format::ID == FORMAT_Q4_0) {
                auto aligned_unit = [=](uint32_t u) { return Format::unit(aligned_bytes{blocks}, u); };
                if (is_aligned) return take_units<Format>(h, left, aligned_unit);
            }
            take_units<Format>(h, left, [=](uint32_t u) { return unit_of<Format>(blocks, u); });
        }
    });
}

DEVICE bool has_aligned_tiles(const uint8_t *weights, uint32_t row_bytes) {
    return (reinterpret_cast<uintptr_t>(weights) | row_bytes) % sizeof(uint4) == 0;
}

DEVICE int dot16(uint4 a, uint4 b, int sum) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, sum))));
}

/* Goes on with a tile's sum. `read` gives a chunk of the token's tile, from wherever that lies. */
template <typename Rule, typename Read>
DEVICE float add_half(float sum, const half_tile &h, const packed_tile *x, uint32_t half, Read read) {
    const uint4 *units = x->q + half * HALF_UNITS;
    const auto *pairs = reinterpret_cast<const uint4 *>(x->steps + half * HALF_STEPS);
    const uint4 steps[] = {read(pairs), read(pairs + 1)};
#pragma unroll
    for (uint32_t g = 0; g < Rule::HALF_GROUPS; g++) {
        uint32_t first = g * Rule::GROUP_UNITS;
        uint4 q = read(units + first), pair = steps[first / 4];
        float step = float_from_bits(first / 2 % 2 ? pair.z : pair.x);
        float step_total = float_from_bits(first / 2 % 2 ? pair.w : pair.y);
        int dot = dot16(h.q[first], q, 0);
        if constexpr (Rule::GROUP_UNITS == 2) {
            dot = dot16(h.q[first + 1], read(units + first + 1), dot);
        } else if constexpr (Rule::HAS_MINIMUM) {
            step_total = step * static_cast<float>(dot16({EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE}, q, 0));
        }
        sum = fmaf(h.scales[g] * static_cast<float>(dot), step, sum);
        if (Rule::HAS_MINIMUM) sum = fmaf(-h.minimums[g], step_total, sum);
    }
    return sum;
}
