/* The two top-k ops: experts for a token, and candidates for the next one. */
#include "ref/ops.h"

void ref_offer(uint64_t *best, uint32_t count, uint64_t key) {
    if (key < best[count - 1]) return;
    uint32_t at = count - 1;
    for (; at && best[at - 1] < key; at--) best[at] = best[at - 1];
    best[at] = key;
}

void ref_route(const op_batch *batch, const route_args *a) {
    for (size_t t = 0; t < batch->token_count; t++) {
        uint64_t best[MOST_TOP_K] = {0};
        for (uint32_t e = 0; e < a->expert_count; e++)
            ref_offer(best, a->top_k, ranking_key(checked_logit(a->logits[t * a->expert_count + e]), e));

        float *weights = a->weights + t * a->top_k, total = 0;
        for (uint32_t k = 0; k < a->top_k; k++)
            total += weights[k] = arith_exp(ranked_value(best[k]) - ranked_value(best[0]));
        for (uint32_t k = 0; k < a->top_k; k++) {
            uint32_t id = a->ids[t * a->top_k + k] = ranked_index(best[k]);
            weights[k] = weights[k] / total * (a->expert_scales ? a->expert_scales[id] : 1.0f);
        }
    }
}

void ref_select(const op_batch *batch, candidate *out, const float *logits, uint32_t vocabulary,
                const adjustment_list *lists) {
    for (size_t t = 0; t < batch->token_count; t++) {
        uint64_t best[CANDIDATE_COUNT] = {0};
        const logit_adjustment *next = lists[t].items, *end = next + lists[t].count;
        for (uint32_t token = 0; token < vocabulary; token++) {
            float logit = checked_logit(logits[t * vocabulary + token]);
            if (next < end && next->token == token) {
                logit = checked_adjusted_logit(logit, next->bias, next->repeat, next->subtract);
                next++;
            }
            ref_offer(best, CANDIDATE_COUNT, ranking_key(logit, token));
        }
        for (int i = 0; i < CANDIDATE_COUNT; i++) *out++ = (candidate){ranked_index(best[i]), ranked_value(best[i])};
    }
}
