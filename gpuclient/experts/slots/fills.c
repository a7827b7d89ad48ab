#include "experts/slots/fills.h"

#include <stdlib.h>

struct fills {
    const catalog *catalog;
    backend *backend;
    slots *slots;
    source *source;
    host_experts *host_experts;
    experts_stats *stats;

    slot_claim batch[MOST_FILLS];
    uint32_t count;
};

fills *fills_create(const catalog *c, backend *b, slots *cache, source *from, host_experts *host, experts_stats *stats,
                    error *err) {
    fills *f = alloc_zeroed(sizeof *f, err);
    if (!f) return NULL;
    *f = (fills){.catalog = c, .backend = b, .slots = cache, .source = from, .host_experts = host, .stats = stats};
    return f;
}

void fills_destroy(fills *f) {
    if (!f) return;
    for (uint32_t i = 0; i < f->count; i++) slots_abandon(f->slots, f->batch[i]);
    free(f);
}

static uint64_t expert_bytes(const fills *f, expert_id id) {
    return f->catalog->layers[id.layer].layout.bytes;
}

static bool is_in_batch(const fills *f, expert_id id) {
    for (uint32_t i = 0; i < f->count; i++) {
        if (f->batch[i].id.layer == id.layer && f->batch[i].id.expert == id.expert) return true;
    }
    return false;
}

static bool upload_wanted(fills *f, bool may_evict, error *err) {
    upload_run run = {.on = QUEUE_FILL};
    for (uint32_t pool = 0; pool < slots_pool_count(f->slots); pool++) {
        expert_id wanted[MOST_FILLS];
        uint32_t count = slots_list_wanted(f->slots, pool, may_evict, wanted, MOST_FILLS - f->count);
        for (const expert_id *id = wanted; id < wanted + count && slots_is_worth_copying(f->slots, *id); id++) {
            /* A wait for the queue would hold up the next step. */
            if (host_experts_would_wait(f->host_experts, &run, id->layer, id->expert)) break;
            slot_claim claim = slots_claim(f->slots, *id);
            if (!host_experts_upload(f->host_experts, &run, id->layer, id->expert, claim.address, err)) {
                slots_abandon(f->slots, claim);
                return false;
            }
            f->batch[f->count++] = claim;
        }
    }
    return true;
}

/* A fetch takes many steps, so the victim is chosen only when the bytes are here, and serves until then. */
static void upload_fetched(fills *f, fetcher *from) {
    fetched_expert arrived;
    while (fetcher_take(from, &arrived)) {
        expert_id id = {arrived.layer, arrived.expert};
        if (!slots_is_worth_copying(f->slots, id)) continue;
        slot_claim claim = slots_claim(f->slots, id);
        f->backend->copy(f->backend, QUEUE_FILL, claim.address, arrived.staging, expert_bytes(f, id));
        f->batch[f->count++] = claim;
    }
}

static void order_wanted(fills *f, fetcher *from, bool may_evict) {
    for (uint32_t pool = 0; pool < slots_pool_count(f->slots); pool++) {
        expert_id wanted[MOST_FILLS];
        uint32_t count = slots_list_wanted(f->slots, pool, may_evict, wanted, MOST_FILLS);
        for (const expert_id *id = wanted; id < wanted + count && slots_is_worth_copying(f->slots, *id); id++) {
            if (is_in_batch(f, *id)) continue;
            if (!fetcher_order(from, id->layer, id->expert)) break;
        }
    }
}

static uint64_t batch_bytes(const fills *f) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < f->count; i++) bytes += expert_bytes(f, f->batch[i].id);
    return bytes;
}

bool fills_start(fills *f, bool may_evict, error *err) {
    fetcher *background = source_fetcher(f->source);
    if (background) {
        if (!fetcher_recycle(background, err)) return false;
        upload_fetched(f, background);
        order_wanted(f, background, may_evict);
    } else if (!upload_wanted(f, may_evict, err)) {
        return false;
    }
    f->stats->filled += f->count;
    f->stats->link_bytes += batch_bytes(f);
    return true;
}

static void publish_batch(fills *f) {
    for (uint32_t i = 0; i < f->count; i++) slots_publish(f->slots, f->batch[i]);
    f->count = 0;
}

bool fills_finish(fills *f, error *err) {
    if (!f->backend->finish(f->backend, QUEUE_FILL, err)) return false;
    publish_batch(f);
    return true;
}

bool fills_advance(fills *f, bool may_evict, error *err) {
    if (!f->backend->is_idle(f->backend, QUEUE_FILL)) return true;
    publish_batch(f);
    return fills_start(f, may_evict, err);
}

bool fills_fill_empty_cache(fills *f, uint64_t cache_bytes, error *err) {
    progress bar = progress_begin("filling the cache", cache_bytes);
    while (bar.done_bytes < bar.total_bytes) {
        if (!upload_wanted(f, false, err)) return false;
        uint64_t bytes = batch_bytes(f);
        if (!fills_finish(f, err)) return false;
        progress_add(&bar, bytes);
    }
    return true;
}

bool fills_are_pending(const fills *f) {
    fetcher *background = source_fetcher(f->source);
    return f->count || (background && fetcher_order_count(background));
}
