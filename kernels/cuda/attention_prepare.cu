/* Norms and RoPE for the queries and keys, and the store of keys and values into the cache.
 *
 * blockIdx.x is the token, and blockIdx.y counts the query heads, then the key heads, then the value heads. */
#include "cuda/head.cuh"

namespace {

__global__ void __launch_bounds__(WARP)
    prepare_heads(uint32_t *halt, attention_layer l, const token_position *positions, float *q, const float *k,
                  const float *v) {
    if (is_halted(halt)) return;
    float *head = shared_memory<head_memory>();
    size_t token = blockIdx.x;
    token_position where = positions[token];

    bool is_query = blockIdx.y < l.head_count, is_value = blockIdx.y >= l.head_count + l.kv_head_count;
    uint32_t kv_head = (blockIdx.y - l.head_count) % l.kv_head_count;
    size_t query_at = (token * l.head_count + blockIdx.y) * l.head_width * (l.is_gated ? 2 : 1);
    const float *from =
        is_query ? q + query_at : (is_value ? v : k) + (token * l.kv_head_count + kv_head) * l.head_width;
    const float *weight = is_query ? l.q_norm : is_value ? nullptr : l.k_norm;
    read_head(head, from, l, is_value ? l.normalises_values : weight != nullptr, weight);
    if (!is_value) rotate(head, l, where.position);

    if (is_query) {
        bool is_broken = has_broken_choice(&l.choice, token, where.position);
        for (uint32_t i = threadIdx.x; i < l.head_width; i += WARP) q[query_at + i] = is_broken ? NAN : head[i];
        return;
    }
    size_t row = static_cast<size_t>(where.sequence) * l.kv.capacity + where.position % l.kv.capacity;
    uint8_t *cache = is_value ? l.kv.values : l.kv.keys;
    kv_formats::choose(is_value ? l.kv.value_format : l.kv.key_format, [&](auto format) {
        encode_head<decltype(format)>(cache, row * l.kv_head_count + kv_head, head, l.head_width);
    });
}

} // namespace

void cuda_prepare_attention(const op_batch *batch, const attention_layer *l, float *q, const float *k, const float *v) {
    uint32_t heads = l->head_count + (k ? 2 * l->kv_head_count : 0);
    launch(batch, "attention", prepare_heads, {{batch->token_count, heads}, WARP, sizeof(head_memory)}, *l,
           batch->positions, q, k, v);
}
