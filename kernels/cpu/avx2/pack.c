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

static void pack_part(packed_tile *tile, const float *values, size_t remaining, size_t part) {
    words q[4] = {0};
    float steps[4] = {0};
    for (size_t c = 0, at = part * STEP_ELEMENTS; c < 4 && at < remaining; c++, at += (size_t)2 * STEP_ELEMENTS) {
        q[c] = (words)quantise_group(values + at, &steps[c]);
    }
    transpose_words(q);
    size_t lane = part * VECTOR_LANES;
    UNROLLED for (int k = 0; k < 4; k++) _mm256_storeu_si256((ints *)tile->q[k][lane], (ints)q[k]);

    words ones = (words)_mm256_set1_epi8(1);
    words totals = unit_dots((words){0}, (words[]){ones, ones, ones, ones}, q, BYTES_BELOW_32);
    floats lane_steps = _mm256_setr_ps(steps[0], steps[1], steps[2], steps[3], steps[0], steps[1], steps[2], steps[3]);
    _mm256_storeu_si256((ints *)(tile->minus_total + lane), (ints)-totals);
    floats_store(tile->step + lane, lane_steps);
    floats_store(tile->step_total + lane, lane_steps * words_to_floats(totals));
}

void avx2_pack(packed_tile *tiles, const float *values, uint32_t width) {
    for (size_t at = 0; at < width; at += TILE_ELEMENTS, tiles++) {
        for (size_t part = 0; part < 2; part++) pack_part(tiles, values + at, width - at, part);
    }
}
