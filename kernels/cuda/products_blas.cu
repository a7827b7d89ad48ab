/* F16 and BF16 matrices in a long ubatch, through cuBLAS: f16 weights and inputs, summed in f32.
 *
 * Weights come into scratch a bounded slice of rows at a time. Activations can exceed f16's range, so each token is
 * divided by its peak first, and the last kernel multiplies that back in. cuBLAS cannot see a halt, so it writes only
 * to scratch; and it reads weights only from there, since they may lie in host memory. */
#include "cuda/formats.cuh"
#include "cuda/product_work.h"

namespace {

constexpr uint32_t THREADS = 256;
/* What a token's peak becomes: well inside f16, and far above its subnormals. */
constexpr float HALF_PEAK = 1024.0f;

/* A block for each token. */
__global__ void narrow_inputs(uint32_t *halt, uint16_t *halves, float *scales, activation in) {
    if (is_halted(halt)) return;
    size_t row = static_cast<size_t>(blockIdx.x) * in.width;
    float peak = 1e-30f;
    for (uint32_t i = threadIdx.x * QUAD; i < in.width; i += blockDim.x * QUAD) {
        peak = fmaxf(peak, quad_peak(load<float4>(in.values + row + i)));
    }
    peak = team_max<WARP>(gather_warps(team_max<WARP>(peak)));
    if (threadIdx.x == 0) scales[blockIdx.x] = peak / HALF_PEAK;
    for (uint32_t i = threadIdx.x * QUAD; i < in.width; i += blockDim.x * QUAD) {
        store(halves + row + i, narrow(load<float4>(in.values + row + i) * (HALF_PEAK / peak)));
    }
}

/* A thread for each unit. Rows are whole blocks, so the slice is one long row. */
__global__ void expand_weights(uint32_t *halt, uint4 *out, const uint8_t *blocks, uint32_t format, uint32_t units) {
    uint32_t unit = blockIdx.x * THREADS + threadIdx.x;
    if (is_halted(halt) || unit >= units) return;
    float4 values[4] = {};
    format_list<f16, bf16>::choose(format, [&](auto f) { expand_unit<decltype(f)>(values, blocks, unit); });
#pragma unroll
    for (size_t i = 0; i < 2; i++) {
        store(out + 2 * static_cast<size_t>(unit) + i, narrow(values[2 * i], values[2 * i + 1]));
    }
}

/* What a product leaves in `*out`. */
DEVICE void store_result(float *out, float y, float residual_scale) {
    *out = residual_scale != 0.0f ? fmaf(residual_scale, y, *out) : y;
}

/* blockIdx.x is the token. */
__global__ void finish_slice(uint32_t *halt, product p, const float *results, const float *scales, uint32_t first_row,
                             uint32_t rows) {
    if (is_halted(halt)) return;
    size_t token = blockIdx.x;
    float scale = scales[token] * (p.scale ? *p.scale : 1.0f);
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < rows; i += blockDim.x) {
        float y = load_constant<float>(results + token * rows + i) * scale;
        if (p.bias) y += p.bias[first_row + i];
        store_result(p.out + token * p.weights.rows + first_row + i, y, p.residual_scale);
    }
}

void multiply_slice(const op_batch *batch, const product &p, const product_scratch &at, uint32_t first_row) {
    const matrix &m = p.weights;
    const uint8_t *blocks = m.data + first_row * block_format_bytes(m.format, m.columns);
    auto *slice = scratch_at<uint4>(batch, at.weights_at);
    cuda_gemm g = {.results = scratch_at<float>(batch, at.results_at),
                   .inputs = scratch_at<uint16_t>(batch, at.inputs_at),
                   .weights = slice,
                   .tokens = batch->token_count,
                   .rows = least(at.slice_rows, m.rows - first_row),
                   .columns = m.columns};
    uint32_t units = g.rows * (m.columns / UNIT_ELEMENTS);
    launch(batch, "multiply", expand_weights, {DIVIDE_UP(units, THREADS), THREADS}, slice, blocks, m.format, units);
    auto *context = static_cast<cuda_context *>(batch->context);
    context->gemm(context, &g);
    launch(batch, "multiply", finish_slice, {batch->token_count, threads_for(g.rows, THREADS)}, p, g.results,
           scratch_at<float>(batch, 0), first_row, g.rows);
}

} // namespace

void cuda_multiply_by_blas(const op_batch *batch, const dense_work *work) {
    uint64_t inputs_at = product_scratch_for(batch, &work->items[0].p.weights).inputs_at;
    launch(batch, "multiply", narrow_inputs,
           {batch->token_count, threads_for(work->in.width / QUAD, THREADS), sizeof(warp_results)},
           scratch_at<uint16_t>(batch, inputs_at), scratch_at<float>(batch, 0), work->in);
    for (uint32_t i = 0; i < work->count; i++) {
        const product &p = work->items[i].p;
        product_scratch at = product_scratch_for(batch, &p.weights);
        for (uint32_t row = 0; row < p.weights.rows; row += at.slice_rows) multiply_slice(batch, p, at, row);
    }
}
