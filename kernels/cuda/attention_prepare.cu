/* Norms and RoPE for a ubatch's queries and keys, and the store of its keys and values into the cache. A decode step
 * does the same inside its other kernels.
 *
 * blockIdx.x is the token, and blockIdx.y counts the query heads, then the key heads, then the value heads. */
#include "cuda/attention_prepare.cuh"

namespace {

__global__ void __launch_bounds__(WARP) prepare_heads(uint32_t *halt, attention_call c) {
    if (is_halted(halt)) return;
    float *head = shared_memory<head_memory>();
    if (blockIdx.y >= c.layer.head_count) {
        return store_key_or_value(head, c, blockIdx.x, blockIdx.y - c.layer.head_count);
    }
    prepare_query<WARP>(head, c, blockIdx.x, blockIdx.y);
    float *query = c.query(blockIdx.x, blockIdx.y);
    for (uint32_t i = threadIdx.x; i < c.layer.head_width; i += WARP) query[i] = head[i];
}

} // namespace

void cuda_prepare_attention(const op_batch *batch, const attention_layer *l, float *q, const float *k, const float *v) {
    uint32_t heads = l->head_count + (k ? 2 * l->kv_head_count : 0);
    launch(batch, "attention", prepare_heads, {{batch->token_count, heads}, WARP, sizeof(head_memory)},
           attention_call_of(batch, l, q, k, v));
}
