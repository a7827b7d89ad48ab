#include "experts/layout.h"

/* Enough tokens that a daemon summing a ubatch is bound by arithmetic, and not by reading its experts. */
enum { SUMMED_TOKENS = 512 };
#define STAGING_BYTES (32 * MIB)

uint32_t most_distinct_experts(const experts_config *config) {
    return MIN(config->catalog->expert_count, config->step_tokens * config->top_k);
}

uint32_t most_predictions(const experts_config *config) {
    return config->prefetch == PREFETCH_OFF ? 0 : MIN(most_distinct_experts(config), MOST_PREDICTIONS);
}

uint32_t staging_slot_count(const experts_config *config) {
    uint64_t count = STAGING_BYTES / config->catalog->largest_expert_bytes;
    return config->reads_in_place ? 0 : (uint32_t)MAX(MIN(count, MOST_STAGING_SLOTS), 1);
}

/* Enough for a step; and unless every miss is copied, for a request of prefill and for the probes. */
uint32_t request_row_count(const experts_config *config) {
    uint32_t step_rows = config->step_tokens * config->top_k;
    if (config->miss == MISS_COPY) return step_rows;
    uint32_t most_rows = config->is_remote ? SUMMED_TOKENS : WIRE_MOST_USES;
    uint32_t ubatch_rows = MIN(config->ubatch_tokens * config->top_k, most_rows);
    return MAX(step_rows, MAX(ubatch_rows, PROBED_ROWS));
}

static address_table take_address_table(const catalog *c, arena *device, arena *pinned) {
    uint64_t count = (uint64_t)c->layer_count * c->expert_count;
    address_table table;
    table.host = arena_take(pinned, count, sizeof *table.host);
    table.device = arena_take(device, count, sizeof *table.device);
    return table;
}

static table_changes take_changes(const catalog *c, address_table of, arena *pinned) {
    uint64_t most = (uint64_t)c->layer_count * c->expert_count;
    table_changes changes = {.table = of.device};
    changes.count = arena_take(pinned, 1, sizeof *changes.count);
    changes.indices = arena_take(pinned, most, sizeof *changes.indices);
    changes.addresses = arena_take(pinned, most, sizeof *changes.addresses);
    return changes;
}

static step_tables take_step_tables(const experts_config *config, arena *a) {
    uint64_t route_count = (uint64_t)config->catalog->layer_count * config->step_tokens * config->top_k;
    step_tables t;
    t.halt = arena_take(a, 1, sizeof *t.halt);
    t.rings = arena_take(a, MAX(config->pool_count, 1), sizeof *t.rings);
    t.routes = arena_take(a, route_count, sizeof *t.routes);
    t.end = arena_take(a, 0, 0);
    t.dispatch = arena_take(a, 1, sizeof *t.dispatch);
    return t;
}

static decode_memory take_decode_memory(const experts_config *config, arena *device, arena *pinned) {
    bool may_choose_copying = config->miss == MISS_AUTO && config->is_remote && !config->reads_in_place;
    decode_memory m = {0};
    m.host = take_step_tables(config, pinned);
    m.device = take_step_tables(config, device);
    m.box = arena_take(pinned, 1, sizeof *m.box);
    if (config->miss == MISS_COPY || may_choose_copying)
        m.staging = arena_take(pinned, most_distinct_experts(config), config->catalog->largest_expert_bytes);
    m.hint_ids = arena_take(pinned, (uint64_t)config->step_tokens * config->top_k, sizeof *m.hint_ids);
    return m;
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

static prefill_memory take_prefill_memory(const experts_config *config, arena *pinned) {
    uint32_t use_count = config->ubatch_tokens * config->top_k;
    prefill_memory m;
    m.ids = arena_take(pinned, use_count, sizeof *m.ids);
    m.weights = arena_take(pinned, use_count, sizeof *m.weights);
    m.summed_uses = arena_take(pinned, (uint64_t)request_row_count(config) * config->top_k, sizeof *m.summed_uses);
    m.tables = arena_take(pinned, 1, lay_out_prefill_tables(NULL, use_count, config->catalog->expert_count).bytes);
    return m;
}

experts_memory lay_out_experts(const experts_config *config, arena *device, arena *pinned) {
    const catalog *c = config->catalog;
    uint64_t row_bytes = sizeof(float) * c->width;
    experts_memory m;
    m.decode = take_decode_memory(config, device, pinned);
    m.prefill = take_prefill_memory(config, pinned);
    m.source.request_inputs = arena_take(pinned, request_row_count(config), row_bytes);
    m.source.reply_rows = arena_take(pinned, request_row_count(config), row_bytes);
    m.source.fetch_staging = arena_take(pinned, staging_slot_count(config), c->largest_expert_bytes);
    m.host_experts.staging = arena_take(pinned, staging_slot_count(config), c->largest_expert_bytes);
    m.host_experts.addresses = take_address_table(c, device, pinned);
    m.cached = config->reads_in_place ? m.host_experts.addresses : take_address_table(c, device, pinned);
    m.changes = config->reads_in_place ? (table_changes){0} : take_changes(c, m.cached, pinned);
    return m;
}
