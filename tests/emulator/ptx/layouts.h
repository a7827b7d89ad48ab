/* Which lane holds which element of the tensor cores' operands.
 *
 * The figures are those of MMA_Traits and Copy_Traits in NVIDIA's CuTe, and owe nothing to our kernels, so a mistake
 * there cannot cancel out here. tests/e2e/test_ptx.py compares them with CuTe's headers. */
#pragma once

#include <stdint.h>

namespace ptx {

/* A number's digits, lowest first, each in its own base and with its own stride. Absent digits have base 0. */
struct digits {
    uint32_t bases[3], strides[3];

    constexpr uint32_t size() const {
        return bases[0] * (bases[1] ? bases[1] : 1) * (bases[2] ? bases[2] : 1);
    }

    constexpr uint32_t operator()(uint32_t number) const {
        uint32_t sum = 0;
        for (uint32_t n = 0; n < 3 && bases[n]; number /= bases[n++]) sum += number % bases[n] * strides[n];
        return sum;
    }
};

/* From a lane and its value to an index in the whole operand. */
struct layout {
    digits lane, value;

    constexpr uint32_t operator()(uint32_t of_lane, uint32_t of_value) const {
        return lane(of_lane) + value(of_value);
    }
};

/* The indices are m + M k in A, n + N k in B, and m + M n in the sums. */
struct product_shape {
    uint32_t m, n, k;
    layout a, b, sums;
};

constexpr layout PAIRS_8X8 = {{{4, 8}, {16, 1}}, {{2}, {8}}};
constexpr layout PAIRS_16X8 = {{{4, 8}, {32, 1}}, {{2, 2}, {16, 8}}};
constexpr layout QUADS_8X16 = {{{4, 8}, {32, 1}}, {{4}, {8}}};

constexpr product_shape HALVES_16X8X8 = {16, 8, 8, PAIRS_16X8, PAIRS_8X8, PAIRS_16X8};
constexpr product_shape HALVES_16X8X16 = {
    16, 8, 16, {{{4, 8}, {32, 1}}, {{2, 2, 2}, {16, 8, 128}}}, {{{4, 8}, {16, 1}}, {{2, 2}, {8, 64}}}, PAIRS_16X8};
constexpr product_shape BYTES_8X8X16 = {8, 8, 16, QUADS_8X16, QUADS_8X16, PAIRS_8X8};
constexpr product_shape BYTES_16X8X16 = {16, 8, 16, {{{4, 8}, {64, 1}}, {{4, 2}, {16, 8}}}, QUADS_8X16, PAIRS_16X8};
constexpr product_shape BYTES_16X8X32 = {
    16, 8, 32, {{{4, 8}, {64, 1}}, {{4, 2, 2}, {16, 8, 256}}}, {{{4, 8}, {32, 1}}, {{4, 2}, {8, 128}}}, PAIRS_16X8};

/* ldmatrix.x4, in bits. The row that lane n names is bits 128 n to 128 n + 127 of the operand. */
constexpr layout MATRIX_ROWS = {{{32}, {128}}, {{128}, {1}}};
constexpr layout LOADED_MATRICES = {{{32}, {32}}, {{32, 4}, {1, 1024}}};
constexpr layout TRANSPOSED_MATRICES = {{{4, 8}, {256, 16}}, {{16, 2, 4}, {1, 128, 1024}}};

} // namespace ptx
