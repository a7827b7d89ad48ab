/* Which of a ubatch's absent experts the daemon runs. A copy costs the same for any number of tokens, and the daemon's
 * time grows with them, so it gets the experts that have the fewest. */
#include "experts/internal.h"

#include <string.h>

static uint32_t absent_use_count(const prefill_layer *p) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < p->absent_count; i++) count += p->use_counts[p->absent[i]];
    return count;
}

static void compute_all(prefill_layer *p) {
    memcpy(p->computed + p->computed_count, p->absent, p->absent_count * sizeof *p->absent);
    p->computed_count += p->absent_count;
    p->absent_count = 0;
}

/* Both ways share one connection, so it is all or none. Once a layer holds an expert, it goes on copying. */
static bool is_computing_faster(const experts *x, const op_batch *batch, const held_layer *held,
                                const prefill_layer *p) {
    if (held->count) return false;
    uint64_t held_count = MIN(p->absent_count, x->span.room_bytes / x->catalog->layers[held->layer].layout.bytes);
    double fetch_count = (double)(p->absent_count - held_count) + (double)held_count / ubatches_left(x);
    return is_computing_a_ubatch_faster(x, held->layer, batch->token_count, p->absent_count, fetch_count,
                                        absent_use_count(p));
}

/* In the units of copy_share: an expert for one token takes the daemon copy_share, and a copy takes the rest. */
static double compute_time(const experts *x, uint32_t expert_count, uint32_t row_count) {
    return x->copy_share * (expert_count + (row_count - expert_count) * x->row_cost);
}

static double copy_time(const experts *x, uint32_t expert_count) {
    return (double)(COPY_SHARE_ALL - x->copy_share) * expert_count;
}

static uint32_t find_least_used(const prefill_layer *p) {
    uint32_t least = 0;
    for (uint32_t i = 1; i < p->absent_count; i++) {
        if (p->use_counts[p->absent[i]] < p->use_counts[p->absent[least]]) least = i;
    }
    return least;
}

/* So that the two paths end together. */
static void split_by_rates(const experts *x, prefill_layer *p) {
    double all_time = compute_time(x, p->absent_count, absent_use_count(p));
    for (uint32_t row_count = 0; p->absent_count;) {
        uint32_t *expert = &p->absent[find_least_used(p)];
        row_count += p->use_counts[*expert];
        if (row_count > most_request_rows(x)) break;
        if (compute_time(x, p->computed_count + 1, row_count) >= copy_time(x, p->absent_count)) break;
        p->computed[p->computed_count++] = *expert;
        *expert = p->absent[--p->absent_count];
    }
    if (all_time < copy_time(x, p->absent_count)) compute_all(p); /* in several requests, with no copies beside them */
}

void choose_computed(const experts *x, const op_batch *batch, const held_layer *held, prefill_layer *p) {
    if (!p->absent_count || x->config.miss == MISS_COPY) return;
    if (!experts_copy_in_prefill(&x->config) || (!x->host_experts.data && is_computing_faster(x, batch, held, p))) {
        compute_all(p);
    } else if (x->stats.pinned_bytes && ubatches_left(x) == 1 && !x->span.may_run_ahead) {
        split_by_rates(x, p); /* only where a copy serves no later ubatch, and no arithmetic hides it */
    }
}
