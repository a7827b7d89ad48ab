/* A block of rows of F32, F16 or BF16 times the tokens' floats. Lane i of part p is partial sum p * VECTOR_LANES + i of
 * ops/arith.h. */
#pragma once

enum { FLOAT_TOKENS = 4 };

INLINE void prefetch(const uint8_t *at, size_t bytes) {
    UNROLLED for (size_t i = 0; i < bytes; i += LINE_BYTES) prefetch_line(at + i);
}

/* Prefetching stops short of the end, since what follows is another thread's, or nobody's. */
INLINE size_t prefetching_rows(const matrix *m, size_t row_bytes) {
    return m->rows - MIN(m->rows, DIVIDE_UP(PREFETCH_AHEAD_BYTES, row_bytes));
}

/* Rows leave their sums folded to eight lanes, and the rest is done for eight rows at once. */
static void fold_rows(float *out, __m256 *eights, size_t row_count) {
    for (size_t row = row_count; row % 8; row++) eights[row] = _mm256_setzero_ps();
    for (size_t row = 0; row < row_count; row += 8) _mm256_storeu_ps(out + row, fold_8_rows(eights + row));
}

typedef floats float_loader(const uint8_t *at);

INLINE floats F32_load(const uint8_t *at) {
    return floats_load((const float *)at);
}

/* `together` rows from `row` on. Prefetching goes through memory in order, ahead of the last of them. */
INLINE void sum_rows(float_loader *load, size_t element_bytes, const matrix *m, size_t row, int together,
                     const token_input *in, int token_count, __m256 eights[][BLOCK_ROWS]) {
    size_t row_bytes = m->columns * element_bytes;
    const uint8_t *at = m->data + row * row_bytes, *ahead = at;
    if (row + 2 * (size_t)(together - 1) < prefetching_rows(m, row_bytes)) {
        ahead += PREFETCH_AHEAD_BYTES + (together - 1) * row_bytes;
    }
    floats sums[FLOAT_TOKENS][PARTS];
    UNROLLED for (int i = 0; i < together * token_count * PARTS; i++) sums[i / PARTS][i % PARTS] = floats_splat(0);
    for (size_t column = 0; column < m->columns; column += LANES, ahead += element_bytes * together * LANES) {
        prefetch(ahead, element_bytes * together * LANES);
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
INLINE void multiply_floats(float_loader *load, size_t element_bytes, const matrix *m, const token_input *in,
                            int token_count, float out[][BLOCK_ROWS]) {
    size_t row = 0, row_count = MIN(m->rows, BLOCK_ROWS);
    __m256 eights[FLOAT_TOKENS][BLOCK_ROWS];
    bool pairs = token_count == 1 && element_bytes == 2;
    for (; pairs && row + 2 <= row_count; row += 2) sum_rows(load, element_bytes, m, row, 2, in, 1, eights);
    for (; row < row_count; row++) sum_rows(load, element_bytes, m, row, 1, in, token_count, eights);
    for (int t = 0; t < token_count; t++) fold_rows(out[t], eights[t], row_count);
}

/* A constant token count keeps the sums in registers. */
#define DEFINE_FLOAT(name, elements, bytes)                                                                            \
    static void multiply_##name(const matrix *m, const token_input *in, uint32_t count, float out[][BLOCK_ROWS]) {     \
        for (; count >= FLOAT_TOKENS; count -= FLOAT_TOKENS, in += FLOAT_TOKENS, out += FLOAT_TOKENS) {                \
            multiply_floats(name##_load, bytes, m, in, FLOAT_TOKENS, out);                                             \
        }                                                                                                              \
        if (count >= 2) multiply_floats(name##_load, bytes, m, in, 2, out);                                            \
        if (count % 2) multiply_floats(name##_load, bytes, m, in + count - 1, 1, out + count - 1);                     \
    }
