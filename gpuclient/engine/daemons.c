/* Connects to the daemons, watches them while idle, and comes back after one has failed. */
#include "engine/internal.h"

#define PING_PERIOD_NS (500 * NS_PER_MS)
#define SAVE_PERIOD_NS (60 * NS_PER_SECOND)
#define REFILL_PERIOD_NS (2 * NS_PER_MS)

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
    return (e->daemons = fleet_open(&common, config->endpoints, config->endpoint_count, err)) != NULL;
}

static bool lock_host_experts(engine *e, error *err) {
    region host_experts;
    if (!fleet_map_experts(e->daemons, &host_experts, err)) return false;
    if (host_experts.data) return region_lock(host_experts, err);
    if (!fleet_locks_memory(e->daemons))
        log_line("notice: the experts are not locked, since this client cannot map them; give expertd --mlock too");
    return true;
}

/* A graph holds the miss paths that these daemons allow, which others may not. */
bool connect_experts(engine *e, error *err) {
    return (!e->config.locks_weights || lock_host_experts(e, err)) &&
           experts_connect(e->experts, e->daemons, e->uses_graphs, err) && capture_graphs(e, err);
}

bool engine_idle(engine *e, uint64_t *next_ns, error *err) {
    *next_ns = clock_now_ns() + PING_PERIOD_NS;
    if (engine_is_lost(e)) return e->backend->finish(e->backend, QUEUE_MAIN, err);
    if (!model_check_file(e->model, err)) return false;
    if (!e->experts) return true;
    if (clock_now_ns() >= e->next_save_ns && use_history_save(e->history))
        e->next_save_ns = clock_now_ns() + SAVE_PERIOD_NS;
    bool has_more;
    if (!experts_idle(e->experts, &has_more, err)) return false;
    if (has_more) *next_ns = clock_now_ns() + REFILL_PERIOD_NS;
    if (clock_now_ns() - e->pinged_ns < PING_PERIOD_NS) return true;
    e->pinged_ns = clock_now_ns();
    return fleet_ping(e->daemons, err);
}

bool engine_recover(engine *e, error *err) {
    if (!model_check_file(e->model, err)) return false;
    if (!e->experts) return e->backend->finish(e->backend, QUEUE_MAIN, err);
    return experts_disconnect(e->experts, err) && fleet_reconnect(e->daemons, err) && connect_experts(e, err);
}

void engine_interrupt(engine *e) {
    if (e->daemons) fleet_interrupt(e->daemons);
    remote_interrupt_model(e->file);
}
