/* Which of a ubatch's absent experts the daemon runs, by the miss paths and the cost model. */
#include "experts/prefill/internal.h"

#include <stdlib.h>
#include <string.h>

static void compute_first(ubatch_layer *u, uint32_t count) {
    memcpy(u->computed, u->absent, count * sizeof *u->absent);
    u->computed_count = count;
    u->absent_count -= count;
    memmove(u->absent, u->absent + count, u->absent_count * sizeof *u->absent);
}

/* An expert that the span can hold is copied once for all its ubatches. A layer that holds one goes on copying. */
static bool is_computing_faster(const prefill *p, const ubatch_layer *u) {
    if (u->held->count) return false;
    uint32_t layer = u->call->layer;
    uint64_t held_count = MIN(u->absent_count, p->span.room_bytes / u->call->catalog->layers[layer].layout.bytes);
    miss_work work = {
        .expert_count = u->absent_count,
        .copy_count = (double)(u->absent_count - held_count) + (double)held_count / span_ubatches_left(p),
    };
    for (uint32_t i = 0; i < u->absent_count; i++) work.row_count += u->use_counts[u->absent[i]];
    work.moved_rows = 2 * MIN(u->batch->token_count, work.row_count);
    return costs_computing_gain_ns(&p->parts.costs[layer], work) > 0;
}

static int by_use_count(const void *a, const void *b, void *use_counts) {
    uint32_t left = *(const uint32_t *)a, right = *(const uint32_t *)b;
    const uint32_t *counts = use_counts;
    if (counts[left] != counts[right]) return counts[left] < counts[right] ? -1 : 1;
    return (int)left - (int)right;
}

static void split_by_costs(const prefill *p, ubatch_layer *u) {
    qsort_r(u->absent, u->absent_count, sizeof *u->absent, by_use_count, u->use_counts);
    uint32_t row_counts[MOST_EXPERTS];
    for (uint32_t i = 0; i < u->absent_count; i++) row_counts[i] = u->use_counts[u->absent[i]];
    compute_first(u, costs_split(&p->parts.costs[u->call->layer], row_counts, u->absent_count, most_request_rows(p)));
}

void choose_computed(const prefill *p, ubatch_layer *u) {
    if (!u->absent_count) return;
    switch (p->parts.paths.absent) {
    case ABSENT_COPIED:
        break;
    case ABSENT_COMPUTED:
        compute_first(u, u->absent_count);
        break;
    case ABSENT_CHEAPER:
        if (is_computing_faster(p, u)) compute_first(u, u->absent_count);
        break;
    case ABSENT_SPLIT:
        /* Only where a copy serves no later ubatch, and no arithmetic hides it. */
        if (span_ubatches_left(p) == 1 && !p->span.may_run_ahead) split_by_costs(p, u);
        break;
    }
}
