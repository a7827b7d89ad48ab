/* The router's top-k. Ranking keys are distinct, so a key's place in the order is the count of larger keys, which
 * threads find side by side with no sorting network. */
#pragma once

#include "cuda/kernel.cuh"

DEVICE uint32_t rank_among(uint64_t key, const uint64_t *keys, uint32_t count) {
    uint32_t rank = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < count; i++) rank += keys[i] > key;
    return rank;
}

struct route_memory {
    uint64_t keys[MOST_EXPERTS];
    float best[MOST_TOP_K];
};
static_assert(MOST_EXPERTS <= MOST_BLOCK_THREADS, "a thread for each expert");

/* A block for each token. */
DEVICE void route_token(const route_args &a) {
    auto &memory = shared_memory<route_memory>();
    size_t token = blockIdx.x;
    uint32_t expert = threadIdx.x;
    bool is_expert = expert < a.expert_count;
    uint64_t key = 0;
    if (is_expert)
        key = memory.keys[expert] = ranking_key(checked_logit(a.logits[token * a.expert_count + expert]), expert);
    sync_block();
    uint32_t rank = is_expert ? rank_among(key, memory.keys, a.expert_count) : a.top_k;
    if (rank < a.top_k) memory.best[rank] = ranked_value(key);
    sync_block();
    if (rank >= a.top_k) return;

    float total = 0;
    for (uint32_t k = 0; k < a.top_k; k++) total += arith_exp(memory.best[k] - memory.best[0]);
    float weight = arith_exp(memory.best[rank] - memory.best[0]) / total;
    a.ids[token * a.top_k + rank] = expert;
    a.weights[token * a.top_k + rank] = weight * (a.expert_scales ? a.expert_scales[expert] : 1.0f);
}
