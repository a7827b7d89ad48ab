/* The memory is every pool's front, then every pool's back, then the spare bytes. Prefill borrows its end. */
#include "experts/slots/slots.h"

#include "experts/policy/cache.h"

#include <stdlib.h>

/* The start of a long span would drown out its end, which says more about the answer. */
enum { REMEMBERED_TOKENS = 2048 };

/* Slots 0 to landing_slots lie in the front, and the others in the back. Any of them may be in the ring, since an
 * admission swaps a landing slot for the victim's. The policy's item is expert * layer_count + the index in `layers`.
 */
typedef struct {
    pool_size size;
    cache *policy;
    uint8_t *front, *back;
    uint32_t layers[MOST_LAYERS];
    uint32_t ring_slots[MOST_LANDING_SLOTS];
    uint32_t first_lent_slot;
} slot_pool;

struct slots {
    const catalog *catalog;
    experts_stats *stats;
    address_table cached;
    table_changes changes;
    uint32_t change_count;
    bool *is_changed; /* [layer][expert]: whether `changes` lists it */

    uint8_t *memory_end;
    uint64_t lendable_bytes;
    uint8_t pool_of[MOST_LAYERS], index_in_pool[MOST_LAYERS];
    uint32_t pool_count;
    slot_pool pools[];
};

static uint32_t slot_count(const slot_pool *p) {
    return p->size.landing_slots + p->size.cache_slots;
}

static uint8_t *slot_address(const slot_pool *p, uint32_t slot) {
    uint32_t front_count = p->size.landing_slots;
    if (slot < front_count) return p->front + slot * p->size.slot_bytes;
    return p->back + (slot - front_count) * p->size.slot_bytes;
}

static bool set_up_pool(slots *s, uint32_t pool, error *err) {
    const catalog *c = s->catalog;
    slot_pool *p = &s->pools[pool];
    p->first_lent_slot = slot_count(p);
    p->policy = cache_create(p->size.layer_count * c->expert_count, slot_count(p), err);
    if (!p->policy) return false;
    for (uint32_t slot = 0; slot < p->size.landing_slots; slot++) {
        p->ring_slots[slot] = slot;
        cache_reserve_slot(p->policy, slot);
    }
    uint32_t count = 0;
    for (uint32_t layer = 0; layer < c->layer_count; layer++) {
        if (c->layers[layer].layout.bytes != p->size.slot_bytes) continue;
        s->pool_of[layer] = (uint8_t)pool;
        s->index_in_pool[layer] = (uint8_t)count;
        p->layers[count++] = layer;
    }
    return true;
}

slots *slots_create(const experts_config *config, uint8_t *memory, address_table cached, table_changes changes,
                    experts_stats *stats, error *err) {
    slots *s = alloc_zeroed(sizeof *s + config->pool_count * sizeof *s->pools, err);
    if (!s) return NULL;
    experts_sizes sizes = experts_measure(config);
    uint8_t *front = memory, *back = memory + sizes.landing_bytes;
    s->catalog = config->catalog;
    s->stats = stats;
    s->cached = cached;
    s->changes = changes;
    s->lendable_bytes = sizes.cache_bytes + config->spare_bytes;
    s->memory_end = back + s->lendable_bytes;
    s->is_changed = alloc_array((size_t)s->catalog->layer_count * s->catalog->expert_count, sizeof(bool), err);
    if (!s->is_changed) {
        slots_destroy(s);
        return NULL;
    }
    s->pool_count = config->pool_count;
    for (uint32_t pool = 0; pool < s->pool_count; pool++) {
        pool_size size = config->pools[pool];
        s->pools[pool] = (slot_pool){.size = size, .front = front, .back = back};
        front += size.landing_slots * size.slot_bytes;
        back += size.cache_slots * size.slot_bytes;
        if (!set_up_pool(s, pool, err)) {
            slots_destroy(s);
            return NULL;
        }
    }
    return s;
}

void slots_destroy(slots *s) {
    if (!s) return;
    for (uint32_t pool = 0; pool < s->pool_count; pool++) cache_destroy(s->pools[pool].policy);
    free(s->is_changed);
    free(s);
}

uint32_t slots_pool_count(const slots *s) {
    return s->pool_count;
}

uint32_t slots_pool_of(const slots *s, uint32_t layer) {
    return s->pool_of[layer];
}

static slot_pool *pool_for(slots *s, expert_id id) {
    return &s->pools[s->pool_of[id.layer]];
}

static uint32_t item_of(const slots *s, expert_id id) {
    return id.expert * s->pools[s->pool_of[id.layer]].size.layer_count + s->index_in_pool[id.layer];
}

static expert_id id_of(const slot_pool *p, uint32_t item) {
    return (expert_id){.layer = p->layers[item % p->size.layer_count], .expert = item / p->size.layer_count};
}

/* ---- The table. */

static uint32_t table_index(const slots *s, expert_id id) {
    return id.layer * s->catalog->expert_count + id.expert;
}

const uint8_t *const *slots_cached(const slots *s, uint32_t layer) {
    return s->cached.host + (size_t)layer * s->catalog->expert_count;
}

const uint8_t *const *slots_cached_on_device(const slots *s, uint32_t layer) {
    return s->cached.device + (size_t)layer * s->catalog->expert_count;
}

void slots_stage_changes(slots *s) {
    if (!s->changes.table) return;
    *s->changes.count = s->change_count;
    for (uint32_t i = 0; i < s->change_count; i++) s->changes.addresses[i] = s->cached.host[s->changes.indices[i]];
}

void slots_clear_changes(slots *s) {
    for (uint32_t i = 0; i < s->change_count; i++) s->is_changed[s->changes.indices[i]] = false;
    s->change_count = 0;
}

static void set_address(slots *s, expert_id id, const uint8_t *address) {
    uint32_t index = table_index(s, id);
    s->cached.host[index] = address;
    if (s->is_changed[index]) return;
    s->is_changed[index] = true;
    s->changes.indices[s->change_count++] = index;
}

static void publish(slots *s, slot_pool *p, uint32_t slot, uint32_t item) {
    cache_publish(p->policy, slot, item);
    set_address(s, id_of(p, item), slot_address(p, slot));
}

/* `item` is CACHE_NONE for a slot that was empty. */
static void note_eviction(slots *s, const slot_pool *p, uint32_t item) {
    if (item == CACHE_NONE) return;
    set_address(s, id_of(p, item), NULL);
    s->stats->evicted++;
}

static uint32_t reserve_victim(slots *s, slot_pool *p) {
    uint32_t evicted;
    uint32_t slot = cache_reserve(p->policy, &evicted);
    note_eviction(s, p, evicted);
    return slot;
}

/* ---- What the policy is told. */

void slots_age(slots *s, uint32_t tokens) {
    for (uint32_t pool = 0; pool < s->pool_count; pool++) cache_age(s->pools[pool].policy, tokens);
}

void slots_rank_victims(slots *s) {
    for (uint32_t pool = 0; pool < s->pool_count; pool++) cache_rank_victims(s->pools[pool].policy);
}

void slots_note_use(slots *s, expert_id id, uint32_t tokens_ago) {
    if (!s->pool_count || tokens_ago >= REMEMBERED_TOKENS) return;
    cache_note_use(pool_for(s, id)->policy, item_of(s, id), tokens_ago);
}

void slots_expect_uses(slots *s, expert_id id, uint64_t uses, uint64_t tokens) {
    cache_expect_uses(pool_for(s, id)->policy, item_of(s, id), uses, tokens);
}

/* ---- The landing rings. */

static uint8_t *landing_address(const slot_pool *p, uint32_t index) {
    return slot_address(p, p->ring_slots[index % p->size.landing_slots]);
}

uint32_t slots_landing_count(const slots *s, uint32_t layer) {
    return s->pool_count ? s->pools[s->pool_of[layer]].size.landing_slots : 0;
}

uint8_t *slots_landing(const slots *s, uint32_t layer, uint32_t index) {
    return landing_address(&s->pools[s->pool_of[layer]], index);
}

uint8_t *slots_scratch(const slots *s, uint32_t index) {
    for (const slot_pool *p = s->pools; p < s->pools + s->pool_count; p++) {
        if (p->size.slot_bytes == s->catalog->largest_expert_bytes) return landing_address(p, index);
    }
    return NULL;
}

void slots_list_ring(const slots *s, uint32_t pool, landing_ring *ring) {
    const slot_pool *p = &s->pools[pool];
    ring->slot_count = p->size.landing_slots;
    ring->next = 0;
    for (uint32_t at = 0; at < ring->slot_count; at++) {
        ring->owners[at] = NO_EXPERT;
        ring->slots[at] = landing_address(p, at);
    }
}

/* A miss that has landed costs nothing more to keep. A prediction that went unused is not among the misses. */
static void admit_from_ring(slots *s, slot_pool *p, const landing_ring *ring) {
    uint32_t missed[MOST_LAYERS * MOST_TOP_K];
    uint32_t count = cache_list_absent(p->policy, false, missed, COUNT_OF(missed));
    for (uint32_t i = 0; i < count; i++) {
        uint32_t at = 0, owner = table_index(s, id_of(p, missed[i]));
        while (at < p->size.landing_slots && ring->owners[at] != owner) at++;
        if (at == p->size.landing_slots) continue;
        uint32_t freed = reserve_victim(s, p);
        if (freed == CACHE_NONE) return;
        publish(s, p, p->ring_slots[at], missed[i]);
        p->ring_slots[at] = freed;
    }
}

void slots_admit_landed(slots *s, const landing_ring *rings) {
    for (uint32_t pool = 0; pool < s->pool_count; pool++) {
        if (s->pools[pool].size.cache_slots) admit_from_ring(s, &s->pools[pool], &rings[pool]);
    }
}

/* ---- Fills. */

uint32_t slots_list_wanted(slots *s, uint32_t pool, fill_target target, expert_id *ids, uint32_t most) {
    slot_pool *p = &s->pools[pool];
    uint32_t empty_count = cache_empty_count(p->policy), room = empty_count;
    if (target == FOR_VICTIMS) room = empty_count ? 0 : p->size.cache_slots;
    if (!room || !most) return 0;
    uint32_t items[MOST_FILLS];
    uint32_t count = cache_list_absent(p->policy, target == FOR_EMPTY_SLOTS, items, MIN(most, room));
    for (uint32_t i = 0; i < count; i++) ids[i] = id_of(p, items[i]);
    return count;
}

static bool is_cached(const slots *s, expert_id id) {
    return s->cached.host[table_index(s, id)] != NULL;
}

bool slots_is_worth_copying(slots *s, expert_id id) {
    return !is_cached(s, id) && cache_is_worth_copying(pool_for(s, id)->policy, item_of(s, id));
}

slot_claim slots_claim(slots *s, expert_id id) {
    slot_pool *p = pool_for(s, id);
    uint32_t slot = reserve_victim(s, p);
    return (slot_claim){.id = id, .slot = slot, .address = slot_address(p, slot)};
}

void slots_publish(slots *s, slot_claim claim) {
    if (is_cached(s, claim.id)) { /* a step has landed it meanwhile */
        slots_abandon(s, claim);
    } else {
        publish(s, pool_for(s, claim.id), claim.slot, item_of(s, claim.id));
    }
}

void slots_abandon(slots *s, slot_claim claim) {
    cache_release(pool_for(s, claim.id)->policy, claim.slot);
}

/* ---- Lending. */

uint64_t slots_lendable_bytes(const slots *s) {
    return s->lendable_bytes;
}

static void lend_from_pool(slots *s, slot_pool *p, const uint8_t *from) {
    while (p->first_lent_slot > p->size.landing_slots) {
        uint32_t last = p->first_lent_slot - 1;
        if (slot_address(p, last) + p->size.slot_bytes <= from) break;
        note_eviction(s, p, cache_reserve_slot(p->policy, last));
        p->first_lent_slot = last;
    }
    for (uint32_t at = 0; at < p->size.landing_slots; at++) {
        if (p->ring_slots[at] >= p->first_lent_slot) p->ring_slots[at] = reserve_victim(s, p);
    }
}

uint8_t *slots_lend(slots *s, uint64_t bytes) {
    uint8_t *from = s->memory_end - bytes;
    for (uint32_t pool = 0; pool < s->pool_count; pool++) lend_from_pool(s, &s->pools[pool], from);
    return from;
}

void slots_reclaim(slots *s) {
    for (slot_pool *p = s->pools; p < s->pools + s->pool_count; p++) {
        for (uint32_t slot = p->first_lent_slot; slot < slot_count(p); slot++) cache_release(p->policy, slot);
        p->first_lent_slot = slot_count(p);
    }
}
