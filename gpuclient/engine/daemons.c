/* Finds and connects to the daemons, watches them while idle, and comes back after one has failed. */
#include "engine/internal.h"

#define PING_PERIOD_NS (500 * NS_PER_MS)
#define SAVE_PERIOD_NS (60 * NS_PER_SECOND)
#define REFILL_PERIOD_NS (2 * NS_PER_MS)

/* A load never starts a daemon that --experts names, and says so itself when that daemon is absent. */
static local_daemons find_named_daemons(const engine_config *config, uint64_t deadline_ns) {
    local_daemons found = {0};
    for (uint32_t i = 0; i < config->endpoint_count; i++) {
        uint64_t pending_bytes;
        bool is_held = endpoint_is_held(config->endpoints[i], deadline_ns, &pending_bytes);
        found.pending_bytes += pending_bytes;
        found.is_lacking =
            !is_held && config->only_plans && config->endpoint_count == 1 && endpoint_is_local(config->endpoints[i]);
    }
    return found;
}

static local_daemons find_own_daemon(const catalog *c, uint64_t deadline_ns) {
    local_daemons found = {0};
    buffer endpoint = {0};
    found.is_lacking = !endpoint_for_local_file(&endpoint, catalog_file_identity(c), &(error){0}) ||
                       !endpoint_is_held(endpoint.data, deadline_ns, &found.pending_bytes);
    buffer_free(&endpoint);
    return found;
}

local_daemons find_local_daemons(const engine *e) {
    uint64_t deadline_ns = clock_now_ns() + e->config.timeout_ns;
    if (!e->catalog->expert_count) return (local_daemons){0};
    if (is_given(e->config.ram_bytes)) return (local_daemons){.is_lacking = !e->config.settings.has_remote_daemon};
    if (e->config.endpoint_count) return find_named_daemons(&e->config, deadline_ns);
    return find_own_daemon(e->catalog, deadline_ns);
}

bool open_daemons(engine *e, error *err) {
    if (e->daemons) return true;
    const engine_config *config = &e->config;
    if (config->key_path && !key_read_file(&e->key, config->key_path, err)) return error_prefix(err, "--key-file");
    remote_config common = {
        .catalog = e->catalog,
        .thread_count = config->thread_count,
        .reads_directly = config->reads_directly,
        .timeout_ns = config->timeout_ns,
        .key = config->key_path ? &e->key : NULL,
        .rejoins = config->settings.serves,
    };
    e->daemons = fleet_open(&common, config->endpoints, config->endpoint_count, err);
    return e->daemons != NULL;
}

static bool lock_host_experts(engine *e, error *err) {
    region host_experts;
    if (!fleet_map_experts(e->daemons, &host_experts, err)) return false;
    if (host_experts.data) return region_lock(host_experts, err);
    if (!fleet_locks_memory(e->daemons))
        log_line("notice: the experts are not locked, since this client cannot map them; give expertd --mlock too");
    return true;
}

static bool connect_experts(engine *e, error *err) {
    if (!e->device.experts) return true;
    if (e->config.locks_weights && !lock_host_experts(e, err)) return false;
    return experts_connect(e->device.experts, e->daemons, e->device.uses_graphs, err);
}

/* A graph holds the miss paths that these daemons allow, which others may not. */
bool prepare_steps(engine *e, error *err) {
    return connect_experts(e, err) && capture_graphs(e, err);
}

bool engine_idle(engine *e, uint64_t *next_ns, error *err) {
    device_state *d = &e->device;
    *next_ns = clock_now_ns() + PING_PERIOD_NS;
    if (!d->backend) {
        if (e->daemons) fleet_drop_failed(e->daemons);
        return true;
    }
    if (engine_is_lost(e)) return d->backend->finish(d->backend, QUEUE_MAIN, err);
    if (!model_check_file(d->model, err)) return false;
    if (!d->experts) return true;
    if (clock_now_ns() >= e->next_save_ns && use_history_save(e->history))
        e->next_save_ns = clock_now_ns() + SAVE_PERIOD_NS;
    bool has_more;
    if (!experts_idle(d->experts, &has_more, err)) return false;
    if (has_more) *next_ns = clock_now_ns() + REFILL_PERIOD_NS;
    if (clock_now_ns() - e->pinged_ns < PING_PERIOD_NS) return true;
    e->pinged_ns = clock_now_ns();
    return fleet_ping(e->daemons, err);
}

bool engine_recover(engine *e, error *err) {
    device_state *d = &e->device;
    if (!model_check_file(d->model, err)) return false;
    if (!d->experts) return d->backend->finish(d->backend, QUEUE_MAIN, err);
    return experts_disconnect(d->experts, err) && fleet_reconnect(e->daemons, err) && prepare_steps(e, err);
}

void engine_interrupt(engine *e) {
    if (e->daemons) fleet_interrupt(e->daemons);
    remote_interrupt_model(e->file);
}
