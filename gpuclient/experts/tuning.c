/* The two measured choices: how misses are split between copying and computing, and how many predictions to act on. */
#include "experts/internal.h"

#include <float.h>

enum { TIMING_ROUNDS = 5, TIMED_EXPERTS = 4, TIMED_ROWS = MOST_JOB_ROWS / TIMED_EXPERTS };
enum { PATH_COMPUTE, PATH_COPY, PATH_COMPUTE_ROWS, PATH_COUNT };

enum { FORCED_DEPTH = 4 };

/* Times one path while the other runs too, since they share the RAM bus. Each round takes other experts, which the
 * processor's cache does not hold. */
static bool time_path(experts *x, uint32_t layer, uint32_t round, uint32_t path, uint64_t *elapsed_ns, error *err) {
    backend *b = x->backend;
    uint32_t count = MIN(TIMED_EXPERTS, x->config.top_k), first = (PATH_COUNT * round + path) * 2 * count;
    uint32_t rows = path == PATH_COMPUTE_ROWS ? TIMED_ROWS : 1;
    bool times_copy = path == PATH_COPY;
    wire_compute request = {layer, x->config.acts[layer], 1, count * rows};
    for (uint32_t i = 0; i < request.use_count; i++)
        request.uses[i].expert = (first + count + i / rows) % x->catalog->expert_count;
    slice input = {(const char *)x->pinned.request_inputs, sizeof(float) * x->catalog->width};

    list_landing_copies(x, layer, first, count);
    if (!b->finish(b, QUEUE_COPY, err)) return false;
    if (!times_copy) queue_landing_copies(x, layer);
    uint64_t start_ns = clock_now_ns();
    if (!remote_begin_compute(fleet_requests(x->daemons, layer), &request, &input, 1, err)) return false;
    if (times_copy) {
        start_ns = clock_now_ns();
        queue_landing_copies(x, layer);
        if (!b->finish(b, QUEUE_COPY, err)) return false;
        *elapsed_ns = clock_now_ns() - start_ns;
    }
    if (!remote_end_compute(fleet_requests(x->daemons, layer), x->pinned.reply_rows, err)) return false;
    if (!times_copy) *elapsed_ns = clock_now_ns() - start_ns;
    return b->finish(b, QUEUE_COPY, err);
}

bool choose_copy_share(experts *x, error *err) {
    x->copy_share = x->config.miss == MISS_COPY ? COPY_SHARE_ALL : 0;
    if (x->config.reads_in_place) return true;
    if (!x->host_experts.data && !measure_links(x, err)) return false;
    if (x->config.miss != MISS_AUTO) return true;
    if (!x->host_experts.data && x->pinned.decode_staging && is_copying_a_miss_faster(x))
        x->copy_share = COPY_SHARE_ALL;
    if (!x->stats.pinned_bytes) return true;

    double best_ns[PATH_COUNT] = {DBL_MAX, DBL_MAX, DBL_MAX};
    for (uint32_t i = 0; i < PATH_COUNT * TIMING_ROUNDS; i++) {
        uint64_t elapsed_ns = 0;
        if (!time_path(x, x->pools[0].layers[0], i / PATH_COUNT, i % PATH_COUNT, &elapsed_ns, err)) return false;
        best_ns[i % PATH_COUNT] = MIN(best_ns[i % PATH_COUNT], (double)elapsed_ns + 1);
    }
    x->copy_share = (uint32_t)(COPY_SHARE_ALL * best_ns[PATH_COMPUTE] / (best_ns[PATH_COMPUTE] + best_ns[PATH_COPY]));
    /* A few rows may hide behind the reading of the weights, which many do not. */
    double row_cost = (best_ns[PATH_COMPUTE_ROWS] / best_ns[PATH_COMPUTE] - 1) / (TIMED_ROWS - 1);
    x->row_cost = MAX(row_cost, 1.0 / MOST_JOB_ROWS);
    return true;
}

void start_predicting(experts *x) {
    bool can_miss = experts_measure(&x->config).cache_bytes < x->catalog->host_bytes;
    bool can_gain = can_miss && x->backend->is_gpu && x->config.miss != MISS_COMPUTE && x->stats.pinned_bytes;
    bool is_forced = x->config.prefetch == PREFETCH_ON;
    x->may_predict = (is_forced && x->stats.pinned_bytes) || (x->config.prefetch == PREFETCH_AUTO && can_gain);
    x->sends_hints = x->config.prefetch != PREFETCH_OFF && fleet_reads_disk(x->daemons);
    if (is_forced && !x->may_predict) {
        log_line("notice: no expert is pinned, so --prefetch on only leads a daemon's reads from disk");
    }
    x->tuner = prefetch_start(x->config.top_k);
}

bool is_tuning_predictions(const experts *x) {
    return x->may_predict && x->config.prefetch == PREFETCH_AUTO;
}

uint32_t next_prediction_depth(const experts *x) {
    return is_tuning_predictions(x) ? prefetch_next_depth(&x->tuner) : x->may_predict ? FORCED_DEPTH : 0;
}
