/* What one launch multiplies: an expert's matrices for a list of jobs, dense matrices, or both. products.c describes
 * it, and a kernel's launcher cuts it into tasks. A task is a band of a matrix's rows times a chunk of its tokens.
 * Private to this module. */
#pragma once

#include "cuda/launchers.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    uint32_t format, row_bytes, tile_bytes;
} row_layout;

typedef struct {
    product p;
    row_layout layout;
    uint32_t out_stride;
    uint32_t band_rows, first_band; /* set by the cut */
} dense_matrix;

typedef struct {
    uint32_t count, token_count;
    activation in;
    uint32_t band_count, chunk_count; /* set by the cut */
    dense_matrix items[MOST_PRODUCTS];
} dense_work;

typedef struct {
    uint64_t offset, scale_offset, bias_offset; /* in an expert; the last two are 0 for none */
    row_layout layout;
} expert_matrix;

/* All zeros for none. */
typedef struct {
    expert_ffn_args args; /* without its pointers to the host */
    bool is_up;           /* gate, up and their product; or else down, which is `first` */
    expert_matrix first, second;
    uint32_t rows;
    uint64_t vectors_offset, vectors_bytes;
    uint32_t band_rows, band_count, chunk_count; /* set by the cut */
} expert_work;

/* The array comes last: GCC 12 cannot clear padding after one, which the emulator would take for an address. */
typedef struct {
    uint32_t chunk_tokens; /* set by the cut */
    expert_work experts;
    dense_work dense;
} product_work;

/* Any formats, and the only kernel that copies experts. For steps, in which memory bounds the work. */
void cuda_stream_products(const op_batch *batch, product_work *work);
/* Experts or dense matrices, all quantised, for many tokens. */
void cuda_tile_products(const op_batch *batch, product_work *work);
/* Dense matrices in a long ubatch: all in F32, and all in 16-bit floats. */
void cuda_multiply_f32(const op_batch *batch, product_work *work);
void cuda_multiply_by_blas(const op_batch *batch, const dense_work *work);

#ifdef __cplusplus
}
#endif
