/* The block formats that have kernels, and what follows from any description. A new format joins `quantised_formats`.
 */
#pragma once

#include "cuda/formats/floats.cuh"
#include "cuda/formats/iq1_m.cuh"
#include "cuda/formats/iq1_s.cuh"
#include "cuda/formats/iq2_s.cuh"
#include "cuda/formats/iq2_xs.cuh"
#include "cuda/formats/iq2_xxs.cuh"
#include "cuda/formats/iq3_s.cuh"
#include "cuda/formats/iq3_xxs.cuh"
#include "cuda/formats/iq4_nl.cuh"
#include "cuda/formats/iq4_xs.cuh"
#include "cuda/formats/mxfp4.cuh"
#include "cuda/formats/nvfp4.cuh"
#include "cuda/formats/q2_0.cuh"
#include "cuda/formats/q2_k.cuh"
#include "cuda/formats/q3_k.cuh"
#include "cuda/formats/q4_0.cuh"
#include "cuda/formats/q4_1.cuh"
#include "cuda/formats/q4_k.cuh"
#include "cuda/formats/q5_0.cuh"
#include "cuda/formats/q5_1.cuh"
#include "cuda/formats/q5_k.cuh"
#include "cuda/formats/q6_k.cuh"
#include "cuda/formats/q8_0.cuh"

template <typename... Numbers> constexpr uint32_t largest([[maybe_unused]] Numbers... numbers) {
    uint32_t most = 0;
    ((most = numbers > most ? numbers : most), ...);
    return most;
}

template <typename... Formats> struct format_list {
    /* Calls `action` with a value of the description whose id is `format`. */
    template <typename Action> static DEVICE void choose(uint32_t format, Action action) {
        static_cast<void>(((format == Formats::ID && (action(Formats{}), true)) || ...));
    }

    static constexpr uint32_t MOST_TILE_BYTES = largest(TILE_ELEMENTS / Formats::ELEMENTS * Formats::BYTES...);
};

template <typename... A, typename... B> format_list<A..., B...> operator+(format_list<A...>, format_list<B...>);

/* A choice tries them in this order, so the commonest come first. */
using quantised_formats = format_list<q4_k, q8_0, q6_k, q5_k, q4_0, iq4_xs, mxfp4, iq3_s, iq3_xxs, iq2_s, iq2_xs,
                                      iq2_xxs, q3_k, q2_k, q2_0, iq1_m, iq1_s, nvfp4, q5_0, q5_1, q4_1, iq4_nl>;
using float_formats = format_list<f32, f16, bf16>;
using weight_formats = decltype(quantised_formats() + float_formats());
using kv_formats = format_list<f16, q8_0, q4_0>;

template <typename Format> DEVICE constexpr uint32_t bytes_of(uint32_t elements) {
    return elements / Format::ELEMENTS * Format::BYTES;
}

template <typename Format> DEVICE weight_unit unit_of(const uint8_t *row, uint32_t unit) {
    constexpr uint32_t BLOCK_UNITS = Format::ELEMENTS / UNIT_ELEMENTS;
    uint32_t offset = unit / BLOCK_UNITS * Format::BYTES;
    return Format::unit(row + offset, unit % BLOCK_UNITS);
}

/* A unit's values as floats. */
template <typename Format> DEVICE void expand_unit(float4 (&out)[4], const uint8_t *row, uint32_t unit) {
    if constexpr (Format::IS_FLOAT) {
        Format::expand(out, row + bytes_of<Format>(unit * UNIT_ELEMENTS));
    } else {
        weight_unit u = unit_of<Format>(row, unit);
        uint32_t words[] = {u.q.x, u.q.y, u.q.z, u.q.w};
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) out[i] = quad_fma(u.scale, bytes_to_quad(words[i]), quad_of(-u.minimum));
    }
}
