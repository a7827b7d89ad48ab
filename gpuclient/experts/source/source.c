#include "experts/source/source.h"

#include <stdlib.h>
#include <string.h>

struct source {
    const experts_config *config;
    fleet *daemons;
    region mapping;
    source_memory memory;
    fetcher *fetcher;
    remote *computing; /* the daemon that has a COMPUTE open, or NULL */
};

source *source_open(const experts_config *config, fleet *daemons, const source_memory *memory, error *err) {
    region mapping = {0};
    if (config->pin_bytes && !fleet_map_experts(daemons, &mapping, err)) return NULL;
    source *s = alloc_zeroed(sizeof *s, err);
    if (!s) return NULL;
    *s = (source){.config = config, .daemons = daemons, .mapping = mapping, .memory = *memory};
    return s;
}

void source_close(source *s) {
    if (!s) return;
    if (s->computing) source_end_compute(s, &(error){0});
    fetcher_destroy(s->fetcher);
    free(s);
}

region source_mapping(const source *s) {
    return s->mapping;
}

bool source_is_local(const source *s, uint32_t layer) {
    return fleet_is_local(s->daemons, layer);
}

bool source_has_same_daemon(const source *s, uint32_t layer, uint32_t other_layer) {
    return fleet_requests(s->daemons, layer) == fleet_requests(s->daemons, other_layer);
}

static void hold_back_fetcher(source *s, bool has_open_request) {
    if (s->fetcher) fetcher_give_way(s->fetcher, has_open_request);
}

bool source_read_expert(source *s, uint32_t layer, uint32_t expert, uint8_t *to, error *err) {
    const catalog *c = s->config->catalog;
    if (s->mapping.data) {
        memcpy(to, s->mapping.data + catalog_host_offset(c, layer, expert), c->layers[layer].layout.bytes);
        return true;
    }
    hold_back_fetcher(s, true);
    bool ok = remote_fetch(fleet_requests(s->daemons, layer), layer, expert, to, err);
    hold_back_fetcher(s, false);
    return ok;
}

float *source_inputs(const source *s) {
    return s->memory.request_inputs;
}

float *source_outputs(const source *s) {
    return s->memory.reply_rows;
}

bool source_begin_compute(source *s, wire_compute *request, error *err) {
    remote *daemon = fleet_requests(s->daemons, request->layer);
    slice inputs = {(const char *)s->memory.request_inputs,
                    sizeof(float) * request->token_count * s->config->catalog->width};
    request->act = s->config->acts[request->layer];
    hold_back_fetcher(s, true);
    if (!remote_begin_compute(daemon, request, &inputs, 1, err)) return false;
    s->computing = daemon;
    return true;
}

bool source_end_compute(source *s, error *err) {
    bool ok = remote_end_compute(s->computing, s->memory.reply_rows, err);
    s->computing = NULL;
    hold_back_fetcher(s, false);
    return ok;
}

bool source_compute_sums(source *s, uint32_t layer, const wire_weighted_use *uses, uint32_t use_count,
                         uint32_t token_count, error *err) {
    remote *daemon = fleet_requests(s->daemons, layer);
    hold_back_fetcher(s, true);
    bool ok = remote_begin_sums(daemon, layer, s->config->acts[layer], uses, use_count, s->memory.request_inputs,
                                token_count, err) &&
              remote_end_sums(daemon, s->memory.reply_rows, err);
    hold_back_fetcher(s, false);
    return ok;
}

bool source_start_fetcher(source *s, const miss_costs *costs, error *err) {
    fetcher_config config = {
        .catalog = s->config->catalog,
        .daemons = s->daemons,
        .costs = costs,
        .staging = s->memory.fetch_staging,
        .slot_count = staging_slot_count(s->config),
    };
    s->fetcher = fetcher_create(&config, err);
    return s->fetcher != NULL;
}

fetcher *source_fetcher(const source *s) {
    return s->fetcher;
}

void source_expect_requests(source *s) {
    hold_back_fetcher(s, false);
}
