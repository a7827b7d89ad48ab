/* Rows of weights times 1 to 16 tokens: the heart of decode's products and of the experts.
 *
 * A half warp owns two rows, and lane i holds partial sum i of each, for every token. Bound by VRAM bandwidth, so each
 * weight is loaded once for all tokens. Blocks are not aligned for wide loads, so a row goes a segment at a time
 * through shared memory, in aligned 16-byte chunks, and the next segment is in flight while this one is summed.
 * The sums are added in the order of arith.h: any other order makes a hit differ from a miss. */
#pragma once

#include "cuda/formats.cuh"

#include <type_traits>

constexpr uint32_t TEAM_ROWS = 2, CHUNK_BYTES = sizeof(uint4), STAGE_CHUNKS = 70;
/* Tokens are summed in groups, whose loads the compiler can overlap; a short group repeats its last token. */
constexpr uint32_t TOKEN_GROUP = 4;

struct team_stage {
    uint4 chunks[TEAM_ROWS][STAGE_CHUNKS];
};

/* The rows of an activation that a kernel built for up to MOST tokens reads. */
template <uint32_t MOST> struct token_set {
    activation in;
    uint32_t count, rows[MOST];

    template <typename RowOf> DEVICE token_set(const activation &a, uint32_t n, RowOf row_of) : in(a), count(n) {
#pragma unroll
        for (uint32_t t = 0; t < MOST; t++) rows[t] = row_of(least(t, n - 1));
    }

    template <typename Action> DEVICE void for_each(Action action) const {
#pragma unroll
        for (uint32_t t = 0; t < MOST; t++) {
            if (t && t % TOKEN_GROUP == 0 && t >= count) break;
            action(t);
        }
    }
};

/* A format that has a build of the loops to itself. */
template <typename Format> struct own_loops {
    static constexpr bool IS_FLOAT = Format::IS_FLOAT, IS_ALIGNED = IS_FLOAT || Format::BYTES % CHUNK_BYTES == 0;
    static constexpr uint32_t COLUMNS = IS_FLOAT ? 1024 / Format::BYTES : 4 * TILE_ELEMENTS;
    static constexpr uint32_t MOST_BYTES = COLUMNS / Format::ELEMENTS * Format::BYTES, UNROLLED_TILES = 2;
    static constexpr bool has_minimum = Format::HAS_MINIMUM;

    DEVICE uint32_t bytes(uint32_t columns) const {
        return bytes_of<Format>(columns);
    }

    DEVICE float element(const uint8_t *row, uint32_t column) const {
        return Format::element(row + bytes(column));
    }

    DEVICE void decode(weight_unit (&out)[TEAM_ROWS], const uint8_t *const (&rows)[TEAM_ROWS], uint32_t unit) const {
#pragma unroll
        for (uint32_t r = 0; r < TEAM_ROWS; r++) out[r] = unit_of<Format>(rows[r], unit);
    }
};

/* Quantised formats that share one build, which switches on the format only to decode. */
template <typename List> struct shared_loops {
    static constexpr bool IS_FLOAT = false, IS_ALIGNED = false;
    static constexpr uint32_t COLUMNS = 4 * TILE_ELEMENTS, MOST_BYTES = 4 * List::MOST_TILE_BYTES, UNROLLED_TILES = 1;
    uint32_t format, tile_bytes = 0;
    bool has_minimum = false;

    /* `tile_bytes` stays 0 for a format that is not in the list. */
    DEVICE explicit shared_loops(uint32_t id) : format(id) {
        List::choose(format, [&](auto f) {
            tile_bytes = bytes_of<decltype(f)>(TILE_ELEMENTS);
            has_minimum = decltype(f)::HAS_MINIMUM;
        });
    }

    DEVICE uint32_t bytes(uint32_t columns) const {
        return columns / STEP_ELEMENTS * tile_bytes / (TILE_ELEMENTS / STEP_ELEMENTS);
    }

    DEVICE void decode(weight_unit (&out)[TEAM_ROWS], const uint8_t *const (&rows)[TEAM_ROWS], uint32_t unit) const {
        List::choose(format, [&](auto f) { own_loops<decltype(f)>().decode(out, rows, unit); });
    }
};

/* One segment of one row, on its way from global to shared memory. */
template <typename Loops> struct row_segment {
    static constexpr uint32_t CHUNKS =
        DIVIDE_UP(Loops::MOST_BYTES + (Loops::IS_ALIGNED ? 0 : CHUNK_BYTES - 1), CHUNK_BYTES);
    static constexpr uint32_t LOADS = DIVIDE_UP(CHUNKS, LANES);
    static_assert(CHUNKS <= STAGE_CHUNKS, "a segment must fit its stage");

    uint4 chunks[LOADS] = {};
    uint32_t skew = 0;

    DEVICE void fetch(const Loops &loops, const uint8_t *row, uint32_t column, uint32_t columns) {
        const uint8_t *start = row + loops.bytes(column);
        skew = Loops::IS_ALIGNED ? 0 : reinterpret_cast<uintptr_t>(start) % CHUNK_BYTES;
        uint32_t end = skew + loops.bytes(least(columns - column, Loops::COLUMNS));
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++) {
            uint32_t at = (i * LANES + threadIdx.x % LANES) * CHUNK_BYTES;
            if (at < end) chunks[i] = load_once<uint4>(start - skew + at);
        }
    }

    /* Returns where the segment's first block now lies. */
    DEVICE const uint8_t *put(uint4 *stage) const {
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++) {
            uint32_t chunk = i * LANES + threadIdx.x % LANES;
            if (chunk < CHUNKS) store(stage + chunk, chunks[i]);
        }
        return reinterpret_cast<const uint8_t *>(stage) + skew;
    }
};

template <typename Loops, uint32_t MOST>
DEVICE void add_floats(const Loops &loops, float (&sums)[TEAM_ROWS][MOST], const uint8_t *const (&staged)[TEAM_ROWS],
                       const token_set<MOST> &tokens, uint32_t first_column, uint32_t columns) {
#pragma unroll(MOST == 1 ? 8 : 1)
    for (uint32_t i = threadIdx.x % LANES; i < columns; i += LANES) {
        float weights[TEAM_ROWS];
#pragma unroll
        for (uint32_t r = 0; r < TEAM_ROWS; r++) weights[r] = loops.element(staged[r], i);
        const float *column = tokens.in.values + first_column + i;
        tokens.for_each([&](uint32_t t) {
            float x = load_constant<float>(column + static_cast<size_t>(tokens.rows[t]) * tokens.in.width);
#pragma unroll
            for (uint32_t r = 0; r < TEAM_ROWS; r++) sums[r][t] = fmaf(weights[r], x, sums[r][t]);
        });
    }
}

DEVICE float add_unit(float sum, const weight_unit &w, bool has_minimum, uint4 q, float2 steps) {
    int dot = dot4(w.q.w, q.w, dot4(w.q.z, q.z, dot4(w.q.y, q.y, dot4(w.q.x, q.x, 0))));
    sum = fmaf(w.scale * steps.x, static_cast<float>(dot), sum);
    return has_minimum ? fmaf(-w.minimum, steps.y, sum) : sum;
}

template <typename Loops, uint32_t MOST>
DEVICE void add_units(const Loops &loops, float (&sums)[TEAM_ROWS][MOST], const uint8_t *const (&staged)[TEAM_ROWS],
                      const token_set<MOST> &tokens, uint32_t first_column, uint32_t columns) {
    uint32_t lane = threadIdx.x % LANES;
#pragma unroll(MOST == 1 ? Loops::UNROLLED_TILES : 1)
    for (uint32_t tile = 0; tile < Loops::COLUMNS / TILE_ELEMENTS; tile++) {
        uint32_t unit = tile * LANES + unit_lane(lane);
        if (unit * UNIT_ELEMENTS >= columns) break;
        weight_unit weights[TEAM_ROWS] = {};
        loops.decode(weights, staged, unit);
        tokens.for_each([&](uint32_t t) {
            const packed_tile *x = packed_row(tokens.in, tokens.rows[t]) + (first_column / TILE_ELEMENTS + tile);
            uint4 q = load_constant<uint4>(&x->q[lane]);
            float2 steps = load_constant<float2>(&x->steps[lane]);
#pragma unroll
            for (uint32_t r = 0; r < TEAM_ROWS; r++) {
                sums[r][t] = add_unit(sums[r][t], weights[r], loops.has_minimum, q, steps);
            }
        });
    }
}

template <typename Loops, uint32_t MOST>
DEVICE void add_rows(const Loops &loops, float (&sums)[TEAM_ROWS][MOST], const matrix &m, uint32_t first_row,
                     const token_set<MOST> &tokens, team_stage &stage) {
    constexpr uint32_t COLUMNS = Loops::COLUMNS;
    const uint8_t *rows[TEAM_ROWS], *staged[TEAM_ROWS];
    row_segment<Loops> segments[TEAM_ROWS];
#pragma unroll
    for (uint32_t r = 0; r < TEAM_ROWS; r++) {
        rows[r] = m.data + static_cast<size_t>(least(first_row + r, m.rows - 1)) * loops.bytes(m.columns);
        segments[r].fetch(loops, rows[r], 0, m.columns);
    }
    for (uint32_t column = 0; column < m.columns; column += COLUMNS) {
        if (column) sync_warp();
#pragma unroll
        for (uint32_t r = 0; r < TEAM_ROWS; r++) {
            staged[r] = segments[r].put(stage.chunks[r]);
            if (column + COLUMNS < m.columns) segments[r].fetch(loops, rows[r], column + COLUMNS, m.columns);
        }
        sync_warp();
        uint32_t columns = least(m.columns - column, COLUMNS);
        if constexpr (Loops::IS_FLOAT) {
            add_floats(loops, sums, staged, tokens, column, columns);
        } else {
            add_units(loops, sums, staged, tokens, column, columns);
        }
    }
}

/* Folds the partial sums in halves. While a lane has several tokens, it keeps half and gives its partner the others,
 * which takes 15 shuffles for 16 tokens in place of 64. */
template <uint32_t HELD, uint32_t DISTANCE = LANES / 2> DEVICE float fold(float *sums) {
    if constexpr (DISTANCE == 0) {
        return sums[0];
    } else if constexpr (HELD == 1) {
        sums[0] += shuffle_xor<WARP>(sums[0], DISTANCE);
        return fold<1, DISTANCE / 2>(sums);
    } else {
        bool is_upper = threadIdx.x & DISTANCE;
#pragma unroll
        for (uint32_t t = 0; t < HELD / 2; t++) {
            float low = sums[t], high = sums[t + HELD / 2];
            sums[t] = (is_upper ? high : low) + shuffle_xor<WARP>(is_upper ? low : high, DISTANCE);
        }
        return fold<HELD / 2, DISTANCE / 2>(sums);
    }
}

/* One token's results for the team's rows. Exactly one lane of the team owns each token. */
struct team_dots {
    float values[TEAM_ROWS];
    uint32_t token;
    bool is_owned;
};

/* Rows from `first_row`, where one past the end repeats the last. The whole warp calls, with one matrix. */
template <uint32_t MOST>
DEVICE team_dots row_dots(const matrix &m, uint32_t first_row, const token_set<MOST> &tokens, team_stage &stage) {
    float sums[TEAM_ROWS][MOST] = {};
    /* Several tokens repay a switch, and their loops are the long ones to compile. */
    using own_formats = std::conditional_t<MOST == 1, joined<common_formats, float_formats>, float_formats>;
    shared_loops<std::conditional_t<MOST == 1, other_formats, quantised_formats>> shared(m.format);
    if (shared.tile_bytes) {
        add_rows(shared, sums, m, first_row, tokens, stage);
    } else {
        own_formats::choose(m.format,
                            [&](auto f) { add_rows(own_loops<decltype(f)>(), sums, m, first_row, tokens, stage); });
    }
    constexpr uint32_t TOKEN_LANES = LANES / MOST;
    team_dots dots;
    dots.token = threadIdx.x % LANES / TOKEN_LANES;
    dots.is_owned = threadIdx.x % TOKEN_LANES == 0 && dots.token < tokens.count;
#pragma unroll
    for (uint32_t r = 0; r < TEAM_ROWS; r++) dots.values[r] = fold<MOST>(sums[r]);
    return dots;
}

/* The leanest build of a kernel template that takes `count` tokens. */
#define KERNEL_FOR_TOKENS(kernel, count)                                                                               \
    ((count) == 1 ? (kernel<1>) : (count) <= TOKEN_GROUP ? (kernel<TOKEN_GROUP>) : (kernel<MOST_STEP_TOKENS>))
