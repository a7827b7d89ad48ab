/* A block of rows of F32, F16 or BF16 times the tokens' floats. Lane i of part p is partial sum p * VECTOR_LANES + i of
 * ops/arith.h. */
#pragma once

#include "cpu/generic/prefetcher.h"

enum { FLOAT_TOKENS = 4, FLOAT_STREAMS = 4, FLOAT_STINT_ROWS = 4 };

/* Rows leave their sums folded to eight lanes, and the rest is done for eight rows at once. */
static void fold_rows(float *out, __m256 *eights, size_t row_count) {
    for (size_t row = row_count; row % 8; row++) eights[row] = _mm256_setzero_ps();
    for (size_t row = 0; row < row_count; row += 8) _mm256_storeu_ps(out + row, fold_8_rows(eights + row));
}

typedef floats float_loader(const uint8_t *at);

INLINE floats F32_load(const uint8_t *at) {
    return floats_load((const float *)at);
}

/* `together` rows from `at` on, which are those from `row` on in `eights`. */
INLINE void sum_rows(float_loader *load, size_t element_bytes, const uint8_t *at, size_t columns, int together,
                     const token_input *in, int token_count, prefetcher *ahead, __m256 eights[][BLOCK_ROWS],
                     size_t row) {
    size_t row_bytes = columns * element_bytes, turn_columns = (size_t)FLOAT_STREAMS * LINE_BYTES / element_bytes;
    floats sums[FLOAT_TOKENS][PARTS];
    UNROLLED for (int i = 0; i < together * token_count * PARTS; i++) sums[i / PARTS][i % PARTS] = floats_splat(0);
    for (size_t column = 0; column < columns; column += LANES) {
        if (column % (turn_columns / together) == 0) prefetch_turn(ahead, FLOAT_STREAMS, true);
        UNROLLED for (size_t part = 0; part < PARTS; part++, at += VECTOR_LANES * element_bytes) {
            UNROLLED for (int i = 0; i < together * token_count; i++) {
                floats x = floats_load(in[i % token_count].values + column + part * VECTOR_LANES);
                sums[i][part] = floats_fma(load(at + i / token_count * row_bytes), x, sums[i][part]);
            }
        }
    }
    UNROLLED for (int i = 0; i < together * token_count; i++) {
        eights[i % token_count][row + i / token_count] = fold_to_8_lanes(sums[i]);
    }
}

/* One token's sum is a single chain of multiply-adds. On 16-bit weights that is slower than memory, so rows pair up. */
INLINE void multiply_floats(float_loader *load, size_t element_bytes, const matrix *m, size_t first_row,
                            const token_input *in, int token_count, float out[][BLOCK_ROWS]) {
    size_t row = 0, row_count = MIN(m->rows - first_row, BLOCK_ROWS), row_bytes = m->columns * element_bytes;
    __m256 eights[FLOAT_TOKENS][BLOCK_ROWS];
    stint s = {.row_bytes = row_bytes,
               .row_count = FLOAT_STINT_ROWS,
               .stream_count = FLOAT_STREAMS,
               .turn_count = FLOAT_STINT_ROWS * DIVIDE_UP(row_bytes, (size_t)FLOAT_STREAMS * LINE_BYTES)};
    bool pairs = token_count == 1 && element_bytes == 2;
    while (row < row_count) {
        prefetcher ahead = plan_prefetches(m, first_row + row, &s);
        size_t end = MIN(row + FLOAT_STINT_ROWS, row_count);
        const uint8_t *rows = m->data + first_row * row_bytes;
        for (; pairs && row + 2 <= end; row += 2) {
            sum_rows(load, element_bytes, rows + row * row_bytes, m->columns, 2, in, 1, &ahead, eights, row);
        }
        for (; row < end; row++) {
            sum_rows(load, element_bytes, rows + row * row_bytes, m->columns, 1, in, token_count, &ahead, eights, row);
        }
    }
    for (int t = 0; t < token_count; t++) fold_rows(out[t], eights[t], row_count);
}

/* A constant token count keeps the sums in registers. */
#define DEFINE_FLOAT(name, elements, bytes)                                                                            \
    static void multiply_##name(const matrix *m, size_t first_row, const token_input *in, uint32_t count,              \
                                float out[][BLOCK_ROWS]) {                                                             \
        for (; count >= FLOAT_TOKENS; count -= FLOAT_TOKENS, in += FLOAT_TOKENS, out += FLOAT_TOKENS) {                \
            multiply_floats(name##_load, bytes, m, first_row, in, FLOAT_TOKENS, out);                                  \
        }                                                                                                              \
        if (count >= 2) multiply_floats(name##_load, bytes, m, first_row, in, 2, out);                                 \
        if (count % 2) multiply_floats(name##_load, bytes, m, first_row, in + count - 1, 1, out + count - 1);          \
    }
