/* How much of each kind of memory the experts take, and where everything lies in it. */
#include "experts/internal.h"

/* Beyond what one layer needs, landing slots let a step keep more of its copies for admission. */
enum { ROOMY_LANDING_SLOTS = 64 };
/* Enough tokens that a daemon summing a prompt is bound by arithmetic, and not by reading its experts. */
enum { SUMMED_TOKENS = 512 };
/* Of a layer in decode.c: dispatch, two routers for predictions, the prediction, two copies, the copied experts' two,
 * the wait and the merge. Staging takes a copy and two more. */
enum { LAYER_KERNELS = 10, STAGING_KERNELS = 3 };
#define ROOMY_LANDING_BYTES (128 * MIB)
#define TRANSFER_BYTES (32 * MIB)

static uint32_t most_distinct_experts(const experts_config *config) {
    return MIN(config->catalog->expert_count, config->sequence_count * config->top_k);
}

uint32_t prediction_limit(const experts_config *config) {
    return config->prefetch == PREFETCH_OFF ? 0 : MIN(most_distinct_experts(config), MOST_PREDICTIONS);
}

uint32_t transfer_slot_count(const experts_config *config) {
    uint64_t count = TRANSFER_BYTES / config->catalog->largest_expert_bytes;
    return config->reads_in_place ? 0 : (uint32_t)MAX(MIN(count, MOST_TRANSFER_SLOTS), 1);
}

/* Of request_inputs, and of reply_rows. */
uint32_t request_row_count(const experts_config *config) {
    uint32_t ubatch_rows =
        MIN(config->ubatch_tokens * config->top_k, config->is_remote ? SUMMED_TOKENS : WIRE_MOST_USES);
    return MAX(config->sequence_count * config->top_k,
               config->miss == MISS_COPY ? 0 : MAX(ubatch_rows, MOST_STEP_TOKENS));
}

static uint32_t expert_layer_count(const experts_config *config) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < config->pool_count; i++) count += config->pools[i].layer_count;
    return count;
}

bool experts_list_pools(experts_config *config, error *err) {
    const catalog *c = config->catalog;
    config->pool_count = 0;
    for (uint32_t layer = 0; layer < c->layer_count && !config->reads_in_place; layer++) {
        if (!c->layers[layer].has_experts) continue;
        uint32_t i = 0;
        while (i < config->pool_count && config->pools[i].slot_bytes != c->layers[layer].layout.bytes) i++;
        if (i == MOST_POOLS) return error_set(err, "its experts come in more than the limit of %d sizes", MOST_POOLS);
        if (i == config->pool_count) config->pools[config->pool_count++] = (pool_size){c->layers[layer].layout.bytes};
        config->pools[i].layer_count++;
    }
    for (pool_size *p = config->pools; p < config->pools + config->pool_count; p++) {
        uint32_t needed = MAX(most_distinct_experts(config) + 2 * prediction_limit(config), 2);
        uint64_t roomy =
            MIN(ROOMY_LANDING_SLOTS, ROOMY_LANDING_BYTES / p->slot_bytes) * p->layer_count / expert_layer_count(config);
        p->landing_slots = MAX(needed, (uint32_t)MIN(roomy, (uint64_t)p->layer_count * most_distinct_experts(config)));
    }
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
    bytes = bytes < c->host_bytes ? bytes % one_each_bytes : 0;
    for (pool_size *p = config->pools; p < config->pools + config->pool_count; p++) {
        uint32_t more = (uint32_t)MIN(bytes / p->slot_bytes, p->layer_count);
        p->cache_slots += more;
        bytes -= more * p->slot_bytes;
    }
}

step_tables lay_out_step_tables(arena *a, const experts_config *config) {
    const catalog *c = config->catalog;
    step_tables t;
    t.halt = arena_take(a, 1, sizeof *t.halt);
    t.rings = arena_take(a, MAX(config->pool_count, 1), sizeof *t.rings);
    t.routes = arena_take(a, (uint64_t)c->layer_count * config->sequence_count * config->top_k, sizeof *t.routes);
    t.end = arena_take(a, 0, 0);
    t.cached = arena_take(a, (uint64_t)c->layer_count * c->expert_count, sizeof *t.cached);
    t.host_addresses = arena_take(a, (uint64_t)c->layer_count * c->expert_count, sizeof *t.host_addresses);
    t.dispatch = arena_take(a, 1, sizeof *t.dispatch);
    return t;
}

prefill_tables lay_out_prefill_tables(void *base, uint32_t use_count, uint32_t expert_count) {
    arena a = {.base = base};
    prefill_tables t;
    t.group_job_counts = arena_take(&a, expert_count + 1, sizeof *t.group_job_counts);
    t.row_tokens = arena_take(&a, use_count, sizeof *t.row_tokens);
    t.jobs = arena_take(&a, use_count / MOST_JOB_ROWS + expert_count, sizeof *t.jobs);
    t.use_outputs = arena_take(&a, use_count, sizeof *t.use_outputs);
    t.bytes = a.used_bytes;
    return t;
}

pinned_memory lay_out_pinned(arena *a, const experts_config *config) {
    const catalog *c = config->catalog;
    uint32_t ubatch_uses = config->ubatch_tokens * config->top_k;
    bool stages =
        config->miss == MISS_COPY || (config->miss == MISS_AUTO && config->is_remote && !config->reads_in_place);
    uint64_t row_bytes = sizeof(float) * c->width;
    pinned_memory m;
    m.tables = lay_out_step_tables(a, config);
    m.box = arena_take(a, 1, sizeof *m.box);
    m.request_inputs = arena_take(a, request_row_count(config), row_bytes);
    m.reply_rows = arena_take(a, request_row_count(config), row_bytes);
    m.decode_staging = stages ? arena_take(a, most_distinct_experts(config), c->largest_expert_bytes) : NULL;
    m.transfer_staging = arena_take(a, transfer_slot_count(config), c->largest_expert_bytes);
    m.fetch_staging = arena_take(a, transfer_slot_count(config), c->largest_expert_bytes);
    m.hint_ids = arena_take(a, (uint64_t)config->sequence_count * config->top_k, sizeof *m.hint_ids);
    m.prefill_ids = arena_take(a, ubatch_uses, sizeof *m.prefill_ids);
    m.prefill_weights = arena_take(a, ubatch_uses, sizeof *m.prefill_weights);
    m.summed_uses = arena_take(a, (uint64_t)request_row_count(config) * config->top_k, sizeof *m.summed_uses);
    m.prefill_tables = arena_take(a, 1, lay_out_prefill_tables(NULL, ubatch_uses, c->expert_count).bytes);
    return m;
}

experts_sizes experts_measure(const experts_config *config) {
    enum { POLICY_BYTES_PER_EXPERT = 32 + 2 * sizeof(expert_uses) + 2 * sizeof(uint32_t) };
    arena tables = {0}, pinned = {0};
    lay_out_step_tables(&tables, config);
    bool stages = lay_out_pinned(&pinned, config).decode_staging != NULL;
    experts_sizes sizes = {
        .table_bytes = tables.peak_bytes, .pinned_bytes = pinned.peak_bytes, .heap_bytes = sizeof(experts)};
    for (const pool_size *p = config->pools; p < config->pools + config->pool_count; p++) {
        sizes.landing_bytes += p->landing_slots * p->slot_bytes;
        sizes.cache_bytes += p->cache_slots * p->slot_bytes;
        sizes.cache_slots += p->cache_slots;
        sizes.step_kernels += p->layer_count * (LAYER_KERNELS + (stages ? STAGING_KERNELS : 0));
        sizes.heap_bytes += (uint64_t)POLICY_BYTES_PER_EXPERT * p->layer_count * config->catalog->expert_count;
    }
    return sizes;
}
