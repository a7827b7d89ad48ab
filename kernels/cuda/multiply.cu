/* Up to MOST_PRODUCTS matrices times one input of 1 to 16 tokens, in one launch.
 *
 * Each matrix takes a range of blocks, and each half warp two of its rows: see row_dots.cuh. */
#include "cuda/row_dots.cuh"

namespace {

constexpr uint32_t THREADS = 128, TEAMS = THREADS / LANES, BLOCK_ROWS = TEAMS * TEAM_ROWS;

struct product_list {
    product items[MOST_PRODUCTS];
    uint32_t first_blocks[MOST_PRODUCTS]; /* past the grid for an unused item */
    uint32_t row_bytes[MOST_PRODUCTS];
};

/* As many blocks as the sums leave registers for. Left to itself, ptxas may spill to fit one more. */
template <uint32_t MOST> constexpr uint32_t RESIDENT_BLOCKS = MOST == 1 ? 5 : MOST == TOKEN_GROUP ? 4 : 2;

/* Weights depend on no kernel, so each row's first KiB can be on its way while the kernel before still runs. */
DEVICE void prefetch_rows(const matrix &m, uint32_t first_row, uint32_t row_bytes) {
    constexpr uint32_t ROW_THREADS = THREADS / BLOCK_ROWS, LINE_BYTES = 128;
    uint32_t row = first_row + threadIdx.x / ROW_THREADS, at = threadIdx.x % ROW_THREADS * LINE_BYTES;
    if (row < m.rows && at < row_bytes) prefetch_early(m.data + static_cast<size_t>(row) * row_bytes + at);
}

template <uint32_t MOST>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<MOST>)
    multiply(uint32_t *halt, product_list list, activation in, uint32_t token_count) {
    uint32_t index = 0;
#pragma unroll
    for (uint32_t i = 1; i < MOST_PRODUCTS; i++) index += blockIdx.x >= list.first_blocks[i];
    product p = list.items[index];
    uint32_t first_row = (blockIdx.x - list.first_blocks[index]) * BLOCK_ROWS;
    prefetch_rows(p.weights, first_row, list.row_bytes[index]);
    if (is_halted(halt)) return;

    uint32_t team = threadIdx.x / LANES, row = first_row + team * TEAM_ROWS;
    token_set<MOST> tokens(in, token_count, [](uint32_t t) { return t; });
    team_dots dots = row_dots(p.weights, row, tokens, shared_memory<team_stage[TEAMS]>()[team]);
#pragma unroll
    for (uint32_t r = 0; r < TEAM_ROWS; r++, row++) {
        if (!dots.is_owned || row >= p.weights.rows) break;
        float y = p.scale ? dots.values[r] * *p.scale : dots.values[r];
        if (p.bias) y += p.bias[row];
        store_result(p.out + static_cast<size_t>(dots.token) * p.weights.rows + row, y, p.residual_scale);
    }
}

} // namespace

void cuda_multiply(const op_batch *batch, const multiply_args *a) {
    if (multiplies_in_tiles(batch)) return cuda_multiply_in_tiles(batch, a);
    product_list list = {};
    uint32_t blocks = 0;
    for (uint32_t i = 0; i < MOST_PRODUCTS; i++) {
        list.first_blocks[i] = blocks;
        if (i >= a->count) continue;
        const matrix &m = a->products[i].weights;
        list.items[i] = a->products[i];
        list.row_bytes[i] = static_cast<uint32_t>(block_format_bytes(m.format, m.columns));
        blocks += DIVIDE_UP(m.rows, BLOCK_ROWS);
    }
    launch(batch, "multiply", KERNEL_FOR_TOKENS(multiply, batch->token_count),
           {blocks, THREADS, sizeof(team_stage[TEAMS])}, list, a->in, batch->token_count);
}
