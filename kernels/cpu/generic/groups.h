/* The rule of ops/arith.h for one group of a vector of rows. A lane is a row, and four of a token's bytes go to every
 * lane, so a dot product needs no sum across lanes. */
#pragma once

enum { TILE_STEPS = TILE_ELEMENTS / STEP_ELEMENTS, TILE_UNITS = TILE_ELEMENTS / UNIT_ELEMENTS };
enum { STEP_WORDS = STEP_ELEMENTS / 4, UNIT_WORDS = UNIT_ELEMENTS / 4 };

typedef struct {
    words q[TILE_ELEMENTS / 4];
    floats scales[TILE_UNITS], minimums[TILE_UNITS]; /* one for each group */
} unpacked_tile;

typedef struct {
    int group_words, together; /* see words_together */
    bool has_minimum;
} sum_kind;

INLINE sum_kind kind_of(byte_coding coding, int group_words) {
    return (sum_kind){
        .group_words = group_words, .together = words_together(coding, group_words), .has_minimum = coding.has_minimum};
}

/* What each group of a token's tile adds whatever the row: to the dot product for the coding's offset, or to the sum
 * for each unit of the minimum. */
typedef union {
    int32_t starts[TILE_UNITS];
    float step_totals[TILE_UNITS];
} group_terms;

INLINE void find_terms(group_terms *terms, const packed_tile *x, int offset, sum_kind kind) {
    __m256i factor = _mm256_set1_epi16((short)(kind.has_minimum ? 1 : -offset));
    __m256i units = load_32_bytes(x->unit_totals);
    __m256 steps = _mm256_loadu_ps(x->steps);
    bool has_units = kind.group_words == UNIT_WORDS;
    UNROLLED for (size_t i = 0; i < (size_t)(STEP_WORDS / kind.group_words); i++) {
        __m256i totals = has_units ? _mm256_cvtepu16_epi32(load_16_bytes(x->unit_totals + 8 * i)) : units;
        totals = _mm256_madd_epi16(totals, factor);
        if (kind.has_minimum) {
            __m256i twice = _mm256_add_epi32(_mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3), _mm256_set1_epi32(4 * (int)i));
            __m256 own_steps = has_units ? _mm256_permutevar8x32_ps(steps, twice) : steps;
            _mm256_storeu_ps(terms->step_totals + 8 * i, own_steps * _mm256_cvtepi32_ps(totals));
        } else {
            _mm256_storeu_si256((__m256i *)(terms->starts + 8 * i), totals);
        }
    }
    __asm__("" : "+m"(*terms)); /* a splat from memory is only a load, and one from a register is not */
}

INLINE running_dot start_dot(const group_terms *terms, size_t group, sum_kind kind) {
    return (running_dot){.total = kind.has_minimum || !kind.together ? (words){0} : splat_word(&terms->starts[group])};
}

INLINE floats add_dot(floats sum, words dot, const unpacked_tile *w, float step, const group_terms *terms, size_t group,
                      sum_kind kind) {
    sum = floats_fma(w->scales[group] * words_to_floats(dot), floats_splat(step), sum);
    return kind.has_minimum ? floats_fnma(w->minimums[group], floats_splat(terms->step_totals[group]), sum) : sum;
}
