#include "trace/trace.h"

#include "experts/policy/cache.h"

#include <stdlib.h>

/* LRU keeps its residents in a ring of these, one for each item. An extra link after the last item's is the ring's
 * head. */
typedef struct {
    uint32_t older, newer;
    bool is_resident;
} lru_link;

typedef struct {
    uint32_t item_count, slot_count, use_count;
    lru_link *links;
    uint32_t resident_count;
    cache *policy;
    uint32_t *misses;
} replay;

static void lru_remove(replay *r, uint32_t item) {
    lru_link *link = &r->links[item];
    r->links[link->older].newer = link->newer;
    r->links[link->newer].older = link->older;
    link->is_resident = false;
    r->resident_count--;
}

static void lru_step(replay *r, const uint32_t *items, replay_counts *counts) {
    lru_link *head = &r->links[r->item_count];
    for (const uint32_t *item = items; item < items + r->use_count; item++) {
        bool is_hit = r->links[*item].is_resident;
        counts->hits += is_hit;
        counts->copies += !is_hit;
        if (is_hit) lru_remove(r, *item);
        r->links[*item] = (lru_link){.older = head->older, .newer = r->item_count, .is_resident = true};
        r->links[head->older].newer = *item;
        head->older = *item;
        r->resident_count++;
        if (r->resident_count > r->slot_count) lru_remove(r, head->newer);
    }
}

/* Calls the policy as the engine does: the victims are ranked beside the step, before its uses are known. Every copy is
 * taken to finish before the next step. */
static void policy_step(replay *r, const uint32_t *items, bool must_earn, replay_counts *counts) {
    cache_age(r->policy, 1);
    cache_rank_victims(r->policy);
    for (const uint32_t *item = items; item < items + r->use_count; item++) {
        counts->hits += cache_slot_of(r->policy, *item) != CACHE_NONE;
        cache_note_use(r->policy, *item, 0);
    }
    uint32_t miss_count = cache_list_absent(r->policy, false, r->misses, r->use_count);
    if (!must_earn) counts->copies += miss_count;
    for (uint32_t i = 0; i < miss_count; i++) {
        if (must_earn && !cache_is_worth_copying(r->policy, r->misses[i])) break;
        uint32_t evicted;
        uint32_t slot = cache_reserve(r->policy, &evicted);
        if (slot == CACHE_NONE) break;
        cache_publish(r->policy, slot, r->misses[i]);
        if (must_earn) counts->copies++;
    }
}

bool trace_replay(const trace *t, replay_policy policy, uint32_t slot_count, replay_counts *counts, error *err) {
    replay r = {
        .item_count = t->layer_count * t->expert_count,
        .slot_count = slot_count,
        .use_count = t->layer_count * t->top_k,
    };
    r.links = alloc_array(r.item_count + 1, sizeof *r.links, err);
    r.misses = alloc_array(r.use_count, sizeof *r.misses, err);
    r.policy = cache_create(r.item_count, slot_count, err);
    bool ok = r.links && r.misses && r.policy;
    if (ok) r.links[r.item_count] = (lru_link){.older = r.item_count, .newer = r.item_count};

    *counts = (replay_counts){0};
    for (uint32_t token = 0; ok && token < t->token_count; token++) {
        if (token == t->token_count / 3) *counts = (replay_counts){0};
        const uint32_t *items = t->items + (size_t)token * r.use_count;
        counts->uses += r.use_count;
        if (policy == REPLAY_LRU) {
            lru_step(&r, items, counts);
        } else {
            policy_step(&r, items, policy == REPLAY_EARNED, counts);
        }
    }
    cache_destroy(r.policy);
    free(r.misses);
    free(r.links);
    return ok;
}
