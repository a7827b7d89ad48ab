/* A panel times the tokens, by the rule of ops/arith.h. Four of a token's bytes go to every lane, so a group's dot
 * product needs no sum across lanes. All formats share these few builds. */
#pragma once

#include "cpu/generic/panel.h"

/* As many as the registers hold a dot product and a sum for. */
enum { PASS_TOKENS = VECTOR_REGISTERS / 8 };

typedef struct {
    unpacked_tile vectors[PANEL_VECTORS];
    size_t first_row, tile, step_count;
    int offset; /* the coding's */
    prefetcher ahead;
} panel;

typedef struct {
    int group_words, together; /* see words_together */
    bool has_minimum;
} sum_kind;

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
}

INLINE void add_group(floats sums[][PANEL_VECTORS], const panel *p, const packed_tile *const *x,
                      const group_terms *terms, size_t token_count, size_t step, size_t within, sum_kind kind) {
    size_t group = step * (STEP_WORDS / kind.group_words) + within, first = group * kind.group_words;
    running_dot dots[PASS_TOKENS][PANEL_VECTORS];
    UNROLLED for (size_t t = 0; t < token_count; t++) {
        words start = kind.has_minimum || !kind.together ? (words){0} : splat_word(&terms[t].starts[group]);
        UNROLLED for (size_t v = 0; v < PANEL_VECTORS; v++) dots[t][v] = (running_dot){.total = start};
    }
    UNROLLED for (int k = 0; k < kind.group_words; k++) {
        UNROLLED for (size_t t = 0; t < token_count; t++) {
            words inputs = splat_word(x[t]->q + 4 * (first + k));
            UNROLLED for (size_t v = 0; v < PANEL_VECTORS; v++) {
                add_products(&dots[t][v], p->vectors[v].q[first + k], inputs, k, kind.together);
            }
        }
    }
    UNROLLED for (size_t t = 0; t < token_count; t++) {
        UNROLLED for (size_t v = 0; v < PANEL_VECTORS; v++) {
            const unpacked_tile *w = &p->vectors[v];
            floats scaled = w->scales[group] * words_to_floats(dots[t][v].total);
            sums[t][v] = floats_fma(scaled, floats_splat(x[t]->steps[step]), sums[t][v]);
            if (!kind.has_minimum) continue;
            sums[t][v] = floats_fnma(w->minimums[group], floats_splat(terms[t].step_totals[group]), sums[t][v]);
        }
    }
}

INLINE void add_tile(panel *p, const token_input *in, size_t token_count, float out[][BLOCK_ROWS], sum_kind kind) {
    const packed_tile *x[PASS_TOKENS];
    group_terms terms[PASS_TOKENS];
    floats sums[PASS_TOKENS][PANEL_VECTORS];
    UNROLLED for (size_t t = 0; t < token_count; t++) {
        x[t] = in[t].tiles + p->tile;
        find_terms(&terms[t], x[t], p->offset, kind);
        UNROLLED for (size_t v = 0; v < PANEL_VECTORS; v++) sums[t][v] = floats_splat(0);
    }
    prefetcher ahead = p->ahead;
    ROLLED for (size_t step = 0; step < p->step_count; step++) {
        prefetch_next(&ahead, token_count);
        UNROLLED for (int within = 0; within < STEP_WORDS / kind.group_words; within++) {
            add_group(sums, p, x, terms, token_count, step, within, kind);
        }
    }
    p->ahead = ahead;
    UNROLLED for (size_t t = 0; t < token_count; t++) {
        UNROLLED for (size_t v = 0; v < PANEL_VECTORS; v++) {
            float *rows = out[t] + p->first_row + v * VECTOR_LANES;
            floats_store(rows, floats_load(rows) + sums[t][v]);
        }
    }
}

/* A constant token count keeps the sums in registers. */
INLINE void add_tile_for_all(panel *p, const token_input *in, size_t count, float out[][BLOCK_ROWS], sum_kind kind) {
    size_t t = 0;
    for (; t + PASS_TOKENS <= count; t += PASS_TOKENS) add_tile(p, in + t, PASS_TOKENS, out + t, kind);
    if (PASS_TOKENS > 2 && t + 2 <= count) add_tile(p, in + t, 2, out + t, kind);
    if (count % 2) add_tile(p, in + count - 1, 1, out + count - 1, kind);
}

/* Adds the panel's tile to each token's sums of its rows. */
typedef void tile_adder(panel *p, const token_input *in, size_t token_count, float out[][BLOCK_ROWS]);

/* The members of every sum_kind that a format has. A build that no format picks is not compiled. */
/* clang-format off */
#define SUM_KINDS(X) \
    X(8, 8, 1) X(8, 4, 1) X(8, 8, 0) X(8, 4, 0) X(8, 1, 0) X(8, 0, 0) X(4, 4, 1) X(4, 4, 0) X(4, 2, 0) X(4, 1, 0)
/* clang-format on */

#define DEFINE_ADDER(a, b, c)                                                                                          \
    static void add_tile_##a##b##c(panel *p, const token_input *in, size_t count, float out[][BLOCK_ROWS]) {           \
        add_tile_for_all(p, in, count, out, (sum_kind){.group_words = (a), .together = (b), .has_minimum = (c)});      \
    }
SUM_KINDS(DEFINE_ADDER)

INLINE tile_adder *choose_adder(byte_coding coding, int group_words) {
    int together = words_together(coding, group_words);
#define TRY_ADDER(a, b, c)                                                                                             \
    if (group_words == (a) && together == (b) && coding.has_minimum == (c)) return add_tile_##a##b##c;
    SUM_KINDS(TRY_ADDER)
    __builtin_trap();
}
