/* A warp's 16 rows of one tile times up to 64 tokens, on tensor cores.
 *
 * The rows stay in registers while the tokens pass, eight at a time. One mma gives a group's exact dot products, and
 * the floats are then added in the order of arith.h. Those steps bound the arithmetic about as much as the tensor cores
 * do. A lane's sums are for the rows lane / 4 and 8 more, and for the tokens lane % 4 * 2 and the next. */
#pragma once

#include "cuda/half_tile.cuh"
#include "cuda/staging.cuh"

#include <type_traits>

constexpr uint32_t WARP_ROWS = 16, MMA_TOKENS = 8, SLAB_TOKENS = 64, TILE_STEPS = TILE_ELEMENTS / STEP_ELEMENTS;
using lane_sums = float[4];
using slab_sums = lane_sums[SLAB_TOKENS / MMA_TOKENS];

/* Dot products start at the bits of 1.5 * 2^23, so they are floats that much too large, and need no conversion. */
constexpr float BIAS = 0x1.8p23f;

/* The formats that share a build of the loops. With FOLDS, fma(scale, biased dot, -scale * BIAS) stands for
 * scale * dot. That is exact, since a scale has at most 18 significant bits. MXFP4's scales could overflow it, and Q2_K
 * leaves no registers for it. Q4_K has a build to itself. */
template <uint32_t UNITS, bool MINIMUM, bool FOLDS, bool Q4_K> struct tile_kind : group_rule<UNITS, MINIMUM> {
    static constexpr bool FOLDS_BIAS = FOLDS, IS_Q4_K = Q4_K;
    static constexpr uint32_t ID = UNITS * 8 + MINIMUM * 4 + FOLDS * 2 + Q4_K, GROUPS = 2 * HALF_UNITS / UNITS;
};

template <typename Format>
using kind_of = tile_kind<HAS_UNIT_GROUPS(Format::ID) ? 1 : 2, Format::HAS_MINIMUM,
                          Format::ID != FORMAT_MXFP4 && Format::ID != FORMAT_Q2_K, Format::ID == FORMAT_Q4_K>;

template <typename... Kinds> struct kind_list {
    template <typename Action> static DEVICE void choose(uint32_t id, Action action) {
        static_cast<void>(((id == Kinds::ID && (action(Kinds{}), true)) || ...));
    }
};
using tile_kinds = kind_list<kind_of<q4_k>, kind_of<q8_0>, kind_of<q6_k>, kind_of<q5_k>, kind_of<mxfp4>, kind_of<q2_k>>;

template <typename... Formats> ARITH uint32_t kind_among(format_list<Formats...>, uint32_t format) {
    return ((format == Formats::ID ? kind_of<Formats>::ID : 0) + ...);
}

template <typename Kind, typename... Formats>
auto keep_kind(format_list<Formats...>)
    -> decltype((std::conditional_t<kind_of<Formats>::ID == Kind::ID, format_list<Formats>, format_list<>>() + ...));
template <typename Kind> using formats_of_kind = decltype(keep_kind<Kind>(quantised_formats()));

/* ---- From a warp's stage to its registers. The stage has a row of at least DECODED_CHUNKS for each of its rows. Lane
 * n decodes half n / 16 of row n % 16. */

/* The scales pass through chunks that a block of Q4_K leaves free. Its groups leave room for their offsets too. */
constexpr uint32_t SCALES_CHUNK = q4_k::BYTES / sizeof(uint4), MINIMUMS_CHUNK = SCALES_CHUNK + 4;
constexpr uint32_t OFFSETS_CHUNK = SCALES_CHUNK + 2, DECODED_CHUNKS = MINIMUMS_CHUNK + 4;

/* For each step, as multiply_bytes takes them. */
using row_fragments = uint4[TILE_STEPS];

DEVICE uint32_t lane_half() {
    return threadIdx.x / WARP_ROWS % 2;
}

DEVICE float4 quad_at(const float *values) {
    return {values[0], values[1], values[2], values[3]};
}

/* `row` is the lane's own. */
template <typename Kind> DEVICE void pass_through_stage(row_fragments &fragments, const half_tile &h, uint4 *row) {
    sync_warp();
#pragma unroll
    for (uint32_t u = 0; u < HALF_UNITS; u++) store(row + lane_half() * HALF_UNITS + u, h.q[u]);
    sync_warp();
    for_each_constant<TILE_STEPS>([&](auto step) {
        constexpr uint32_t S = decltype(step)::value;
        fragments[S] = load_fragments<2 * S>(row + lane_half());
    });
    sync_warp();
#pragma unroll
    for (uint32_t g = 0; g < Kind::HALF_GROUPS; g += QUAD) {
        uint4 *own = row + (lane_half() * Kind::HALF_GROUPS + g) / QUAD;
        store(own + SCALES_CHUNK, quad_at(h.scales + g));
        if (Kind::HAS_MINIMUM) store(own + MINIMUMS_CHUNK, quad_at(h.minimums + g));
    }
}

/* Q4_K's stripes of nibbles are in the order of fragments already. The high ones stay where they are, as unsigned
 * bytes 16 times too large, and their scales take that back exactly. */
DEVICE void take_q4_k(row_fragments &fragments, uint4 *row) {
    for_each_constant<TILE_STEPS / 2>([&](auto pair) {
        constexpr uint32_t S = 2 * decltype(pair)::value;
        uint4 stripes = load_fragments<1 + S>(row + lane_half());
        fragments[S] = fields(stripes, 0, 0x0f);
        fragments[S + 1] = fields(stripes, 0, 0xf0);
    });
    /* The last byte of the float 2^23 counts ones, and that of 2^19 sixteenths. The fma takes the power out exactly. */
    auto times = [](float factor, uint32_t bytes, uint32_t odd_power) {
        auto one = [=](uint32_t n, uint32_t power) {
            float raised = float_from_bits(pick_bytes(bytes, (127 + power) << 23, 0x7440 + n));
            return fmaf(factor, raised, factor * -static_cast<float>(1 << power));
        };
        return float4{one(0, 23), one(1, odd_power), one(2, 23), one(3, odd_power)};
    };
    uint4 head = load<uint4>(row);
    k_numbers numbers(head, lane_half() * HALF_STEPS);
    float2 factors = unpack_halves(head.x);
    float4 scales = times(factors.x, numbers.scales, 19);
    row += lane_half();
    store(row + SCALES_CHUNK, scales);
    store(row + OFFSETS_CHUNK, scales * -BIAS);
    store(row + MINIMUMS_CHUNK, times(factors.y, numbers.minimums, 23));
}

/* BIAS four times, by way of the warp's stage. ptxas would set a known constant anew for every mma. */
DEVICE uint4 load_dot_starts(uint4 *stage) {
    if (threadIdx.x % WARP == 0) store(stage, quad_of(BIAS));
    sync_warp();
    uint4 starts = load<uint4>(stage);
    sync_warp();
    return starts;
}

/* Those of the two rows that a lane sums. */
template <typename Kind> struct row_scales {
    float scales[2][Kind::GROUPS], offsets[2][Kind::GROUPS], minimums[2][Kind::GROUPS];
    uint4 starts;

    /* The whole warp calls. The stage is then free. */
    DEVICE row_scales(const uint4 *stage, uint32_t row_chunks, uint4 dot_starts) : starts(dot_starts) {
        auto take = [](float *to, const uint4 *from) {
            float4 quad = load<float4>(from);
            to[0] = quad.x;
            to[1] = quad.y;
            to[2] = quad.z;
            to[3] = quad.w;
        };
        sync_warp();
#pragma unroll
        for (uint32_t r = 0; r < 2; r++) {
            const uint4 *row = stage + (threadIdx.x % WARP / 4 + 8 * r) * row_chunks;
#pragma unroll
            for (uint32_t g = 0; g < Kind::GROUPS; g += QUAD) {
                take(&scales[r][g], row + SCALES_CHUNK + g / QUAD);
                if (Kind::HAS_MINIMUM) take(&minimums[r][g], row + MINIMUMS_CHUNK + g / QUAD);
                if (Kind::IS_Q4_K) take(&offsets[r][g], row + OFFSETS_CHUNK + g / QUAD);
            }
#pragma unroll
            for (uint32_t g = 0; g < Kind::GROUPS && !Kind::IS_Q4_K; g++) offsets[r][g] = scales[r][g] * -BIAS;
        }
        sync_warp();
    }
};

/* ---- The sums. `steps` holds the step and step * total of the lane's two tokens. */

template <typename Kind>
DEVICE void add_group(lane_sums &sums, const row_scales<Kind> &rows, uint32_t g, const int (&dots)[4],
                      const float2 (&steps)[2]) {
#pragma unroll
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t r = i / 2;
        float biased = float_from_bits(dots[i]), scale = rows.scales[r][g];
        float scaled = Kind::FOLDS_BIAS ? fmaf(scale, biased, rows.offsets[r][g]) : scale * (biased - BIAS);
        sums[i] = fmaf(scaled, steps[i % 2].x, sums[i]);
        if (Kind::HAS_MINIMUM) sums[i] = fmaf(-rows.minimums[r][g], steps[i % 2].y, sums[i]);
    }
}

template <typename Kind>
DEVICE void add_step(lane_sums &sums, const row_scales<Kind> &rows, uint32_t s, uint4 weights, uint2 inputs,
                     const float2 (&steps)[2]) {
    int dots[4];
    if constexpr (Kind::GROUP_UNITS == 2) {
        multiply_bytes<Kind::IS_Q4_K>(dots, weights, inputs, rows.starts);
        add_group(sums, rows, s, dots, steps);
    } else {
        /* A minimum needs each unit's own total: ones in the upper rows give the first, and in the lower the second. */
        int totals[4] = {};
        if (Kind::HAS_MINIMUM) multiply_bytes(totals, uint4{EACH_BYTE, 0, 0, EACH_BYTE}, inputs, rows.starts);
#pragma unroll
        for (uint32_t u = 0; u < 2; u++) {
            auto of_token = [&](uint32_t t) {
                return float2{steps[t].x, steps[t].x * (float_from_bits(totals[2 * u + t]) - BIAS)};
            };
            multiply_bytes(dots, u ? uint2{weights.z, weights.w} : uint2{weights.x, weights.y}, u ? inputs.y : inputs.x,
                           rows.starts);
            add_group(sums, rows, 2 * s + u, dots, {of_token(0), of_token(1)});
        }
    }
}

/* `slab` lies in shared memory. The sums of tokens past `token_count` mean nothing. */
template <typename Kind>
DEVICE void add_slab(slab_sums &totals, const row_fragments &fragments, const row_scales<Kind> &rows,
                     const packed_tile *slab, uint32_t token_count) {
    uint32_t lane = threadIdx.x % WARP;
    const uint4 *inputs = slab[lane % MMA_TOKENS].q + lane / MMA_TOKENS;
    const packed_tile *own = slab + lane % 4 * 2;
#pragma unroll
    for (uint32_t first = 0; first < SLAB_TOKENS; first += MMA_TOKENS) {
        if (first && first >= token_count) break;
        lane_sums sums = {};
        for_each_constant<TILE_STEPS / 2>([&](auto pair) {
            constexpr uint32_t S = 2 * decltype(pair)::value;
            uint4 q = load_fragments<2 * S>(inputs + first * (sizeof(packed_tile) / sizeof(uint4)));
            float4 a = load<float4>(&own[first].steps[S]), b = load<float4>(&own[first + 1].steps[S]);
            add_step(sums, rows, S, fragments[S], {q.x, q.y}, {{a.x, a.y}, {b.x, b.y}});
            add_step(sums, rows, S + 1, fragments[S + 1], {q.z, q.w}, {{a.z, a.w}, {b.z, b.w}});
        });
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) totals[first / MMA_TOKENS][i] += sums[i];
    }
}

/* `out` is [tokens][stride], from the warp's first row. */
DEVICE void store_slab_sums(float *out, uint32_t stride, const slab_sums &totals, uint32_t token_count) {
    uint32_t lane = threadIdx.x % WARP;
    out += lane % 4 * 2 * stride + lane / 4;
#pragma unroll
    for (uint32_t first = 0; first < SLAB_TOKENS; first += MMA_TOKENS) {
        if (first && first >= token_count) break;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) out[(first + i % 2) * stride + i / 2 * 8] = totals[first / MMA_TOKENS][i];
    }
}
