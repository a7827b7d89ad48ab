/* From a path and settings to a loaded model. */
#include "engine/internal.h"

#include <stdlib.h>

static gguf *open_file(engine *e, error *err) {
    if (e->config.model_path) return gguf_open(e->config.model_path, err);
    return open_daemons(e, err) ? fleet_open_model(e->daemons, err) : NULL;
}

/* Of the daemons on this machine that the model will use. */
typedef struct {
    bool is_lacking;
    uint64_t pending_bytes; /* the RAM that they have yet to take */
} local_daemons;

/* A load never starts a daemon that --experts names, and says so itself when that is absent. */
static local_daemons find_local_daemons(const engine *e) {
    const engine_config *config = &e->config;
    uint64_t deadline_ns = clock_now_ns() + config->timeout_ns;
    local_daemons found = {0};
    if (!e->catalog->expert_count) return found;
    for (uint32_t i = 0; i < config->endpoint_count; i++) {
        uint64_t pending_bytes;
        bool is_held = endpoint_is_held(config->endpoints[i], deadline_ns, &pending_bytes);
        found.pending_bytes += pending_bytes;
        found.is_lacking =
            !is_held && config->only_plans && config->endpoint_count == 1 && endpoint_is_local(config->endpoints[i]);
    }
    if (config->endpoint_count) return found;
    buffer own = {0};
    found.is_lacking = !endpoint_for_local_file(&own, catalog_file_identity(e->catalog), &(error){0}) ||
                       !endpoint_is_held(own.data, deadline_ns, &found.pending_bytes);
    buffer_free(&own);
    return found;
}

/* The daemons are looked for before the free RAM is read, so that what they take meanwhile is not missed. */
static bool find_budget(engine *e, const model_facts *facts, plan_budget *budget, error *err) {
    local_daemons found = find_local_daemons(e);
    if (!open_device(e, facts, budget, err)) return false;
    budget->lacks_daemon = found.is_lacking;
    budget->ram_bytes -= MIN(found.pending_bytes, budget->ram_bytes);
    e->pending_bytes = found.pending_bytes;
    return true;
}

engine *engine_open(const engine_config *config, error *err) {
    engine *e = alloc_zeroed(sizeof *e, err);
    if (!e) return NULL;
    e->config = *config;
    if (!config->timeout_ns) e->config.timeout_ns = DEFAULT_TIMEOUT_NS;
    for (uint32_t i = 0; i < config->endpoint_count; i++)
        e->config.settings.has_remote_daemon |= !endpoint_is_local(config->endpoints[i]);
    model_facts facts;
    plan_budget budget;
    if ((e->file = open_file(e, err)) && (e->catalog = catalog_create(e->file, err)) &&
        plan_describe_model(&facts, e->catalog, err) && find_budget(e, &facts, &budget, err) &&
        plan_make(&e->plan, e->catalog, &e->config.settings, &budget, err)) {
        return e;
    }
    engine_close(e);
    return NULL;
}

void engine_close(engine *e) {
    if (!e) return;
    experts_destroy(e->experts);
    use_history_close(e->history);
    if (e->prefill_backend) e->prefill_backend->destroy(e->prefill_backend);
    if (e->backend) e->backend->destroy(e->backend);
    model_close(e->model);
    catalog_destroy(e->catalog);
    gguf_close(e->file);
    fleet_close(e->daemons);
    free(e->ubatch_positions);
    free(e);
}

const gguf *engine_file(const engine *e) {
    return e->file;
}

const char *engine_model_name(const engine *e) {
    return e->config.model_path ? e->config.model_path : gguf_shard_path(e->file, 0);
}

const plan *engine_plan(const engine *e) {
    return &e->plan;
}

const char *engine_device(const engine *e) {
    return e->backend ? e->backend->description : "a GPU of the stated size";
}

backend *engine_backend(const engine *e) {
    return e->backend;
}

const char *engine_budget_origin(const engine *e) {
    return e->budget_origin;
}

static bool refuse_experts(const plan *p, const error *limit, error *err) {
    error_set(err,
              "the experts do not fit: they take %s of RAM, and %s. Run expertd on another host, with --experts here",
              size_format(p->totals[TIER_DAEMON]).text, limit->message);
    if (p->daemon_ram_bytes) {
        error_set(err, "%s, or first start `expertd --ram %" PRIu64 "M` on this file, which leaves the rest on disk",
                  err->message, p->daemon_ram_bytes / MIB);
    }
    return p->remedy[0] ? error_set(err, "%s; then it fits with %s", err->message, p->remedy) : false;
}

bool engine_check_fit(const engine *e, error *err) {
    const plan *p = &e->plan;
    if (p->fits) return true;
    bool is_vram = p->short_tier == TIER_VRAM;
    error limit;
    host_available_bytes(&limit);
    if (e->pending_bytes) {
        error_set(&limit, "%s, of which a daemon that is loading will take %s", limit.message,
                  size_format(e->pending_bytes).text);
    }
    if (p->needs_other_daemon) return refuse_experts(p, &limit, err);
    uint64_t needed_bytes = p->totals[p->short_tier] + (p->short_tier == TIER_DAEMON ? p->totals[TIER_RAM] : 0);
    return error_set(err, "the plan needs %s of %s, which is %s more than the budget (%s); %s%s",
                     size_format(needed_bytes).text, is_vram ? "VRAM" : "RAM", size_format(p->shortfall_bytes).text,
                     is_vram ? e->budget_origin : limit.message,
                     p->remedy[0] ? "it fits with " : "no setting makes it fit", p->remedy);
}

static bool allocate(engine *e, error *err) {
    const plan *p = &e->plan;
    backend *b = e->backend;
    if (!(e->ubatch_positions = alloc_array(p->model.ubatch_tokens, sizeof *e->ubatch_positions, err)) ||
        !(e->model = model_open(e->catalog, &p->model, err)) || !model_allocate(e->model, b, err)) {
        return false;
    }
    if (!e->catalog->expert_count) {
        e->prefill_workspace = b->allocate(b, p->sizes.prefill_workspace_bytes, err);
        return e->prefill_workspace != NULL;
    }
    e->history = use_history_open(e->catalog, p->facts.top_k, e->config.starts_warm, err);
    if (!e->history) return false;
    experts_config config = p->experts;
    config.history = e->history;
    config.degrades_predictions = e->config.degrades_predictions;
    e->experts = experts_create(&config, b, err);
    return e->experts != NULL;
}

/* The client's memory is taken first, so that a daemon that it starts sees what is really left. That daemon then reads
 * the experts while the client reads the rest. Named ones are checked before any weight is read. */
bool engine_load(engine *e, error *err) {
    const engine_config *config = &e->config;
    bool has_experts = e->catalog->expert_count, joins_first = has_experts && config->endpoint_count;
    if (!has_experts && config->endpoint_count) log_line("notice: this model has no experts, so no daemon is used");
    if (config->reads_directly && !config->model_path)
        return error_set(err, "direct I/O needs the file on this machine: name it with -m");
    if (!engine_check_fit(e, err) || !allocate(e, err) || (has_experts && !open_daemons(e, err)) ||
        (joins_first && !fleet_join(e->daemons, e->catalog, err)) ||
        (config->reads_directly && !gguf_use_direct_io(e->file, err)) || !model_load(e->model, err) ||
        (config->locks_weights && !model_lock(e->model, err)) ||
        (has_experts && !joins_first && !fleet_join(e->daemons, e->catalog, err)) ||
        !(has_experts ? connect_experts(e, err) : capture_graphs(e, err))) {
        return false;
    }
    uint64_t held_bytes = engine_report(e).vram_bytes;
    if (held_bytes > e->plan.budget.vram_bytes) {
        log_line(
            "notice: the card reports %s taken since the start, above the budget of %s; another program may have grown",
            size_format(held_bytes).text, size_format(e->plan.budget.vram_bytes).text);
    }
    return true;
}

engine_stats engine_report(const engine *e) {
    engine_stats stats = {.uses_graphs = e->uses_graphs, .ram_bytes = host_anonymous_bytes(), .given_up = e->given_up};
    uint64_t free_bytes;
    if (e->backend && e->backend->is_gpu) e->backend->measure_memory(e->backend, &free_bytes, &stats.vram_bytes);
    if (!e->experts || !e->daemons) return stats;
    stats.experts = experts_report(e->experts);
    if (stats.experts.is_misread) stats.given_up = "the daemon's pinned memory";
    stats.has_cache = !e->plan.experts.reads_in_place;
    stats.shares_memory = experts_shares_memory(e->experts);
    stats.endpoint = fleet_name(e->daemons);
    return stats;
}

void engine_list_uses(const engine *e, expert_uses *out) {
    if (e->experts) experts_list_uses(e->experts, out);
}
