/* A block of quantised rows times the tokens' packed forms. One token is bound by memory, and goes with the unpacking.
 * Many are bound by arithmetic: a panel of rows is unpacked once, and each load of a token serves four of its rows. */
#pragma once

#include "cpu/generic/walk.h"

/* As many sums as the registers hold beside the tokens. */
enum { STEP_ROWS = 4, STEP_TOKENS = PARTS == 1 ? 2 : 1, LARGEST_TILE_BYTES = 272 };

/* For fewer tokens, unpacking a cached block again costs less than storing it in a panel and loading it back. */
enum { LEAST_PANEL_TOKENS = 4 };

typedef floats panel_sums[PANEL_ROWS][PARTS];

typedef struct {
    panel_row rows[PANEL_ROWS];
    byte_coding coding;
    size_t first_tile, tile_count;
} panel;

INLINE void add_step(panel_sums *all_sums, const panel *p, size_t first_row, const token_input *in, int token_count,
                     byte_coding coding) {
    for (size_t part = 0; part < PARTS; part++) {
        floats sums[STEP_TOKENS][STEP_ROWS];
        UNROLLED for (int i = 0; i < token_count * STEP_ROWS; i++) {
            int t = i / STEP_ROWS, r = i % STEP_ROWS;
            sums[t][r] = p->first_tile ? all_sums[t][first_row + r][part] : floats_splat(0);
        }
        for (size_t index = 0; index < p->tile_count; index++) {
            UNROLLED for (int i = 0; i < token_count * STEP_ROWS; i++) {
                int t = i % token_count, r = i / token_count;
                sums[t][r] = add_units(sums[t][r], &p->rows[first_row + r][index][part], coding,
                                       in[t].tiles + p->first_tile + index, part);
            }
        }
        UNROLLED for (int i = 0; i < token_count * STEP_ROWS; i++) {
            all_sums[i / STEP_ROWS][first_row + i % STEP_ROWS][part] = sums[i / STEP_ROWS][i % STEP_ROWS];
        }
    }
}

/* A build for each coding that the instruction set treats differently. */
INLINE void add_step_by_coding(panel_sums *sums, const panel *p, size_t first_row, const token_input *in, int count) {
    byte_coding c = p->coding;
#define ADD_STEP(...) add_step(sums, p, first_row, in, count, __VA_ARGS__)
    if (c.has_minimum) {
        ADD_STEP(WITH_MINIMUM);
    } else if (!c.offset_log2) {
        if (!SIGNED_FLIP) ADD_STEP(SIGNED_BYTES);
    } else if (SIGNED_FLIP || c.range == BYTES_BELOW_32) {
        ADD_STEP((byte_coding){BYTES_BELOW_32, c.offset_log2});
    } else if (c.range == BYTES_BELOW_64) {
        ADD_STEP((byte_coding){BYTES_BELOW_64, c.offset_log2});
    } else {
        ADD_STEP((byte_coding){BYTES_BELOW_128, c.offset_log2});
    }
}

/* The next panel's bytes are asked for in equal shares between the steps of this one, so that memory is never idle. */
typedef struct {
    const uint8_t *data;
    size_t at, end, share;
} prefetcher;

INLINE void prefetch_share(prefetcher *f) {
    for (size_t end = MIN(f->at + f->share, f->end); f->at < end; f->at += LINE_BYTES) prefetch_line(f->data + f->at);
}

static void fold_panel(float *out, panel_sums sums, size_t row_count) {
    __m256 eights[PANEL_ROWS];
    for (size_t row = 0; row < PANEL_ROWS; row++) {
        eights[row] = row < row_count ? fold_to_8_lanes(sums[row]) : (__m256){0};
    }
    _mm256_storeu_ps(out, fold_8_rows(eights));
}

/* A whole step of rows, where any past the block's end are zeros. */
static void fill_step(panel *p, size_t first_row, size_t row_count, walker *walk_format, walk *w) {
    w->panel = p->rows + first_row;
    w->row_count = MIN(row_count - first_row, STEP_ROWS);
    p->coding = walk_format(w);
    if (w->row_count < STEP_ROWS) memset(w->panel + w->row_count, 0, (STEP_ROWS - w->row_count) * sizeof(panel_row));
    w->first_byte += STEP_ROWS * w->row_bytes;
}

static void multiply_panels(walker *walk_format, size_t tile_bytes, walk *w, const matrix *m, const token_input *in,
                            size_t token_count, float out[][BLOCK_ROWS]) {
    panel p;
    panel_sums all_sums[BLOCK_TOKENS];
    size_t block_rows = w->row_count, row_tiles = w->tile_count, panel_bytes = PANEL_ROWS * w->row_bytes;
    size_t steps =
        DIVIDE_UP(row_tiles, PANEL_TILES) * (PANEL_ROWS / STEP_ROWS) * (1 + DIVIDE_UP(token_count, STEP_TOKENS));
    prefetcher ahead = {.data = m->data, .share = DIVIDE_UP(panel_bytes, steps)};
    words last_kept[PARTS];
    memcpy(last_kept, w->kept[1], sizeof last_kept);

    for (size_t row = 0; row < block_rows; row += PANEL_ROWS) {
        size_t row_count = MIN(block_rows - row, PANEL_ROWS), lead = MAX(panel_bytes, PREFETCH_AHEAD_BYTES);
        ahead.at = row * w->row_bytes + lead;
        ahead.end = MIN(ahead.at + panel_bytes, w->matrix_bytes);
        for (p.first_tile = 0; p.first_tile < row_tiles; p.first_tile += PANEL_TILES) {
            w->tile_count = p.tile_count = MIN(row_tiles - p.first_tile, PANEL_TILES);
            w->first_byte = row * w->row_bytes + p.first_tile * tile_bytes;
            bool is_last = p.first_tile + p.tile_count == row_tiles;
            memcpy(w->kept[1], is_last ? last_kept : w->kept[0], sizeof last_kept);
            for (size_t r = 0; r < row_count; r += STEP_ROWS) {
                prefetch_share(&ahead);
                fill_step(&p, r, row_count, walk_format, w);
            }
            for (size_t t = 0; t < token_count; t += STEP_TOKENS) {
                panel_sums *sums = row_tiles > PANEL_TILES ? all_sums + t : all_sums;
                size_t count = MIN(token_count - t, STEP_TOKENS);
                for (size_t r = 0; r < row_count; r += STEP_ROWS) {
                    prefetch_share(&ahead);
                    if (count == STEP_TOKENS) {
                        add_step_by_coding(sums, &p, r, in + t, STEP_TOKENS);
                    } else {
                        add_step_by_coding(sums, &p, r, in + t, 1);
                    }
                }
                for (size_t i = 0; is_last && i < count; i++) fold_panel(out[t + i] + row, sums[i], row_count);
            }
        }
    }
}

__attribute__((noinline)) static void multiply_quantised(walker *walk_format, size_t tile_bytes, const matrix *m,
                                                         const token_input *in, size_t token_count,
                                                         float out[][BLOCK_ROWS]) {
    walk w = {.data = m->data,
              .row_bytes = m->columns * tile_bytes / TILE_ELEMENTS,
              .row_count = MIN(m->rows, BLOCK_ROWS),
              .tile_count = DIVIDE_UP(m->columns, TILE_ELEMENTS)};
    w.matrix_bytes = m->rows * w.row_bytes;
    uint32_t last_units = (m->columns - 1) % TILE_ELEMENTS / UNIT_ELEMENTS + 1;
    UNROLLED for (int part = 0; part < PARTS; part++) {
        w.kept[0][part] = ~(words){0};
        w.kept[1][part] = (words)(lane_units(part) < last_units);
    }
    uint8_t padded[2][LARGEST_TILE_BYTES];
    if (last_units < LANES && w.row_count * w.row_bytes + tile_bytes > w.matrix_bytes) {
        size_t bytes = MIN(w.matrix_bytes, tile_bytes);
        memset(padded, 0, sizeof padded);
        w.copied_end = (uint8_t *)padded + LARGEST_TILE_BYTES;
        memcpy(padded[0] + LARGEST_TILE_BYTES - bytes, m->data + w.matrix_bytes - bytes, bytes);
    }
    if (token_count >= LEAST_PANEL_TOKENS) {
        multiply_panels(walk_format, tile_bytes, &w, m, in, token_count, out);
        return;
    }
    __m256 eights[BLOCK_ROWS];
    w.eights = eights;
    w.leading_rows = prefetching_rows(m, w.row_bytes);
    for (size_t t = 0; t < token_count; t++) {
        w.token = in[t].tiles;
        walk_format(&w);
        fold_rows(out[t], eights, w.row_count);
    }
}

#define DEFINE_QUANTISED(name, elements, bytes)                                                                        \
    enum { name##_TILE_BYTES = TILE_ELEMENTS / (elements) * (bytes) };                                                 \
    _Static_assert((int)name##_TILE_BYTES <= (int)LARGEST_TILE_BYTES, "a padded copy holds a tile");                   \
    static byte_coding walk_##name(const walk *w) {                                                                    \
        return walk_rows(name##_unpack, name##_TILE_BYTES, (elements) < TILE_ELEMENTS, w);                             \
    }                                                                                                                  \
    static void multiply_##name(const matrix *m, const token_input *in, uint32_t count, float out[][BLOCK_ROWS]) {     \
        multiply_quantised(walk_##name, name##_TILE_BYTES, m, in, count, out);                                         \
    }
