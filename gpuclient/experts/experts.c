#include "experts/internal.h"

#include <stdlib.h>

experts *experts_create(const experts_config *config, backend *b, error *err) {
    experts *x = alloc_zeroed(sizeof *x, err);
    if (!x) return NULL;
    x->config = *config;
    x->catalog = config->catalog;
    x->backend = b;
    size_t count = (size_t)x->catalog->layer_count * x->catalog->expert_count;
    if ((x->starts_pin = alloc_array(count, sizeof *x->starts_pin, err)) &&
        (x->earlier_uses = alloc_array(count, sizeof *x->earlier_uses, err)))
        x->uses = alloc_array(count, sizeof *x->uses, err);

    experts_sizes sizes = experts_measure(config);
    uint64_t arena_bytes = sizes.landing_bytes + sizes.cache_bytes + config->spare_bytes;
    arena tables = {x->uses ? b->allocate(b, sizes.table_bytes, err) : NULL}, pinned = {0};
    uint8_t *slots = tables.base ? b->allocate(b, arena_bytes, err) : NULL;
    if (!slots || !(pinned.base = b->allocate_pinned(b, sizes.pinned_bytes, err)) || !create_pools(x, slots, err)) {
        experts_destroy(x);
        return NULL;
    }
    x->arena_end = slots + arena_bytes;
    x->device = lay_out_step_tables(&tables, config);
    x->pinned = lay_out_pinned(&pinned, config);
    return x;
}

static void stop_threads(experts *x) {
    mailbox_thread_destroy(x->mailbox_thread);
    fetcher_destroy(x->fetcher);
    x->mailbox_thread = NULL;
    x->fetcher = NULL;
}

void experts_destroy(experts *x) {
    if (!x) return;
    stop_threads(x);
    for (uint32_t i = 0; i < x->config.pool_count; i++) cache_destroy(x->pools[i].policy);
    free(x->starts_pin);
    free(x->earlier_uses);
    free(x->uses);
    free(x);
}

bool experts_connect(experts *x, fleet *daemons, bool uses_graphs, error *err) {
    bool is_first = !x->daemons;
    x->daemons = daemons;
    if (is_first) load_history(x);
    if (!pin_host_experts(x, err) || (is_first && !fill_cache(x, err)) || !choose_copy_share(x, err)) return false;

    bool is_all_pinned = x->stats.pinned_bytes == x->catalog->host_bytes;
    x->may_stage = !is_all_pinned && (x->config.miss == MISS_COPY || (!x->host_experts.data && x->copy_share));
    x->may_post = !is_all_pinned || (!x->config.reads_in_place && x->copy_share < COPY_SHARE_ALL);
    start_predicting(x);
    bool fetches = !x->host_experts.data && experts_measure(&x->config).cache_slots;
    if (fetches && !(x->fetcher = fetcher_create(x, err))) return false;
    return !uses_graphs || !x->may_post || (x->mailbox_thread = mailbox_thread_create(x, err));
}

void experts_step_from_host(experts *x) {
    mailbox_thread_destroy(x->mailbox_thread);
    x->mailbox_thread = NULL;
}

bool experts_disconnect(experts *x, error *err) {
    backend *b = x->backend;
    stop_threads(x);
    if (!b->finish(b, QUEUE_MAIN, err) || !b->finish(b, QUEUE_COPY, err) || !finish_fills(x, err)) return false;
    x->has_paused_span = false;
    reclaim_workspace(x);
    unpin_host_experts(x);
    x->has_failed = false;
    x->pinned.box->reply = x->pinned.box->request;
    x->resumed_layer = *x->pinned.tables.halt = 0;
    b->copy(b, QUEUE_MAIN, x->device.halt, x->pinned.tables.halt, sizeof(uint32_t));
    return b->finish(b, QUEUE_MAIN, err);
}

bool experts_idle(experts *x, bool *has_more, error *err) {
    if (!finish_fills(x, err) || !start_fills(x, false, err)) return false;
    *has_more = x->fill_count || (x->fetcher && fetcher_order_count(x->fetcher));
    return true;
}

bool experts_shares_memory(const experts *x) {
    return x->host_experts.data != NULL;
}

experts_stats experts_report(const experts *x) {
    experts_stats stats = x->stats;
    stats.copy_share = (double)x->copy_share / COPY_SHARE_ALL;
    stats.prediction_depth = is_tuning_predictions(x) ? x->tuner.depth : next_prediction_depth(x);
    return stats;
}

void experts_list_uses(const experts *x, expert_uses *out) {
    for (uint32_t i = 0; i < x->catalog->layer_count * x->catalog->expert_count; i++) {
        out[i] = x->uses[i];
        out[i].is_cached = !x->config.reads_in_place && x->pinned.tables.cached[i];
    }
}
