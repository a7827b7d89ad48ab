#include "experts/source/host_experts.h"

#include "experts/source/pinning.h"

#include <stdlib.h>

struct host_experts {
    const catalog *catalog;
    source *source;
    pinning pins;
    uint8_t *staging;
    uint32_t staging_slot_count;
};

host_experts *host_experts_pin(const experts_config *config, source *from, const copy_kernel *kernel,
                               const host_experts_memory *memory, error *err) {
    host_experts *h = alloc_zeroed(sizeof *h, err);
    if (!h) return NULL;
    h->catalog = config->catalog;
    h->source = from;
    h->staging = memory->staging;
    h->staging_slot_count = staging_slot_count(config);
    h->pins = (pinning){
        .catalog = config->catalog,
        .kernel = *kernel,
        .mapping = source_mapping(from),
        .addresses = memory->addresses,
        .staging = memory->staging,
    };
    if (pinning_begin(&h->pins, MIN(config->pin_bytes, config->catalog->host_bytes), err)) return h;
    host_experts_unpin(h);
    return NULL;
}

void host_experts_unpin(host_experts *h) {
    if (!h) return;
    pinning_end(&h->pins);
    free(h);
}

uint64_t host_experts_pinned_bytes(const host_experts *h) {
    return h->pins.bytes;
}

bool host_experts_is_misread(const host_experts *h) {
    return h->pins.is_misread;
}

const uint8_t *host_experts_address(const host_experts *h, uint32_t layer, uint32_t expert) {
    return h->pins.addresses.host[layer * h->catalog->expert_count + expert];
}

bool host_experts_upload(host_experts *h, upload_run *run, uint32_t layer, uint32_t expert, uint8_t *to, error *err) {
    backend *b = h->pins.kernel.backend;
    uint8_t *from;
    if (host_experts_address(h, layer, expert)) {
        from = h->pins.mapping.data + catalog_host_offset(h->catalog, layer, expert);
    } else {
        uint32_t slot = run->staged_count % h->staging_slot_count;
        run->staged_count++;
        from = h->staging + slot * h->catalog->largest_expert_bytes;
        if (slot == 0 && !b->finish(b, run->on, err)) return false;
        if (!source_read_expert(h->source, layer, expert, from, err)) return false;
    }
    b->copy(b, run->on, to, from, h->catalog->layers[layer].layout.bytes);
    return true;
}

uint32_t host_experts_staging_count(const host_experts *h) {
    return h->staging_slot_count;
}
