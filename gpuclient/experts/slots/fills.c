#include "experts/slots/fills.h"

#include <assert.h>
#include <stdlib.h>

typedef struct {
    slot_claim claim;
    const uint8_t *fetched; /* its bytes in the fetcher's staging, or NULL */
} fill;

struct fills {
    const catalog *catalog;
    backend *backend;
    slots *slots;
    source *source;
    host_experts *host_experts;
    experts_stats *stats;

    fill batch[MOST_FILLS];
    uint32_t count;
    bool is_unsent, may_evict; /* from begin_batch until the copies are queued */
};

fills *fills_create(const catalog *c, backend *b, slots *cache, source *from, host_experts *host, experts_stats *stats,
                    error *err) {
    fills *f = alloc_zeroed(sizeof *f, err);
    if (!f) return NULL;
    *f = (fills){.catalog = c, .backend = b, .slots = cache, .source = from, .host_experts = host, .stats = stats};
    return f;
}

static void abandon_from(fills *f, uint32_t first) {
    for (uint32_t i = first; i < f->count; i++) slots_abandon(f->slots, f->batch[i].claim);
    f->count = first;
}

void fills_destroy(fills *f) {
    if (!f) return;
    abandon_from(f, 0);
    free(f);
}

static uint64_t expert_bytes(const fills *f, expert_id id) {
    return f->catalog->layers[id.layer].layout.bytes;
}

static uint64_t batch_bytes(const fills *f) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < f->count; i++) bytes += expert_bytes(f, f->batch[i].claim.id);
    return bytes;
}

/* ---- Choosing a batch. */

static bool is_in_batch(const fills *f, expert_id id) {
    for (uint32_t i = 0; i < f->count; i++) {
        if (f->batch[i].claim.id.layer == id.layer && f->batch[i].claim.id.expert == id.expert) return true;
    }
    return false;
}

static bool needs_staging(const fills *f, expert_id id) {
    return !host_experts_address(f->host_experts, id.layer, id.expert);
}

/* A batch takes each staging slot once at most, since reusing one means a wait for the queue. */
static void claim_wanted(fills *f, fill_target target) {
    uint32_t staging_room = host_experts_staging_count(f->host_experts);
    for (uint32_t i = 0; i < f->count; i++) staging_room -= needs_staging(f, f->batch[i].claim.id);
    for (uint32_t pool = 0; pool < slots_pool_count(f->slots); pool++) {
        expert_id wanted[MOST_FILLS];
        uint32_t count = slots_list_wanted(f->slots, pool, target, wanted, MOST_FILLS - f->count);
        for (const expert_id *id = wanted; id < wanted + count && slots_is_worth_copying(f->slots, *id); id++) {
            if (needs_staging(f, *id) && !staging_room) break;
            staging_room -= needs_staging(f, *id);
            f->batch[f->count++] = (fill){.claim = slots_claim(f->slots, *id)};
        }
    }
}

/* A fetch takes many steps, so the victim is chosen only when the bytes are here, and serves until then. */
static void claim_fetched(fills *f, fetcher *from) {
    fetched_expert arrived;
    while (fetcher_take(from, &arrived)) {
        expert_id id = {arrived.layer, arrived.expert};
        if (!slots_is_worth_copying(f->slots, id)) continue;
        f->batch[f->count++] = (fill){.claim = slots_claim(f->slots, id), .fetched = arrived.staging};
    }
}

static void order_wanted(fills *f, fetcher *from, fill_target target) {
    for (uint32_t pool = 0; pool < slots_pool_count(f->slots); pool++) {
        expert_id wanted[MOST_FILLS];
        uint32_t count = slots_list_wanted(f->slots, pool, target, wanted, MOST_FILLS);
        for (const expert_id *id = wanted; id < wanted + count && slots_is_worth_copying(f->slots, *id); id++) {
            if (is_in_batch(f, *id)) continue;
            if (!fetcher_order(from, id->layer, id->expert)) break;
        }
    }
}

/* Makes the claims that may evict. */
static bool begin_batch(fills *f, bool may_evict, error *err) {
    fetcher *background = source_fetcher(f->source);
    if (background) {
        if (!fetcher_recycle(background, err)) return false;
        claim_fetched(f, background);
    } else if (may_evict) {
        claim_wanted(f, FOR_VICTIMS);
    }
    f->is_unsent = true;
    f->may_evict = may_evict;
    return true;
}

static void complete_batch(fills *f) {
    fetcher *background = source_fetcher(f->source);
    if (background) {
        order_wanted(f, background, FOR_EMPTY_SLOTS);
        if (f->may_evict) order_wanted(f, background, FOR_VICTIMS);
    } else {
        claim_wanted(f, FOR_EMPTY_SLOTS);
    }
}

/* ---- Copying it. */

static bool queue_copies(fills *f, error *err) {
    upload_run run = {.on = QUEUE_FILL};
    for (uint32_t i = 0; i < f->count; i++) {
        slot_claim claim = f->batch[i].claim;
        if (f->batch[i].fetched) {
            f->backend->copy(f->backend, QUEUE_FILL, claim.address, f->batch[i].fetched, expert_bytes(f, claim.id));
        } else if (!host_experts_upload(f->host_experts, &run, claim.id.layer, claim.id.expert, claim.address, err)) {
            abandon_from(f, i);
            return false;
        }
    }
    return true;
}

static bool send_batch(fills *f, error *err) {
    f->is_unsent = false;
    if (!queue_copies(f, err)) return false;
    f->stats->filled += f->count;
    f->stats->link_bytes += batch_bytes(f);
    return true;
}

static void publish_batch(fills *f) {
    assert(!f->is_unsent);
    for (uint32_t i = 0; i < f->count; i++) slots_publish(f->slots, f->batch[i].claim);
    f->count = 0;
}

bool fills_send(fills *f, error *err) {
    if (!f->is_unsent) return true;
    complete_batch(f);
    return send_batch(f, err);
}

bool fills_start(fills *f, error *err) {
    return begin_batch(f, false, err) && fills_send(f, err);
}

bool fills_finish(fills *f, error *err) {
    if (f->is_unsent && !send_batch(f, err)) return false;
    if (!f->backend->finish(f->backend, QUEUE_FILL, err)) return false;
    publish_batch(f);
    return true;
}

bool fills_advance(fills *f, bool may_evict, error *err) {
    if (f->count && !f->backend->is_idle(f->backend, QUEUE_FILL)) return true;
    publish_batch(f);
    return begin_batch(f, may_evict, err);
}

bool fills_fill_empty_cache(fills *f, uint64_t cache_bytes, error *err) {
    progress bar = progress_begin("filling the cache", cache_bytes);
    while (bar.done_bytes < bar.total_bytes) {
        claim_wanted(f, FOR_EMPTY_SLOTS);
        uint64_t bytes = batch_bytes(f);
        if (!queue_copies(f, err) || !fills_finish(f, err)) return false;
        progress_add(&bar, bytes);
    }
    return true;
}

bool fills_are_pending(const fills *f) {
    fetcher *background = source_fetcher(f->source);
    return f->count || (background && fetcher_order_count(background));
}
