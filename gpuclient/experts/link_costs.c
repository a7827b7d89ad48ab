/* Where a daemon shares no memory, --miss auto weighs moving an expert against computing it there. */
#include "experts/internal.h"

#include <float.h>

enum { ROUNDS = 3, TIMED_EXPERTS = 4 };
enum { TRIP, FETCH, SOME_EXPERTS, MANY_ROWS, PROBE_COUNT };

static uint32_t timed_expert_count(const experts *x) {
    return MIN(TIMED_EXPERTS, x->config.top_k);
}

/* Each round takes other experts, which the processor's cache does not hold. */
static bool run_probe(experts *x, uint32_t layer, int probe, uint32_t round, error *err) {
    remote *daemon = fleet_requests(x->daemons, layer);
    uint32_t expert_count = x->catalog->expert_count, first = (round * PROBE_COUNT + probe) * TIMED_EXPERTS;
    if (probe == TRIP) return remote_ping(daemon, err);
    if (probe == FETCH) return remote_fetch(daemon, layer, first % expert_count, x->pinned.transfer_staging, err);

    wire_compute request = {layer, x->config.acts[layer], 1,
                            probe == MANY_ROWS ? MOST_JOB_ROWS : timed_expert_count(x)};
    for (uint32_t i = 0; i < request.use_count; i++)
        request.uses[i].expert = (first + (probe == MANY_ROWS ? 0 : i)) % expert_count;
    slice input = {(const char *)x->pinned.request_inputs, sizeof(float) * x->catalog->width};
    return remote_begin_compute(daemon, &request, &input, 1, err) &&
           remote_end_compute(daemon, x->pinned.reply_rows, err);
}

static bool measure_link(experts *x, uint32_t layer, link_costs *costs, error *err) {
    double best_ns[PROBE_COUNT] = {DBL_MAX, DBL_MAX, DBL_MAX, DBL_MAX};
    int probe_count = x->config.miss == MISS_AUTO ? PROBE_COUNT : FETCH + 1;
    for (int i = 0; i < ROUNDS * probe_count; i++) {
        uint64_t start_ns = clock_now_ns();
        if (!run_probe(x, layer, i % probe_count, i / probe_count, err)) return false;
        double elapsed_ns = (double)(clock_now_ns() - start_ns);
        best_ns[i % probe_count] = MIN(best_ns[i % probe_count], elapsed_ns);
    }
    costs->trip_ns = best_ns[TRIP];
    costs->byte_ns = best_ns[FETCH] / (double)x->catalog->layers[layer].layout.bytes;
    if (x->config.miss != MISS_AUTO) return true;
    double return_ns = costs->byte_ns * sizeof(float) * x->catalog->width; /* each use's row comes back */
    costs->expert_ns = MAX((best_ns[SOME_EXPERTS] - costs->trip_ns) / timed_expert_count(x) - return_ns, 0);
    double further_ns = best_ns[MANY_ROWS] - costs->trip_ns - costs->expert_ns - MOST_JOB_ROWS * return_ns;
    costs->row_ns = MAX(further_ns / (MOST_JOB_ROWS - 1), costs->expert_ns / MOST_JOB_ROWS);
    return true;
}

/* Once for each daemon, on its first layer. */
bool measure_links(experts *x, error *err) {
    const catalog *c = x->catalog;
    for (uint32_t layer = 0; layer < c->layer_count; layer++) {
        if (!c->layers[layer].has_experts) continue;
        uint32_t first = 0;
        while (!c->layers[first].has_experts || fleet_requests(x->daemons, first) != fleet_requests(x->daemons, layer))
            first++;
        x->costs[layer] = x->costs[first];
        if (first == layer && !measure_link(x, layer, &x->costs[layer], err)) return false;
    }
    return true;
}

static double fetch_ns(const experts *x, uint32_t layer) {
    return x->costs[layer].byte_ns * (double)x->catalog->layers[layer].layout.bytes;
}

/* A CPU client still has the arithmetic to do after a copy, at about the daemon's speed. */
static double copy_ns(const experts *x, uint32_t layer, uint32_t expert_count, double fetch_count, uint32_t use_count) {
    const link_costs *costs = &x->costs[layer];
    double own_ns =
        x->backend->is_gpu ? 0 : expert_count * costs->expert_ns + (use_count - expert_count) * costs->row_ns;
    return fetch_count * fetch_ns(x, layer) + own_ns;
}

/* Both ways share one connection, so a split between them would gain nothing. */
bool is_copying_a_miss_faster(const experts *x) {
    double gain_ns = 0;
    for (uint32_t layer = 0; layer < x->catalog->layer_count; layer++) {
        if (x->catalog->layers[layer].has_experts)
            gain_ns += x->costs[layer].trip_ns + x->costs[layer].expert_ns - copy_ns(x, layer, 1, 1, 1);
    }
    return gain_ns > 0;
}

bool is_computing_a_ubatch_faster(const experts *x, uint32_t layer, uint32_t token_count, uint32_t expert_count,
                                  double fetch_count, uint32_t use_count) {
    const link_costs *costs = &x->costs[layer];
    double row_bytes = (double)sizeof(float) * x->catalog->width;
    double compute_ns = costs->trip_ns + 2 * MIN(token_count, use_count) * row_bytes * costs->byte_ns +
                        expert_count * costs->expert_ns + (use_count - expert_count) * costs->row_ns;
    return compute_ns < copy_ns(x, layer, expert_count, fetch_count, use_count);
}
