/* Four consecutive floats, the share of one thread in most kernels, and how a team of eight turns them into an
 * activation's packed form. */
#pragma once

#include "cuda/kernel.cuh"

constexpr uint32_t QUAD = 4, STEP_TEAM = STEP_ELEMENTS / QUAD;

DEVICE float4 quad_of(float value) {
    return {value, value, value, value};
}

DEVICE float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE float4 operator*(float4 a, float b) {
    return a * quad_of(b);
}

DEVICE float4 quad_fma(float a, float4 b, float4 sum) {
    return {fmaf(a, b.x, sum.x), fmaf(a, b.y, sum.y), fmaf(a, b.z, sum.z), fmaf(a, b.w, sum.w)};
}

DEVICE float quad_dot(float4 a, float4 b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

DEVICE float quad_peak(float4 a) {
    return fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w)));
}

template <typename Function> DEVICE float4 quad_map(float4 a, Function f) {
    return {f(a.x), f(a.y), f(a.z), f(a.w)};
}

DEVICE float4 quad_silu(float4 x) {
    return quad_map(x, [](float value) { return arith_silu(value); });
}

DEVICE float4 quad_sigmoid(float4 x) {
    return quad_map(x, [](float value) { return arith_sigmoid(value); });
}

DEVICE float4 quad_gated(act_fn act, float4 gate, float4 up) {
    return {gated_product(act, gate.x, up.x), gated_product(act, gate.y, up.y), gated_product(act, gate.z, up.z),
            gated_product(act, gate.w, up.w)};
}

DEVICE uint2 narrow(float4 a) {
    return {pack_halves(a.x, a.y), pack_halves(a.z, a.w)};
}

DEVICE uint4 narrow(float4 a, float4 b) {
    uint2 low = narrow(a), high = narrow(b);
    return {low.x, low.y, high.x, high.y};
}

/* 256 values of a packed activation, in global and in shared memory. Past a row's end the steps are zeros. */
struct packed_tile {
    uint4 q[TILE_ELEMENTS / UNIT_ELEMENTS];
    float2 steps[TILE_ELEMENTS / STEP_ELEMENTS]; /* the step, and that times the total of its q */
    uint4 padding;                               /* an odd number of chunks spreads tiles over the banks */
};
/* Rows lie packed_bytes apart, since a caller may start an activation at any token. */
static_assert(sizeof(packed_tile) <= PACKED_TILE_BYTES, "a row fits in packed_bytes");

DEVICE uint32_t packed_row_bytes(const activation &a) {
    return DIVIDE_UP(a.width, TILE_ELEMENTS) * PACKED_TILE_BYTES;
}

DEVICE packed_tile *packed_row(const activation &a, uint32_t row) {
    return reinterpret_cast<packed_tile *>(static_cast<uint8_t *>(a.packed) +
                                           static_cast<size_t>(row) * packed_row_bytes(a));
}

/* quantise_peak, for a team of STEP_TEAM lanes. */
DEVICE float step_peak(float4 a) {
    uint32_t low = MAX(magnitude_bits(a.x), magnitude_bits(a.y)), high = MAX(magnitude_bits(a.z), magnitude_bits(a.w));
    uint32_t peak = MAX(low, high);
#pragma unroll
    for (uint32_t distance = STEP_TEAM / 2; distance; distance /= 2) {
        uint32_t other = shuffle_xor<STEP_TEAM>(peak, distance);
        peak = MAX(peak, other);
    }
    return magnitude_of(peak);
}

/* The caller's team of STEP_TEAM lanes holds 32 consecutive columns. */
DEVICE void store_packed(const activation &out, uint32_t row, uint32_t column, float4 values) {
    float peak = step_peak(values);
    float4 scaled = values * quantise_factor(peak);
    int x = round_to_int(scaled.x), y = round_to_int(scaled.y), z = round_to_int(scaled.z), w = round_to_int(scaled.w);
    uint32_t word = (x & 255u) | (y & 255u) << 8 | (z & 255u) << 16 | (w & 255u) << 24;
    int total = team_sum<STEP_TEAM>(x + y + z + w);

    packed_tile *tile = packed_row(out, row) + column / TILE_ELEMENTS;
    store(reinterpret_cast<uint8_t *>(tile->q) + column % TILE_ELEMENTS, word);

    /* The team of a row's last step has a lane for each that follows in the tile. */
    uint32_t member = column % STEP_ELEMENTS / QUAD, step = column % TILE_ELEMENTS / STEP_ELEMENTS + member;
    bool is_last = column + STEP_ELEMENTS >= out.width + member * QUAD;
    float size = quantise_step(peak);
    if (member == 0 || (is_last && step < COUNT_OF(tile->steps))) {
        store(&tile->steps[step], member ? float2{0.0f, 0.0f} : float2{size, size * static_cast<float>(total)});
    }
}

/* The same, for both forms. */
DEVICE void store_activation(const activation &out, uint32_t row, uint32_t column, float4 values) {
    store(out.values + static_cast<size_t>(row) * out.width + column, values);
    store_packed(out, row, column, values);
}
