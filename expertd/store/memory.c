/* How much RAM each layer gets, and where that RAM lies. */
#include "store/internal.h"

#include <errno.h>
#include <numa.h>
#include <numaif.h>
#include <string.h>

static void add_slot(store *s, uint32_t layer) {
    s->shares[layer].count++;
    s->ram_bytes += s->catalog->layers[layer].layout.bytes;
}

static bool is_first_of_its_size(const store *s, uint32_t layer) {
    const catalog_layer *layers = s->catalog->layers;
    uint32_t first = s->config.first_layer;
    while (layers[first].layout.bytes != layers[layer].layout.bytes) first++;
    return first == layer;
}

/* Gives each layer its count of slots and their offset. Every size of expert needs one slot, and after that the layers
 * take turns. */
static bool share_out(store *s, error *err) {
    const catalog *c = s->catalog;
    const store_config *config = &s->config;
    for (uint32_t layer = config->first_layer; layer <= config->last_layer; layer++) {
        if (c->layers[layer].has_experts && is_first_of_its_size(s, layer)) add_slot(s, layer);
    }
    if (s->ram_bytes > config->ram_bytes) {
        return error_set(err, "--ram is %" PRIu64 " bytes, but one expert of each size needs %" PRIu64 " (%s)",
                         config->ram_bytes, s->ram_bytes, size_format(s->ram_bytes).text);
    }
    for (uint32_t round = 0; round < c->expert_count; round++) {
        for (uint32_t layer = config->first_layer; layer <= config->last_layer; layer++) {
            bool fits = c->layers[layer].layout.bytes <= config->ram_bytes - s->ram_bytes;
            if (c->layers[layer].has_experts && s->shares[layer].count == round && fits) add_slot(s, layer);
        }
    }
    for (uint32_t layer = 1; layer < c->layer_count; layer++) {
        const layer_share *before = &s->shares[layer - 1];
        s->shares[layer].offset = before->offset + before->count * c->layers[layer - 1].layout.bytes;
    }
    return true;
}

/* Any thread computes any expert, so the experts are spread over all NUMA nodes' memory buses. A policy that numactl
 * has set is left alone. */
static void interleave(store *s) {
    int policy = MPOL_DEFAULT;
    s->node_count = 1;
    if (numa_available() < 0 || get_mempolicy(&policy, NULL, 0, NULL, 0) || policy != MPOL_DEFAULT) return;
    const struct bitmask *nodes = numa_all_nodes_ptr;
    if (mbind(s->memory.data, s->memory.bytes, MPOL_INTERLEAVE, nodes->maskp, nodes->size + 1, 0) == 0) {
        s->node_count = numa_bitmask_weight(nodes);
    } else if (numa_bitmask_weight(nodes) > 1) {
        log_line("notice: the experts cannot be interleaved over the NUMA nodes (%s)", strerror(errno));
    }
}

bool take_memory(store *s, uint64_t other_bytes, error *err) {
    if (!share_out(s, err)) return false;
    if (s->ram_bytes < s->expert_bytes) s->config.reads_directly = true;
    uint64_t buffer_bytes = s->config.reads_directly ? DISK_BUFFER_BYTES : 0;
    if (!host_check_memory(s->ram_bytes + other_bytes + buffer_bytes, err)) {
        return error_set(
            err,
            "the experts do not fit: %s. Free some, or give `expertd` a lower --ram, which leaves the rest on disk",
            err->message);
    }
    if (!region_create_shared(&s->memory, &s->fd, "expertd-experts", s->ram_bytes, err)) return false;
    interleave(s);
    if (s->config.locks_memory && !region_lock_when_touched(s->memory, err)) return error_prefix(err, "--mlock");
    return true;
}
