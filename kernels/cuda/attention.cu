/* Causal attention over the cache, built on attention_tile.cuh.
 *
 * A ubatch has queries enough to fill the card: a block takes 16 of them through all their keys, with no scratch.
 * In sparse attention each token has keys of its own, so there a block takes only one token's queries.
 * Other long ubatches go to attention_mma.cu where the card allows, and decode goes to attention_split.cu. */
#include "cuda/attention_tile.cuh"
#include "cuda/watchdog.h"

namespace {

constexpr uint32_t PREFILL_ROWS = 16;

/* The grid is groups of queries by KV heads. A group stays within `sharing` queries, which read the same list of keys.
 * The last queries see the most keys, so they start first. */
__global__ void __launch_bounds__(TILE_THREADS)
    attend_prefill(uint32_t *halt, activation out, attention_call c, uint32_t sharing, uint32_t end_group) {
    if (is_halted(halt)) return;
    uint32_t group = end_group - 1 - blockIdx.x, groups_per_list = DIVIDE_UP(sharing, PREFILL_ROWS);
    uint32_t skipped = group % groups_per_list * PREFILL_ROWS, width = c.layer.head_width;
    query_range queries = {blockIdx.y, group / groups_per_list * sharing + skipped,
                           least(sharing - skipped, PREFILL_ROWS)};
    auto &memory = shared_memory<tile_memory<PREFILL_ROWS>>();
    attend(memory, c, queries, first_visible_key(c.positions[queries.token(c, 0)].position, c.layer.window),
           last_key(&c.layer.choice, c.positions[queries.token(c, queries.count - 1)].position) + 1);

    for (uint32_t i = threadIdx.x * QUAD; i < queries.count * width; i += TILE_THREADS * QUAD) {
        uint32_t r = i / width, column = i % width;
        store_output(out, c, queries.token(c, r), queries.head(c, r), column,
                     load<float4>(memory.row(r, width) + column), memory.totals[r]);
    }
}

} // namespace

void cuda_attention(const op_batch *batch, const attention_args *a) {
    const attention_layer *l = a->layer;
    activation out = a->out;
    cuda_prepare_attention(batch, l, a->q, a->k, a->v);
    attention_call c = {
        .layer = *l, .positions = batch->positions, .q = a->q, .group = l->head_count / l->kv_head_count};
    if (takes_fast_path(batch, FAST_ATTENTION) && !l->choice.lists) return attend_on_tensor_cores(batch, out, c);
    if (!batch->is_prefill) return attend_in_splits(batch, out, c);
    uint32_t query_count = batch->token_count * c.group, sharing = l->choice.lists ? c.group : query_count;
    uint32_t most_groups = query_groups_per_launch(batch, *l, PREFILL_ROWS, PLAIN_RATE);
    for (uint32_t end = query_count / sharing * DIVIDE_UP(sharing, PREFILL_ROWS); end; end -= least(end, most_groups)) {
        dim3 blocks(least(end, most_groups), l->kv_head_count);
        launch(batch, "attention", attend_prefill,
               {blocks, TILE_THREADS, tile_memory<PREFILL_ROWS>::bytes(l->head_width)}, out, c, sharing, end);
    }
}
