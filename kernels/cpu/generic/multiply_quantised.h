/* A block of quantised rows times the tokens' packed forms, a panel at a time. The weights are unpacked once for any
 * number of tokens. Few tokens are bound by memory, and many by arithmetic. */
#pragma once

#include "cpu/generic/panel_sums.h"

enum { LARGEST_TILE_BYTES = 272 };

/* Unpacks the panel's tile from the rows that start at `first`, into one of its vectors. */
typedef void tile_unpacker(panel *p, size_t vector, const uint8_t *first, size_t row_bytes);

typedef struct {
    tile_unpacker *unpack;
    tile_adder *add;
    size_t tile_bytes;
    int offset;
} quantised_format;

/* For each 32 weights of a vector's rows. With those of one token, that is enough for every line of a panel. */
INLINE size_t step_prefetches(size_t tile_bytes) {
    return DIVIDE_UP(DIVIDE_UP(tile_bytes * PANEL_ROWS, (size_t)TILE_STEPS * LINE_BYTES) - 1, PANEL_VECTORS);
}

INLINE void unpack_blocks(void (*unpack)(unpacking *), size_t block_elements, size_t block_bytes, size_t group_words,
                          panel *p, size_t vector, const uint8_t *first, size_t row_bytes) {
    unpacked_tile *w = &p->vectors[vector];
    unpacking u = {.block = first,
                   .row_bytes = row_bytes,
                   .q = w->q,
                   .scales = w->scales,
                   .minimums = w->minimums,
                   .ahead = p->ahead,
                   .step_prefetches = step_prefetches(TILE_ELEMENTS / block_elements * block_bytes)};
    size_t block_count = block_elements == TILE_ELEMENTS ? 1 : p->step_count * STEP_ELEMENTS / block_elements;
    ROLLED for (size_t i = 0; i < block_count; i++) {
        unpack(&u);
        u.block += block_bytes;
        u.q += block_elements / 4;
        u.scales += block_elements / 4 / group_words;
        u.minimums += block_elements / 4 / group_words;
    }
    p->ahead = u.ahead;
}

/* The matrix ends within this vector or before it, so the format reads a copy that is padded with rows of zeros. */
__attribute__((noinline)) static void unpack_last_rows(const quantised_format *f, panel *p, size_t vector,
                                                       const matrix *m, size_t row_bytes) {
    uint8_t padded[VECTOR_LANES][LARGEST_TILE_BYTES] = {0};
    size_t first_row = p->first_row + vector * VECTOR_LANES, at = p->tile * f->tile_bytes;
    for (size_t row = first_row; row < m->rows; row++) {
        memcpy(padded[row - first_row], m->data + row * row_bytes + at, MIN(f->tile_bytes, row_bytes - at));
    }
    f->unpack(p, vector, (const uint8_t *)padded, LARGEST_TILE_BYTES);
}

/* Prefetching stops at the matrix's end, since what follows is another thread's, or nobody's. */
static prefetcher plan_prefetches(const quantised_format *f, const matrix *m, size_t row_bytes, size_t first_row,
                                  size_t token_count) {
    if (first_row >= m->rows) return (prefetcher){.at = (uintptr_t)m->data};
    size_t count = m->columns / STEP_ELEMENTS * (PANEL_VECTORS * step_prefetches(f->tile_bytes) + token_count);
    return (prefetcher){.at = (uintptr_t)(m->data + first_row * row_bytes),
                        .stride = DIVIDE_UP(MIN(m->rows - first_row, PANEL_ROWS) * row_bytes, count)};
}

__attribute__((noinline)) static void multiply_quantised(const quantised_format *f, const matrix *m,
                                                         const token_input *in, size_t token_count,
                                                         float out[][BLOCK_ROWS]) {
    size_t row_bytes = m->columns * f->tile_bytes / TILE_ELEMENTS, row_steps = m->columns / STEP_ELEMENTS;
    panel p;
    p.offset = f->offset;
    memset(out, 0, token_count * sizeof *out);
    for (p.first_row = 0; p.first_row < MIN(m->rows, BLOCK_ROWS); p.first_row += PANEL_ROWS) {
        p.ahead = plan_prefetches(f, m, row_bytes, p.first_row + PANEL_ROWS, token_count);
        for (p.tile = 0; p.tile * TILE_STEPS < row_steps; p.tile++) {
            p.step_count = MIN(row_steps - p.tile * TILE_STEPS, TILE_STEPS);
            for (size_t vector = 0; vector < PANEL_VECTORS; vector++) {
                size_t row = p.first_row + vector * VECTOR_LANES;
                if (row + VECTOR_LANES <= m->rows) {
                    f->unpack(&p, vector, m->data + row * row_bytes + p.tile * f->tile_bytes, row_bytes);
                } else {
                    unpack_last_rows(f, &p, vector, m, row_bytes);
                }
            }
            f->add(&p, in, token_count, out);
        }
    }
}

#define DEFINE_QUANTISED(name, elements, bytes)                                                                        \
    enum {                                                                                                             \
        name##_TILE_BYTES = TILE_ELEMENTS / (elements) * (bytes),                                                      \
        name##_GROUP_WORDS = HAS_UNIT_GROUPS(FORMAT_##name) ? UNIT_WORDS : STEP_WORDS                                  \
    };                                                                                                                 \
    _Static_assert((int)name##_TILE_BYTES <= (int)LARGEST_TILE_BYTES, "a padded copy holds a tile");                   \
    static void unpack_##name(panel *p, size_t vector, const uint8_t *first, size_t row_bytes) {                       \
        unpack_blocks(name##_unpack, elements, bytes, name##_GROUP_WORDS, p, vector, first, row_bytes);                \
    }                                                                                                                  \
    static void multiply_##name(const matrix *m, const token_input *in, uint32_t count, float out[][BLOCK_ROWS]) {     \
        quantised_format f = {.unpack = unpack_##name,                                                                 \
                              .add = choose_adder(name##_CODING, name##_GROUP_WORDS),                                  \
                              .tile_bytes = name##_TILE_BYTES,                                                         \
                              .offset = name##_CODING.offset};                                                         \
        multiply_quantised(&f, m, in, count, out);                                                                     \
    }
