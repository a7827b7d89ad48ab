/* Carries out the policy's decisions, between steps. The table of cached experts lists only finished copies, and a slot
 * leaves it before anything overwrites the slot. The arena is every pool's front, then every pool's back, then the
 * spare bytes; a prompt borrows its end. */
#include "experts/internal.h"

/* The start of a long span would drown out its end, which says more about the answer. */
enum { REMEMBERED_TOKENS = 2048 };

uint8_t *slot_address(const slot_pool *p, uint32_t slot) {
    uint32_t front_count = p->size.landing_slots;
    return slot < front_count ? p->front + slot * p->size.slot_bytes
                              : p->back + (slot - front_count) * p->size.slot_bytes;
}

static uint32_t slot_count(const slot_pool *p) {
    return p->size.landing_slots + p->size.cache_slots;
}

bool create_pools(experts *x, uint8_t *memory, error *err) {
    uint8_t *back = memory + experts_measure(&x->config).landing_bytes;
    for (uint32_t i = 0; i < x->config.pool_count; i++) {
        slot_pool *p = &x->pools[i];
        *p = (slot_pool){.size = x->config.pools[i], .front = memory, .back = back};
        memory += p->size.landing_slots * p->size.slot_bytes;
        back += p->size.cache_slots * p->size.slot_bytes;
        p->first_lent_slot = slot_count(p);
        if (!(p->policy = cache_create(p->size.layer_count * x->catalog->expert_count, slot_count(p), err)))
            return false;
        for (uint32_t slot = 0; slot < p->size.landing_slots; slot++)
            cache_reserve_slot(p->policy, p->ring_slots[slot] = slot);

        for (uint32_t layer = 0, place = 0; layer < x->catalog->layer_count; layer++) {
            if (x->catalog->layers[layer].layout.bytes != p->size.slot_bytes) continue;
            x->pool_of[layer] = (uint8_t)i;
            x->index_in_pool[layer] = (uint8_t)place;
            p->layers[place++] = layer;
        }
    }
    return true;
}

static uint32_t item_layer(const slot_pool *p, uint32_t item) {
    return p->layers[item % p->size.layer_count];
}

static uint32_t item_expert(const slot_pool *p, uint32_t item) {
    return item / p->size.layer_count;
}

static uint32_t table_index(const experts *x, const slot_pool *p, uint32_t item) {
    return item_layer(p, item) * x->catalog->expert_count + item_expert(p, item);
}

static void set_cached(experts *x, const slot_pool *p, uint32_t item, const uint8_t *address) {
    if (item == CACHE_NONE) return;
    x->pinned.tables.cached[table_index(x, p, item)] = address;
    x->is_cached_table_stale = true;
    x->stats.evicted += !address;
}

static void publish(experts *x, slot_pool *p, uint32_t slot, uint32_t item) {
    cache_publish(p->policy, slot, item);
    set_cached(x, p, item, slot_address(p, slot));
}

static uint32_t evict(experts *x, slot_pool *p) {
    uint32_t evicted, slot = cache_reserve(p->policy, &evicted);
    set_cached(x, p, evicted, NULL);
    return slot;
}

void upload_cached_table(experts *x) {
    if (!x->is_cached_table_stale) return;
    x->is_cached_table_stale = false;
    x->backend->copy(x->backend, QUEUE_MAIN, x->device.cached, x->pinned.tables.cached,
                     sizeof(uint8_t *) * x->catalog->layer_count * x->catalog->expert_count);
}

static uint32_t item_of(const experts *x, uint32_t layer, uint32_t expert) {
    return expert * x->pools[x->pool_of[layer]].size.layer_count + x->index_in_pool[layer];
}

void note_use(experts *x, uint32_t layer, uint32_t expert, uint32_t tokens_ago) {
    x->uses[layer * x->catalog->expert_count + expert].uses++;
    x->has_unsaved_uses = true;
    if (x->config.reads_in_place || tokens_ago >= REMEMBERED_TOKENS) return;
    cache_note_use(x->pools[x->pool_of[layer]].policy, item_of(x, layer, expert), tokens_ago);
}

void expect_uses(experts *x, uint32_t layer, uint32_t expert, uint64_t uses, uint64_t tokens) {
    cache_expect_uses(x->pools[x->pool_of[layer]].policy, item_of(x, layer, expert), uses, tokens);
}

void age_counts(experts *x, uint32_t tokens) {
    for (uint32_t i = 0; i < x->config.pool_count; i++) cache_age(x->pools[i].policy, tokens);
}

/* A miss that has landed costs nothing more to keep. A prediction that went unused is not listed. */
void admit_landed(experts *x) {
    for (uint32_t i = 0; i < x->config.pool_count; i++) {
        slot_pool *p = &x->pools[i];
        const uint32_t *owners = x->pinned.tables.rings[i].owners;
        uint32_t missed[MOST_LAYERS * MOST_TOP_K];
        uint32_t count = p->size.cache_slots ? cache_list_absent(p->policy, false, missed, COUNT_OF(missed)) : 0;
        for (uint32_t m = 0; m < count; m++) {
            uint32_t at = 0, owner = table_index(x, p, missed[m]);
            while (at < p->size.landing_slots && owners[at] != owner) at++;
            if (at == p->size.landing_slots) continue;
            uint32_t freed = evict(x, p);
            if (freed == CACHE_NONE) break;
            publish(x, p, p->ring_slots[at], missed[m]);
            p->ring_slots[at] = freed;
        }
    }
}

/* Empty slots take the best absent experts. A full cache takes only a recent miss that has earned its copy. */
static uint32_t list_candidates(slot_pool *p, bool may_evict, uint32_t *items, uint32_t most) {
    uint32_t empty_count = cache_empty_count(p->policy);
    most = MIN(most, empty_count ? empty_count : may_evict ? p->size.cache_slots : 0);
    return most ? cache_list_absent(p->policy, empty_count > 0, items, most) : 0;
}

static void add_fill(experts *x, slot_pool *p, uint32_t slot, uint32_t item) {
    x->fills[x->fill_count++] = (pending_fill){p, slot, item};
    x->stats.filled++;
    x->stats.link_bytes += p->size.slot_bytes;
}

static bool is_being_filled(const experts *x, const slot_pool *p, uint32_t item) {
    for (const pending_fill *f = x->fills; f < x->fills + x->fill_count; f++) {
        if (f->pool == p && f->item == item) return true;
    }
    return false;
}

/* A fetch takes many steps, so the victim is chosen, and serves, until the bytes are here. */
static bool fill_from_fetcher(experts *x, bool may_evict, error *err) {
    if (!fetcher_recycle(x->fetcher, err)) return false;
    for (fetched_expert got; fetcher_take(x->fetcher, &got);) {
        slot_pool *p = &x->pools[x->pool_of[got.layer]];
        uint32_t item = item_of(x, got.layer, got.expert);
        if (cache_slot_of(p->policy, item) != CACHE_NONE || !cache_is_worth_copying(p->policy, item)) continue;
        uint32_t slot = evict(x, p);
        x->backend->copy(x->backend, QUEUE_FILL, slot_address(p, slot), got.staging, p->size.slot_bytes);
        add_fill(x, p, slot, item);
    }
    for (slot_pool *p = x->pools; p < x->pools + x->config.pool_count; p++) {
        uint32_t items[MOST_FILLS], count = list_candidates(p, may_evict, items, MOST_FILLS);
        for (uint32_t i = 0; i < count && cache_is_worth_copying(p->policy, items[i]); i++) {
            if (is_being_filled(x, p, items[i])) continue;
            if (!fetcher_order(x->fetcher, item_layer(p, items[i]), item_expert(p, items[i]))) break;
        }
    }
    return true;
}

/* Only when no earlier fill is pending. */
bool start_fills(experts *x, bool may_evict, error *err) {
    if (x->fetcher) return fill_from_fetcher(x, may_evict, err);
    uint32_t staged = 0;
    for (slot_pool *p = x->pools; p < x->pools + x->config.pool_count; p++) {
        uint32_t items[MOST_FILLS], count = list_candidates(p, may_evict, items, MOST_FILLS - x->fill_count);
        for (uint32_t i = 0; i < count && cache_is_worth_copying(p->policy, items[i]); i++) {
            uint32_t layer = item_layer(p, items[i]), expert = item_expert(p, items[i]);
            /* Staging one more would wait for the queue, and hold up the next step. */
            if (!is_pinned(x, layer, expert) && staged == transfer_slot_count(&x->config)) break;
            uint32_t slot = evict(x, p);
            if (!queue_expert_copy(x, QUEUE_FILL, layer, expert, slot_address(p, slot), &staged, err)) {
                cache_release(p->policy, slot);
                return false;
            }
            add_fill(x, p, slot, items[i]);
        }
    }
    return true;
}

void publish_fills(experts *x) {
    for (const pending_fill *f = x->fills; f < x->fills + x->fill_count; f++) {
        bool has_landed_meanwhile = cache_slot_of(f->pool->policy, f->item) != CACHE_NONE;
        has_landed_meanwhile ? cache_release(f->pool->policy, f->slot) : publish(x, f->pool, f->slot, f->item);
    }
    x->fill_count = 0;
}

bool finish_fills(experts *x, error *err) {
    if (!x->backend->finish(x->backend, QUEUE_FILL, err)) return false;
    publish_fills(x);
    return true;
}

bool fill_cache(experts *x, error *err) {
    progress bar = progress_begin("filling the cache", experts_measure(&x->config).cache_bytes);
    while (bar.done_bytes < bar.total_bytes) {
        if (!start_fills(x, false, err) || !finish_fills(x, err)) return false;
        progress_add(&bar, x->stats.link_bytes);
        x->stats.link_bytes = x->stats.filled = 0;
    }
    return true;
}

static void lend_slots(experts *x, slot_pool *p, const uint8_t *from) {
    while (p->first_lent_slot > p->size.landing_slots &&
           slot_address(p, p->first_lent_slot - 1) + p->size.slot_bytes > from) {
        set_cached(x, p, cache_reserve_slot(p->policy, --p->first_lent_slot), NULL);
    }
    for (uint32_t at = 0; at < p->size.landing_slots; at++) {
        if (p->ring_slots[at] >= p->first_lent_slot) p->ring_slots[at] = evict(x, p);
    }
}

uint8_t *lend_arena_end(experts *x, uint64_t bytes) {
    uint8_t *from = x->arena_end - bytes;
    for (uint32_t i = 0; i < x->config.pool_count; i++) lend_slots(x, &x->pools[i], from);
    return from;
}

void reclaim_workspace(experts *x) {
    for (slot_pool *p = x->pools; p < x->pools + x->config.pool_count; p++) {
        while (p->first_lent_slot < slot_count(p)) cache_release(p->policy, p->first_lent_slot++);
    }
}
