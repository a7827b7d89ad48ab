/* Quantises activations into packed tiles, by the rule of ops/arith.h. */
#include "cpu/avx2/vector.h"

static ints quantise_group(const float *x, float *group_step) {
    floats v[4];
    ints peaks = _mm256_setzero_si256(); /* as magnitude_bits */
    UNROLLED for (size_t i = 0; i < 4; i++) {
        v[i] = floats_load(x + 8 * i);
        peaks = _mm256_max_epi32((ints)_mm256_andnot_ps(floats_splat(-0.0f), v[i]), peaks);
    }
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(peaks), _mm256_extracti128_si256(peaks, 1));
    __m128i two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
    float peak = _mm_cvtss_f32((__m128)_mm_max_epi32(two, _mm_srli_epi64(two, 32)));
    *group_step = quantise_step(peak);

    ints q[4];
    UNROLLED for (size_t i = 0; i < 4; i++) q[i] = _mm256_cvtps_epi32(v[i] * quantise_factor(peak));
    ints bytes = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

static void pack_group(packed_tile *tile, size_t group, const float *x) {
    ints q = quantise_group(x, &tile->steps[group]);
    _mm256_storeu_si256((ints *)(tile->q + group * STEP_ELEMENTS), q);
    /* Raised by 128, each eight bytes have a sum that sad finds. */
    words eights = (words)_mm256_sad_epu8(q ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    for (size_t unit = 0; unit < 2; unit++) {
        tile->unit_totals[2 * group + unit] = (int16_t)(eights[4 * unit] + eights[4 * unit + 2] - 128 * UNIT_ELEMENTS);
    }
}

void avx2_pack(packed_tile *tiles, const float *values, uint32_t width) {
    if (width % TILE_ELEMENTS) tiles[width / TILE_ELEMENTS] = (packed_tile){0};
    for (size_t at = 0; at < width; at += STEP_ELEMENTS) {
        pack_group(tiles + at / TILE_ELEMENTS, at % TILE_ELEMENTS / STEP_ELEMENTS, values + at);
    }
}
