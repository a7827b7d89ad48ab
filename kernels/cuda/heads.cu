/* The ops of a draft head. Each is small, and bound by latency. A block owns a row, of one token or of one of its
 * streams, and its width depends only on the row's. */
#include "cuda/norm.cuh"

namespace {

constexpr uint32_t COPY_THREADS = 256, PICK_THREADS = 1024;

__global__ void __launch_bounds__(MOST_BLOCK_THREADS) keep_rows(uint32_t *halt, keep_hidden_args a, batch_runs runs) {
    if (is_halted(halt) || !is_hidden_kept(&a.ring, &runs, blockIdx.x)) return;
    token_position where = runs.positions[blockIdx.x];
    float *to = kept_hidden(&a.ring, where.sequence, where.position);
    const float *from = a.hidden + static_cast<size_t>(blockIdx.x) * a.ring.width;
    for (uint32_t i = threadIdx.x * QUAD; i < a.ring.width; i += blockDim.x * QUAD)
        store(to + i, load<float4>(from + i));
}

/* The grid is tokens by streams by the two halves. */
__global__ void __launch_bounds__(MOST_BLOCK_THREADS) join_rows(uint32_t *halt, join_hidden_args a, batch_runs runs) {
    if (is_halted(halt)) return;
    uint32_t width = a.out.width / 2, stream_start = blockIdx.y * width;
    const float *in = a.embeddings + static_cast<size_t>(blockIdx.x) * width, *weight = a.embedding_norm;
    if (blockIdx.z) {
        in = joined_hidden(&a, &runs, blockIdx.x);
        if (in) in += stream_start;
        weight = in && a.hidden_norm ? a.hidden_norm + stream_start : nullptr;
    }
    float factor = weight ? row_factor(in, width, a.epsilon) : 1.0f;
    for (uint32_t i = threadIdx.x * QUAD; i < width; i += blockDim.x * QUAD) {
        float4 x = in ? load<float4>(in + i) * factor : quad_of(0.0f);
        store_activation(a.out, blockIdx.x * a.stream_count + blockIdx.y, blockIdx.z * width + i,
                         weight ? x * load<float4>(weight + i) : x);
    }
}

__global__ void __launch_bounds__(COPY_THREADS) copy_listed_rows(uint32_t *halt, copy_rows_args a) {
    if (is_halted(halt)) return;
    uint8_t *to = a.to + static_cast<size_t>(load_fresh<uint32_t>(a.to_rows + blockIdx.x)) * a.row_bytes;
    const uint8_t *from = a.from + static_cast<size_t>(load_fresh<uint32_t>(a.from_rows + blockIdx.x)) * a.row_bytes;
    if (a.row_bytes % 2) { /* an odd number of MXFP4's blocks */
        for (uint32_t i = threadIdx.x; i < a.row_bytes; i += COPY_THREADS) to[i] = from[i];
        return;
    }
    for (uint32_t i = 2 * threadIdx.x; i < a.row_bytes; i += 2 * COPY_THREADS) store(to + i, load<uint16_t>(from + i));
}

struct pick_memory {
    warp_results totals; /* first, where gather_warps expects it */
    uint64_t bests[PICK_THREADS / WARP];
};

DEVICE uint64_t warp_best(uint64_t key) {
#pragma unroll
    for (uint32_t distance = WARP / 2; distance; distance /= 2) {
        uint64_t high = shuffle_xor<WARP>(static_cast<uint32_t>(key >> 32), distance);
        uint64_t other = high << 32 | shuffle_xor<WARP>(static_cast<uint32_t>(key), distance);
        key = MAX(key, other);
    }
    return key;
}

__global__ void __launch_bounds__(PICK_THREADS) pick_best(uint32_t *halt, pick_draft_args a) {
    if (is_halted(halt)) return;
    auto &memory = shared_memory<pick_memory>();
    uint32_t count = a.counts[0] + a.counts[1], lane = threadIdx.x % WARP;
    uint64_t best = 0;
#pragma unroll 4
    for (uint32_t row = threadIdx.x; row < count; row += blockDim.x) {
        uint64_t key = ranking_key(draft_logit(&a, blockIdx.x, row), row);
        best = MAX(best, key);
    }
    best = warp_best(best);
    if (lane == 0) memory.bests[threadIdx.x / WARP] = best;
    sync_block();
    best = warp_best(lane < blockDim.x / WARP ? memory.bests[lane] : 0);

    float total = 0;
#pragma unroll 4
    for (uint32_t row = threadIdx.x; row < count; row += blockDim.x)
        total += arith_exp(draft_logit(&a, blockIdx.x, row) - ranked_value(best));
    total = team_sum<WARP>(gather_warps(team_sum<WARP>(total)));
    if (threadIdx.x) return;
    a.out[blockIdx.x] = picked_draft_of(best, total);
    a.rows[blockIdx.x] = ranked_index(best);
}

} // namespace

void cuda_keep_hidden(const op_batch *batch, const keep_hidden_args *a) {
    launch_shape shape = {batch->token_count, threads_for(a->ring.width / QUAD, MOST_BLOCK_THREADS)};
    launch(batch, "keep_hidden", keep_rows, shape, *a, runs_of(batch));
}

void cuda_join_hidden(const op_batch *batch, const join_hidden_args *a) {
    launch_shape shape = {{batch->token_count, a->stream_count, 2},
                          threads_for(a->out.width / 2 / QUAD, MOST_BLOCK_THREADS),
                          sizeof(warp_results)};
    launch(batch, "join_hidden", join_rows, shape, *a, runs_of(batch));
}

void cuda_prepare_heads(const op_batch *batch, const prepare_heads_args *a) {
    attention_layer layer = *a->layer;
    if (!a->q) layer.head_count = 0;
    cuda_prepare_attention(batch, &layer, a->q, a->k, a->v);
}

void cuda_copy_rows(const op_batch *batch, const copy_rows_args *a) {
    launch(batch, "copy_rows", copy_listed_rows, {batch->token_count, COPY_THREADS}, *a);
}

void cuda_pick_draft(const op_batch *batch, const pick_draft_args *a) {
    launch_shape shape = {batch->token_count, threads_for(a->counts[0], PICK_THREADS), sizeof(pick_memory)};
    launch(batch, "pick_draft", pick_best, shape, *a);
}
