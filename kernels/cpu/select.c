/* The best logits of each token. Nearly all lie below the last one kept, and are passed over a stretch at a time. */
#include "cpu/kernels.h"

enum { STRETCH_LOGITS = 16 };

typedef struct {
    uint64_t keys[CANDIDATE_COUNT]; /* best first; 0 is below every key */
    float bar;                      /* a logit below it cannot enter */
} ranking;

static void enter(ranking *r, float logit, uint32_t id) {
    uint64_t key = ranking_key(logit, id);
    for (uint64_t *kept = r->keys; kept < r->keys + CANDIDATE_COUNT; kept++) {
        uint64_t lower = MIN(*kept, key);
        *kept = MAX(*kept, key);
        key = lower;
    }
    if (r->keys[CANDIDATE_COUNT - 1]) r->bar = ranked_value(r->keys[CANDIDATE_COUNT - 1]);
}

/* A logit that is not finite may always enter. */
static bool may_enter(float logit, float bar) {
    return !(unless_broken(logit, logit) < bar);
}

/* With no branch, so that the compiler makes it vector code. */
static bool may_any_enter(const float *stretch, float bar) {
    int count = 0;
    for (int i = 0; i < STRETCH_LOGITS; i++) count += may_enter(stretch[i], bar);
    return count > 0;
}

static void offer_range(ranking *r, const float *logits, uint32_t first, uint32_t end) {
    for (; first < end; first += STRETCH_LOGITS) {
        if (first + STRETCH_LOGITS <= end && !may_any_enter(logits + first, r->bar)) continue;
        for (uint32_t id = first; id < MIN(first + STRETCH_LOGITS, end); id++) {
            if (may_enter(logits[id], r->bar)) enter(r, checked_logit(logits[id]), id);
        }
    }
}

static void select_task(const void *argument, uint32_t token) {
    const select_args *args = argument;
    const float *logits = args->logits + (size_t)token * args->vocabulary;
    const adjustment_list *list = &args->lists[token];
    ranking r = {.bar = -INFINITY};
    for (uint32_t i = 0, id = 0; id < args->vocabulary; i++, id++) {
        uint32_t end = i < list->count ? MIN(list->items[i].token, args->vocabulary) : args->vocabulary;
        offer_range(&r, logits, id, end);
        id = end;
        if (id == args->vocabulary) break;
        const logit_adjustment *a = &list->items[i];
        enter(&r, checked_adjusted_logit(logits[id], a->bias, a->repeat, a->subtract), id);
    }
    for (size_t i = 0; i < CANDIDATE_COUNT; i++) {
        args->out[(size_t)token * CANDIDATE_COUNT + i] =
            (candidate){.token = ranked_index(r.keys[i]), .logit = ranked_value(r.keys[i])};
    }
}

void vector_select(const op_batch *batch, const select_args *a) {
    const cpu_context *c = batch->context;
    thread_pool_run(c->workers, select_task, a, batch->token_count);
}
