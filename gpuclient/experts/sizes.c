#include "experts/sizes.h"

#include "experts/layout.h"
#include "experts/use_history.h"

/* Beyond what one layer needs, landing slots let a step keep more of its copies for admission. */
enum { ROOMY_LANDING_SLOTS = 64 };
#define ROOMY_LANDING_BYTES (128 * MIB)
/* Of a layer in decode/layer.c: dispatch, two routers for predictions, the prediction and its copy, the wait and the
 * merge. Staging takes a copy and two more. */
enum { LAYER_KERNELS = 7, STAGING_KERNELS = 3 };
/* On the heap: the policy's counts and heaps, the history, and a copy of its list; and the parts' own structs. */
enum { HEAP_BYTES_PER_EXPERT = 37 + 2 * sizeof(expert_uses) + 2 * sizeof(uint32_t) };
#define PARTS_BYTES (160 * KIB)
#define BALLAST_BYTES (256 * MIB)

static uint32_t find_pool(const experts_config *config, uint64_t slot_bytes) {
    uint32_t pool = 0;
    while (pool < config->pool_count && config->pools[pool].slot_bytes != slot_bytes) pool++;
    return pool;
}

/* Nothing predicts a draft head's experts. */
static bool is_for_head_alone(const experts_config *config, const pool_size *p) {
    const catalog *c = config->catalog;
    return p->layer_count == 1 && c->layer_count > c->body_layer_count &&
           c->layers[c->body_layer_count].layout.bytes == p->slot_bytes;
}

static void size_landing_rings(experts_config *config) {
    uint32_t layer_count = 0, distinct_count = most_distinct_experts(config);
    for (uint32_t pool = 0; pool < config->pool_count; pool++) layer_count += config->pools[pool].layer_count;
    for (pool_size *p = config->pools; p < config->pools + config->pool_count; p++) {
        uint32_t needed = MAX(distinct_count + (is_for_head_alone(config, p) ? 0 : 2 * most_predictions(config)), 2);
        uint64_t roomy = MIN(ROOMY_LANDING_SLOTS, ROOMY_LANDING_BYTES / p->slot_bytes) * p->layer_count / layer_count;
        p->landing_slots = MAX(needed, (uint32_t)MIN(roomy, (uint64_t)p->layer_count * distinct_count));
    }
}

bool experts_list_pools(experts_config *config, error *err) {
    const catalog *c = config->catalog;
    config->pool_count = 0;
    if (config->reads_in_place) return true;
    for (uint32_t layer = 0; layer < c->layer_count; layer++) {
        if (!c->layers[layer].has_experts) continue;
        uint64_t slot_bytes = c->layers[layer].layout.bytes;
        uint32_t pool = find_pool(config, slot_bytes);
        if (pool == MOST_POOLS)
            return error_set(err, "its experts come in more than the limit of %d sizes", MOST_POOLS);
        if (pool == config->pool_count) config->pools[config->pool_count++] = (pool_size){.slot_bytes = slot_bytes};
        config->pools[pool].layer_count++;
    }
    size_landing_rings(config);
    return true;
}

void experts_size_cache_by_count(experts_config *config, uint32_t per_layer) {
    for (pool_size *p = config->pools; p < config->pools + config->pool_count; p++) {
        p->cache_slots = p->layer_count * MIN(per_layer, config->catalog->expert_count);
    }
}

void experts_size_cache_by_bytes(experts_config *config, uint64_t bytes) {
    const catalog *c = config->catalog;
    uint64_t one_each_bytes = c->host_bytes / c->expert_count;
    experts_size_cache_by_count(config, (uint32_t)MIN(bytes / one_each_bytes, c->expert_count));
    uint64_t left_bytes = bytes < c->host_bytes ? bytes % one_each_bytes : 0;
    for (pool_size *p = config->pools; p < config->pools + config->pool_count; p++) {
        uint32_t more = (uint32_t)MIN(left_bytes / p->slot_bytes, p->layer_count);
        p->cache_slots += more;
        left_bytes -= more * p->slot_bytes;
    }
}

experts_sizes experts_measure(const experts_config *config) {
    arena tables = {0}, pinned = {0};
    bool may_stage = lay_out_experts(config, &tables, &pinned).decode.staging != NULL;
    experts_sizes sizes = {
        .table_bytes = tables.peak_bytes,
        .pinned_bytes = pinned.peak_bytes,
        .heap_bytes = PARTS_BYTES,
        .step_kernels = 1, /* the read-back */
        .layer_kernels = LAYER_KERNELS + (may_stage ? STAGING_KERNELS : 0),
    };
    for (const pool_size *p = config->pools; p < config->pools + config->pool_count; p++) {
        sizes.landing_bytes += p->landing_slots * p->slot_bytes;
        sizes.cache_bytes += p->cache_slots * p->slot_bytes;
        sizes.cache_slots += p->cache_slots;
        sizes.step_kernels += p->layer_count * sizes.layer_kernels;
        sizes.heap_bytes += (uint64_t)HEAP_BYTES_PER_EXPERT * p->layer_count * config->catalog->expert_count;
    }
    return sizes;
}

uint64_t experts_ballast_bytes(const catalog *c) {
    return ROUND_UP(MIN(BALLAST_BYTES, c->host_bytes / 8), PAGE_BYTES);
}

bool experts_copy_in_prefill(const experts_config *config) {
    return !config->reads_in_place && config->miss != MISS_COMPUTE;
}
