/* A block of quantised rows times the tokens' packed forms. The weights are unpacked once for any number of tokens.
 * Few tokens are bound by memory, and many by arithmetic. */
#pragma once

#include "cpu/generic/panel_sums.h"

enum { LARGEST_TILE_BYTES = 272 };

/* ---- The two loops that are compiled for each format. */

/* Constants of a format, which the compiler folds away. */
typedef struct {
    size_t elements, bytes; /* of a block */
    int group_words;
    byte_coding coding;
} block_shape;

typedef void block_unpacker(unpacking *u);

/* One for each line that 32 weights of a vector's rows take. */
INLINE size_t stream_count_for(size_t tile_bytes) {
    return DIVIDE_UP(tile_bytes * VECTOR_LANES, (size_t)TILE_STEPS * LINE_BYTES);
}

/* Moves u->block on by `step_count` times 32 weights, a tile at most. */
INLINE void unpack_tile(block_unpacker *unpack, block_shape shape, unpacking *u, size_t step_count) {
    size_t block_steps = shape.elements / STEP_ELEMENTS, step_groups = STEP_WORDS / shape.group_words;
    if (block_steps == TILE_STEPS) step_count = TILE_STEPS;
    u->stream_count = stream_count_for(TILE_ELEMENTS / shape.elements * shape.bytes);
    ROLLED for (size_t step = 0; step < step_count; step += block_steps) {
        u->first_step = step;
        u->scales = u->tile->scales + step * step_groups;
        u->minimums = u->tile->minimums + step * step_groups;
        unpack(u);
        u->block += shape.bytes;
    }
}

INLINE void fill_vector(block_unpacker *unpack, block_shape shape, panel *p, size_t vector, const uint8_t *first,
                        size_t row_bytes) {
    unpacking u = {.block = first,
                   .row_bytes = row_bytes,
                   .tile = &p->vectors[vector],
                   .ahead = p->ahead,
                   .kind = kind_of(shape.coding, shape.group_words)};
    unpack_tile(unpack, shape, &u, p->step_count);
    p->ahead.at = u.ahead.at;
}

INLINE floats sum_vector(block_unpacker *unpack, block_shape shape, const uint8_t *first, size_t columns,
                         const packed_tile *token, prefetcher ahead) {
    unpacked_tile scales_only;
    group_terms terms;
    unpacking u = {.block = first,
                   .row_bytes = columns / shape.elements * shape.bytes,
                   .tile = &scales_only,
                   .ahead = ahead,
                   .kind = kind_of(shape.coding, shape.group_words),
                   .has_token = true,
                   .token = token,
                   .terms = &terms};
    floats rows = floats_splat(0);
    ROLLED for (size_t column = 0; column < columns; column += TILE_ELEMENTS, u.token++) {
        find_terms(&terms, u.token, shape.coding.offset, u.kind);
        u.sum = floats_splat(0);
        unpack_tile(unpack, shape, &u, MIN(columns - column, TILE_ELEMENTS) / STEP_ELEMENTS);
        rows += u.sum;
    }
    return rows;
}

/* ---- What all formats share. */

typedef struct {
    /* Each takes a whole vector of rows, from `first` on: `fill` only the panel's tile, and `sum` all their columns. */
    void (*fill)(panel *p, size_t vector, const uint8_t *first, size_t row_bytes);
    floats (*sum)(const uint8_t *first, size_t columns, const packed_tile *token, prefetcher ahead);
    tile_adder *add;
    size_t tile_bytes;
    int offset;
} quantised_format;

/* Where the matrix ends within the vector or before it, the format reads a copy that is padded with rows of zeros. */
static void fill_from_copy(const quantised_format *f, panel *p, size_t vector, const matrix *m, size_t first_row,
                           size_t row_bytes) {
    uint8_t padded[VECTOR_LANES][LARGEST_TILE_BYTES] = {0};
    size_t at = p->tile * f->tile_bytes;
    for (size_t row = first_row; row < m->rows; row++) {
        memcpy(padded[row - first_row], m->data + row * row_bytes + at, MIN(f->tile_bytes, row_bytes - at));
    }
    f->fill(p, vector, (const uint8_t *)padded, LARGEST_TILE_BYTES);
}

static void multiply_panels(const quantised_format *f, const matrix *m, size_t first_row, stint s,
                            const token_input *in, size_t token_count, float out[][BLOCK_ROWS]) {
    size_t row_steps = m->columns / STEP_ELEMENTS;
    s.row_count = PANEL_ROWS;
    s.turn_count *= PANEL_VECTORS + pass_count(token_count);
    panel p;
    p.offset = f->offset;
    p.stream_count = s.stream_count;
    memset(out, 0, token_count * sizeof *out);
    for (p.first_row = 0; p.first_row < MIN(m->rows - first_row, BLOCK_ROWS); p.first_row += PANEL_ROWS) {
        p.ahead = plan_prefetches(m, first_row + p.first_row, &s);
        for (p.tile = 0; p.tile * TILE_STEPS < row_steps; p.tile++) {
            p.step_count = MIN(row_steps - p.tile * TILE_STEPS, TILE_STEPS);
            for (size_t vector = 0; vector < PANEL_VECTORS; vector++) {
                size_t row = first_row + p.first_row + vector * VECTOR_LANES;
                if (row + VECTOR_LANES <= m->rows) {
                    f->fill(&p, vector, m->data + row * s.row_bytes + p.tile * f->tile_bytes, s.row_bytes);
                } else {
                    fill_from_copy(f, &p, vector, m, row, s.row_bytes);
                }
            }
            f->add(&p, in, token_count, out);
        }
    }
}

__attribute__((noinline)) static void multiply_quantised(const quantised_format *f, const matrix *m, size_t first_row,
                                                         const token_input *in, size_t token_count,
                                                         float out[][BLOCK_ROWS]) {
    size_t row_count = MIN(m->rows - first_row, BLOCK_ROWS);
    stint s = {.row_bytes = m->columns * f->tile_bytes / TILE_ELEMENTS,
               .row_count = VECTOR_LANES,
               .stream_count = stream_count_for(f->tile_bytes),
               .turn_count = m->columns / STEP_ELEMENTS};
    if (token_count > 1 || row_count % VECTOR_LANES) {
        multiply_panels(f, m, first_row, s, in, token_count, out);
        return;
    }
    for (size_t row = first_row; row < first_row + row_count; row += VECTOR_LANES) {
        floats sums = f->sum(m->data + row * s.row_bytes, m->columns, in->tiles, plan_prefetches(m, row, &s));
        floats_store(out[0] + (row - first_row), sums);
    }
}

#define SHAPE_OF(name, block_elements, block_bytes)                                                                    \
    ((block_shape){.elements = (block_elements),                                                                       \
                   .bytes = (block_bytes),                                                                             \
                   .group_words = HAS_UNIT_GROUPS(FORMAT_##name) ? UNIT_WORDS : STEP_WORDS,                            \
                   .coding = name##_CODING})

#define DEFINE_QUANTISED(name, elements, bytes)                                                                        \
    enum { name##_TILE_BYTES = TILE_ELEMENTS / (elements) * (bytes) };                                                 \
    _Static_assert((int)name##_TILE_BYTES <= (int)LARGEST_TILE_BYTES, "a padded copy holds a tile");                   \
    static void fill_##name(panel *p, size_t vector, const uint8_t *first, size_t row_bytes) {                         \
        fill_vector(name##_unpack, SHAPE_OF(name, elements, bytes), p, vector, first, row_bytes);                      \
    }                                                                                                                  \
    static floats sum_##name(const uint8_t *first, size_t columns, const packed_tile *token, prefetcher ahead) {       \
        return sum_vector(name##_unpack, SHAPE_OF(name, elements, bytes), first, columns, token, ahead);               \
    }                                                                                                                  \
    static void multiply_##name(const matrix *m, size_t first_row, const token_input *in, uint32_t count,              \
                                float out[][BLOCK_ROWS]) {                                                             \
        block_shape shape = SHAPE_OF(name, elements, bytes);                                                           \
        quantised_format f = {.fill = fill_##name,                                                                     \
                              .sum = sum_##name,                                                                       \
                              .add = choose_adder(kind_of(shape.coding, shape.group_words)),                           \
                              .tile_bytes = name##_TILE_BYTES,                                                         \
                              .offset = shape.coding.offset};                                                          \
        multiply_quantised(&f, m, first_row, in, count, out);                                                          \
    }
