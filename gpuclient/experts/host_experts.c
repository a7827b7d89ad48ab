/* The experts' home is the daemon's memory. The device reads what is pinned of it; the rest goes through staging. */
#include "experts/internal.h"

#include <string.h>

bool is_pinned(const experts *x, uint32_t layer, uint32_t expert) {
    return catalog_host_offset(x->catalog, layer, expert) < x->stats.pinned_bytes;
}

bool stage_expert(experts *x, uint32_t layer, uint32_t expert, uint8_t *staging, error *err) {
    if (!x->host_experts.data) {
        fetcher_give_way(x->fetcher, true);
        bool ok = remote_fetch(fleet_requests(x->daemons, layer), layer, expert, staging, err);
        fetcher_give_way(x->fetcher, false);
        return ok;
    }
    memcpy(staging, x->host_experts.data + catalog_host_offset(x->catalog, layer, expert),
           x->catalog->layers[layer].layout.bytes);
    return true;
}

bool queue_expert_copy(experts *x, queue on, uint32_t layer, uint32_t expert, uint8_t *to, uint32_t *staged,
                       error *err) {
    backend *b = x->backend;
    uint8_t *from;
    if (is_pinned(x, layer, expert)) {
        from = x->host_experts.data + catalog_host_offset(x->catalog, layer, expert);
    } else {
        uint32_t slot = (*staged)++ % transfer_slot_count(&x->config);
        from = x->pinned.transfer_staging + slot * x->catalog->largest_expert_bytes;
        if ((slot == 0 && !b->finish(b, on, err)) || !stage_expert(x, layer, expert, from, err)) return false;
    }
    b->copy(b, on, to, from, x->catalog->layers[layer].layout.bytes);
    return true;
}

void list_landing_copies(experts *x, uint32_t layer, uint32_t first, uint32_t count) {
    const slot_pool *p = &x->pools[x->pool_of[layer]];
    const uint8_t **host_addresses = x->pinned.tables.host_addresses + (size_t)layer * x->catalog->expert_count;
    dispatch_state *host = x->pinned.tables.dispatch, *device = x->device.dispatch;
    expert_copy *copies = host->copies[COPIES_DEMANDED];
    for (uint32_t listed = 0, expert = first; listed < count; expert++) {
        const uint8_t *from = host_addresses[expert % x->catalog->expert_count];
        if (!from) continue;
        copies[listed] = (expert_copy){from, slot_address(p, p->ring_slots[listed % p->size.landing_slots])};
        listed++;
    }
    host->copy_counts[COPIES_DEMANDED] = count;
    x->backend->copy(x->backend, QUEUE_COPY, device->copies[COPIES_DEMANDED], copies, count * sizeof *copies);
    x->backend->copy(x->backend, QUEUE_COPY, &device->copy_counts[COPIES_DEMANDED], &host->copy_counts[COPIES_DEMANDED],
                     sizeof(uint32_t));
}

void queue_landing_copies(experts *x, uint32_t layer) {
    const backend *b = x->backend;
    b->ops->copy_experts(&(op_batch){b->ops, b->context, 1},
                         &(copy_experts_args){.on = QUEUE_COPY,
                                              .state = x->device.dispatch,
                                              .list = COPIES_DEMANDED,
                                              .bytes = x->catalog->layers[layer].layout.bytes,
                                              .layer = layer});
}
