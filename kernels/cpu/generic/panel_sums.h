/* A panel times several tokens. All formats share these few builds. */
#pragma once

#include "cpu/generic/panel.h"

/* As many as the registers hold a dot product and a sum for. */
enum { PASS_TOKENS = VECTOR_REGISTERS / 8 };

INLINE void add_group(floats sums[][PANEL_VECTORS], const panel *p, const packed_tile *const *x,
                      const group_terms *terms, size_t token_count, size_t step, size_t within, sum_kind kind) {
    size_t group = step * (STEP_WORDS / kind.group_words) + within, first = group * kind.group_words;
    running_dot dots[PASS_TOKENS][PANEL_VECTORS];
    UNROLLED for (size_t t = 0; t < token_count; t++) {
        UNROLLED for (size_t v = 0; v < PANEL_VECTORS; v++) dots[t][v] = start_dot(&terms[t], group, kind);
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
            sums[t][v] =
                add_dot(sums[t][v], dots[t][v].total, &p->vectors[v], x[t]->steps[step], &terms[t], group, kind);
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
        prefetch_turn(&ahead, p->stream_count, false);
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

INLINE size_t pass_count(size_t token_count) {
    return token_count / PASS_TOKENS + token_count % PASS_TOKENS / 2 + token_count % 2;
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

INLINE tile_adder *choose_adder(sum_kind kind) {
#define TRY_ADDER(a, b, c)                                                                                             \
    if (kind.group_words == (a) && kind.together == (b) && kind.has_minimum == (c)) return add_tile_##a##b##c;
    SUM_KINDS(TRY_ADDER)
    __builtin_trap();
}
