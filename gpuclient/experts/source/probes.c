#include "experts/source/probes.h"

/* A FETCH may be slow, and pinned copies are quick but share the machine with other work. */
enum { FETCH_ROUNDS = 3, PINNED_ROUNDS = 5 };

/* In the order of a round. The empty request leaves the daemon awake for the COMPUTEs, as a running step finds it. */
typedef enum { PROBE_COPY, PROBE_TRIP, PROBE_EXPERTS, PROBE_ROWS, PROBE_COUNT } probe;

/* One timing. Each takes other experts, which the processor's cache does not hold. */
typedef struct {
    probe what;
    uint32_t layer, first_expert;
} probe_run;

static uint32_t probed_expert_count(const probe_rig *rig) {
    return MIN(MOST_KERNEL_COPIES, rig->config->top_k);
}

static uint32_t probed_rows_each(const probe_rig *rig) {
    return PROBED_ROWS / probed_expert_count(rig);
}

static bool begin_compute(const probe_rig *rig, probe_run run, error *err) {
    uint32_t count = probed_expert_count(rig), rows_each = run.what == PROBE_ROWS ? probed_rows_each(rig) : 1;
    wire_compute request = {.layer = run.layer, .token_count = 1, .use_count = count * rows_each};
    for (uint32_t i = 0; i < request.use_count; i++)
        request.uses[i].expert = (run.first_expert + count + i / rows_each) % rig->config->catalog->expert_count;
    return source_begin_compute(rig->source, &request, err);
}

static bool time_alone(const probe_rig *rig, probe_run run, double *ns, error *err) {
    uint64_t start_ns = clock_now_ns();
    bool ok;
    if (run.what == PROBE_TRIP) {
        ok = remote_ping(fleet_requests(rig->daemons, run.layer), err);
    } else if (run.what == PROBE_COPY) {
        uint32_t expert = run.first_expert % rig->config->catalog->expert_count;
        ok = source_read_expert(rig->source, run.layer, expert, rig->staging, err);
    } else {
        ok = begin_compute(rig, run, err) && source_end_compute(rig->source, err);
    }
    *ns = (double)(clock_now_ns() - start_ns);
    return ok;
}

/* Pinning starts with the first layer, so that has a pinned expert. */
static bool list_copies(const probe_rig *rig, probe_run run, error *err) {
    backend *b = rig->kernel->backend;
    const uint8_t *from[MOST_KERNEL_COPIES];
    uint32_t count = 0;
    for (uint32_t expert = run.first_expert; count < probed_expert_count(rig); expert++) {
        from[count] = host_experts_address(rig->host_experts, run.layer, expert % rig->config->catalog->expert_count);
        if (from[count]) count++;
    }
    copy_kernel_list(rig->kernel, from, count);
    return b->finish(b, QUEUE_COPY, err);
}

/* The device's copies and a local daemon share the RAM bus, so each is timed while the other runs. */
static bool time_side_by_side(const probe_rig *rig, probe_run run, double *ns, error *err) {
    backend *b = rig->kernel->backend;
    uint64_t expert_bytes = rig->config->catalog->layers[run.layer].layout.bytes;
    if (!list_copies(rig, run, err)) return false;
    if (run.what != PROBE_COPY) {
        copy_kernel_queue(rig->kernel, expert_bytes);
        return time_alone(rig, run, ns, err) && b->finish(b, QUEUE_COPY, err);
    }
    if (!begin_compute(rig, run, err)) return false;
    uint64_t start_ns = clock_now_ns();
    copy_kernel_queue(rig->kernel, expert_bytes);
    if (!b->finish(b, QUEUE_COPY, err)) return false;
    *ns = (double)(clock_now_ns() - start_ns) / probed_expert_count(rig);
    return source_end_compute(rig->source, err);
}

static bool probe_daemon(const probe_rig *rig, probe_set set, uint32_t layer, probe_times *times, error *err) {
    const catalog *c = rig->config->catalog;
    bool is_pinned = set == PROBES_COPY_AND_DAEMON;
    uint32_t round_count = is_pinned ? PINNED_ROUNDS : FETCH_ROUNDS;
    probe last = set == PROBES_FETCH ? PROBE_COPY : PROBE_ROWS;
    double best_ns[PROBE_COUNT] = {0};
    probe_run run = {.layer = layer};
    for (uint32_t round = 0; round < round_count; round++) {
        for (run.what = PROBE_COPY; run.what <= last; run.what++) {
            double ns;
            bool ok = is_pinned ? time_side_by_side(rig, run, &ns, err) : time_alone(rig, run, &ns, err);
            if (!ok) return false;
            if (round == 0 || ns < best_ns[run.what]) best_ns[run.what] = ns;
            if (run.what != PROBE_TRIP) run.first_expert += 2 * probed_expert_count(rig);
        }
    }
    *times = (probe_times){
        .trip_ns = best_ns[PROBE_TRIP],
        .copy_ns = MAX(best_ns[PROBE_COPY], 1),
        .experts_ns = best_ns[PROBE_EXPERTS],
        .rows_ns = best_ns[PROBE_ROWS],
        .expert_count = probed_expert_count(rig),
        .rows_each = probed_rows_each(rig),
        .job_rows = PROBED_ROWS,
        .expert_bytes = c->layers[layer].layout.bytes,
        .row_bytes = is_pinned ? 0 : sizeof(float) * c->width,
        .is_client_cpu = !rig->kernel->backend->is_gpu,
    };
    return true;
}

/* One share serves every layer of a step. */
static double find_best_copy_share(const probe_rig *rig, probe_set set, const miss_costs *costs) {
    const catalog *c = rig->config->catalog;
    miss_work one_miss = {.expert_count = 1, .row_count = 1, .moved_rows = 2, .copy_count = 1};
    double computing_gain_ns = 0;
    for (uint32_t layer = 0; layer < c->layer_count; layer++) {
        if (!c->layers[layer].has_experts) continue;
        if (set == PROBES_COPY_AND_DAEMON) return costs_copy_share(&costs[layer], probed_expert_count(rig));
        computing_gain_ns += costs_computing_gain_ns(&costs[layer], one_miss);
    }
    return computing_gain_ns < 0 ? 1 : 0;
}

bool measure_costs(const probe_rig *rig, probe_set set, miss_costs *costs, double *best_copy_share, error *err) {
    const catalog *c = rig->config->catalog;
    *best_copy_share = 0;
    if (set == PROBES_NONE) return true;
    bool is_known[MOST_LAYERS] = {0};
    for (uint32_t first = 0; first < c->layer_count; first++) {
        if (!c->layers[first].has_experts || is_known[first]) continue;
        probe_times times;
        if (!probe_daemon(rig, set, first, &times, err)) return false;
        for (uint32_t layer = first; layer < c->layer_count; layer++) {
            if (!c->layers[layer].has_experts || !source_has_same_daemon(rig->source, first, layer)) continue;
            costs[layer] = costs_from_probes(&times, c->layers[layer].layout.bytes);
            is_known[layer] = true;
        }
    }
    if (set != PROBES_FETCH) *best_copy_share = find_best_copy_share(rig, set, costs);
    return true;
}
