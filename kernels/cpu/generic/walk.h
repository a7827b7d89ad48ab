/* The one loop that is compiled for each quantised format. It unpacks rows a tile at a time, and either multiplies
 * them by a single token at once, or holds them in a panel for code that all formats share. */
#pragma once

#include "cpu/generic/rows.h"

/* A panel stays in the L1 cache while the tokens pass by. */
enum { PANEL_ROWS = 8, PANEL_TILES = 8 };

typedef struct {
    words q[4];
    floats scale, minimum;
} held_weights;

typedef held_weights panel_row[PANEL_TILES][PARTS];

typedef struct {
    const uint8_t *data;
    size_t first_byte, row_bytes, row_count, tile_count;

    /* Rows that are no multiple of a tile: the last one reads on into the next row, and `kept` clears those lanes.
     * Where it would leave the matrix, it reads a padded copy of the matrix's end. */
    words kept[2][PARTS]; /* for the other tiles, and for the last */
    size_t matrix_bytes;
    const uint8_t *copied_end;

    panel_row *panel; /* or NULL for a single token, which takes the fields below */
    const packed_tile *token;
    __m256 *eights;
    size_t leading_rows;
} walk;

typedef byte_coding walker(const walk *w);
typedef unpacked_weights unpacker(const uint8_t *tile, int part);

INLINE floats add_units(floats sum, const held_weights *w, byte_coding coding, const packed_tile *x, size_t part) {
    size_t lane = part * VECTOR_LANES;
    words inputs[4], start = coding.offset_log2 ? load_words(x->minus_total + lane) << coding.offset_log2 : (words){0};
    UNROLLED for (int k = 0; k < 4; k++) inputs[k] = load_words(x->q[k][lane]);
    floats dots = words_to_floats(unit_dots(start, w->q, inputs, coding.range));
    sum = floats_fma(w->scale * floats_load(x->step + lane), dots, sum);
    return coding.has_minimum ? floats_fnma(w->minimum, floats_load(x->step_total + lane), sum) : sum;
}

INLINE byte_coding walk_rows(unpacker *unpack, size_t tile_bytes, bool may_end_short, const walk *w) {
    const size_t tile_count = w->tile_count;
    panel_row *const panel = w->panel;
    byte_coding coding = {0};
    for (size_t row = 0; row < w->row_count; row++) {
        floats sums[PARTS] = {0};
        size_t at = w->first_byte + row * w->row_bytes, lead = row < w->leading_rows ? PREFETCH_AHEAD_BYTES : 0;
        for (size_t index = 0; index < tile_count; index++, at += tile_bytes) {
            const uint8_t *tile = w->data + at;
            prefetch(tile + lead, tile_bytes);
            if (may_end_short && at + tile_bytes > w->matrix_bytes) tile = w->copied_end - (w->matrix_bytes - at);
            UNROLLED for (int part = 0; part < PARTS; part++) {
                unpacked_weights u = unpack(tile, part);
                words kept = may_end_short ? w->kept[index + 1 == tile_count][part] : ~(words){0};
                held_weights h = {.q = {u.q[0], u.q[1], u.q[2], u.q[3]},
                                  .scale = (floats)((words)u.scale & kept),
                                  .minimum = (floats)((words)u.minimum & kept)};
                coding = u.coding;
                if (panel) {
                    panel[row][index][part] = h;
                } else {
                    sums[part] = add_units(sums[part], &h, coding, w->token + index, part);
                }
            }
        }
        if (!panel) w->eights[row] = fold_to_8_lanes(sums);
    }
    return coding;
}
