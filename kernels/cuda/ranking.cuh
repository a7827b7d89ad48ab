/* The router's top-k. Ranking keys are distinct, so a key's rank is the count of larger keys, which threads
 * find side by side with no sorting network. */
#pragma once

#include "cuda/kernel.cuh"

DEVICE uint32_t rank_among(uint64_t key, const uint64_t *keys, uint32_t count) {
    uint32_t rank = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < count; i++) rank += keys[i] > key;
    return rank;
}

struct route_memory {
    uint64_t keys[MOST_EXPERTS], group_keys[MOST_EXPERT_GROUPS];
    float scores[MOST_EXPERTS];
    float chosen[MOST_TOP_K]; /* logits or scores, by rank */
};
static_assert(MOST_EXPERTS <= MOST_BLOCK_THREADS, "a thread for each expert");

/* The whole block makes these calls. A thread owns the expert of its number, if there is one. */

DEVICE float score_expert(const route_args &a, const float *logits, route_memory &memory) {
    bool is_expert = threadIdx.x < a.expert_count;
    float logit = is_expert ? logits[threadIdx.x] : 0.0f;
    if (a.rule.gating != GATING_SOFTMAX) return gating_score(a.rule.gating, logit, 0.0f);

    float peak = -FLT_MAX, total = 0;
    for (uint32_t e = 0; e < a.expert_count; e++) peak = fmaxf(peak, logits[e]);
    float score = gating_score(GATING_SOFTMAX, logit, peak);
    if (is_expert) memory.scores[threadIdx.x] = score;
    sync_block();
    for (uint32_t e = 0; e < a.expert_count; e++) total += memory.scores[e];
    return score / total;
}

/* Returns the thread's key, which is 0 outside the best groups, and leaves the same in memory.keys. */
DEVICE uint64_t keep_best_groups(const route_args &a, uint64_t key, route_memory &memory) {
    uint32_t group_count = a.rule.group_count, group_size = a.expert_count / group_count;
    if (threadIdx.x < group_count) memory.group_keys[threadIdx.x] = group_key(memory.keys, group_size, threadIdx.x);
    sync_block();
    if (key &&
        rank_among(memory.group_keys[threadIdx.x / group_size], memory.group_keys, group_count) >= a.rule.groups_used) {
        key = 0;
        memory.keys[threadIdx.x] = 0;
    }
    sync_block();
    return key;
}

/* A block for each token. */
DEVICE void route_token(const route_args &a) {
    auto &memory = shared_memory<route_memory>();
    size_t token = blockIdx.x;
    uint32_t expert = threadIdx.x;
    const float *logits = a.logits + token * a.expert_count;
    bool ranks_logits = is_softmax_of_top_k(&a.rule);
    float score = ranks_logits ? 0.0f : score_expert(a, logits, memory);
    uint64_t key = 0;
    if (expert < a.expert_count) {
        key = ranks_logits ? ranking_key(checked_logit(logits[expert]), expert) : expert_key(&a.rule, score, expert);
        memory.keys[expert] = key;
    }
    sync_block();
    if (a.rule.group_count) key = keep_best_groups(a, key, memory);
    uint32_t rank = key ? rank_among(key, memory.keys, a.expert_count) : a.top_k;
    if (rank < a.top_k) memory.chosen[rank] = ranks_logits ? ranked_value(key) : chosen_score(score, key);
    sync_block();
    if (rank >= a.top_k) return;

    auto score_at = [&](uint32_t k) {
        return ranks_logits ? arith_exp(memory.chosen[k] - memory.chosen[0]) : memory.chosen[k];
    };
    float total = 0;
    for (uint32_t k = 0; k < a.top_k; k++) total += score_at(k);
    a.ids[token * a.top_k + rank] = expert;
    a.weights[token * a.top_k + rank] = routing_weight(&a.rule, score_at(rank), total, expert);
}
