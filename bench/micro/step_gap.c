/* Times the host's work between two decode steps, for which a card stands idle. The engine runs a blank model on the
 * CPU back end, whose calls are watched. Routes are drawn at random. The arithmetic is left out, the daemon's too:
 * beside a card this thread does none, and so keeps its processor's caches. */
#include "blank/blank.h"
#include "engine/engine.h"
#include "tool/tool.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
    "Usage: step_gap\n\n"
    "Prints, as JSON, the microseconds from the end of one decode step's wait to the launch of the next, and the "
    "bytes\n"
    "of the slot table's changes that a step brings. The model has Qwen3.6's 40 layers of 256 experts, with 8 chosen\n"
    "and 132 cached. There are figures for copied and for computed misses, and the worse of the two.\n";

enum { LAYERS = 40, EXPERTS = 256, TOP_K = 8, CACHED = 132, WARMING_STEPS = 256, TIMED_STEPS = 512 };
/* Popularity falls by e over so many experts, and one choice in REPEAT_PERIOD is the last token's. That gives about the
 * hits of recorded traces. */
enum { POPULARITY_SCALE = 54, REPEAT_PERIOD = 3, SCATTER = 37 };

typedef struct {
    double gap_us, table_bytes, hit_rate;
} figures;

typedef struct {
    ops table; /* first, so that a batch's or the back end's `ops` leads here */
    backend plain;
    uint64_t seed, route_count;
    uint32_t routes[LAYERS][TOP_K];
    uint64_t waited_ns, gap_ns, table_bytes;
} watcher;

static watcher *watcher_of(const ops *table) {
    return (watcher *)table;
}

static bool is_among(const uint32_t *ids, uint32_t count, uint32_t id) {
    for (uint32_t i = 0; i < count; i++) {
        if (ids[i] == id) return true;
    }
    return false;
}

static uint32_t draw_expert(watcher *w, uint32_t last_choice) {
    if (random_next(&w->seed) % REPEAT_PERIOD == 0) return last_choice;
    return (uint32_t)(-POPULARITY_SCALE * log(1.0 - random_fraction(&w->seed))) * SCATTER % EXPERTS;
}

static void route_at_random(const op_batch *batch, const route_args *a) {
    watcher *w = watcher_of(batch->ops);
    uint32_t *ids = w->routes[w->route_count++ % LAYERS];
    for (uint32_t rank = 0; rank < TOP_K; rank++) {
        do {
            ids[rank] = draw_expert(w, ids[rank]);
        } while (is_among(ids, rank, ids[rank]));
        a->ids[rank] = ids[rank];
        a->weights[rank] = 1.0f / TOP_K;
    }
}

static void dispatch_and_reply(const op_batch *batch, const dispatch_args *a) {
    watcher_of(batch->ops)->plain.ops->dispatch(batch, a);
    a->box->reply = a->box->request;
}

static bool note_wait(backend *b, queue which, error *err) {
    watcher *w = watcher_of(b->ops);
    bool ok = w->plain.finish(b, which, err);
    if (which == QUEUE_MAIN) w->waited_ns = clock_now_ns();
    return ok;
}

/* The step's inputs are queued where a graph would be launched. */
static void note_launch(backend *b, const small_copies *list) {
    watcher *w = watcher_of(b->ops);
    const table_changes *c = &list->changes;
    if (c->table) {
        w->gap_ns = clock_now_ns() - w->waited_ns;
        w->table_bytes = sizeof *c->count + *c->count * (sizeof *c->indices + sizeof *c->addresses);
    }
    w->plain.copy_small(b, list);
}

#define DEFINE_SKIPPED(name)                                                                                           \
    static OP_SIGNATURE(skip_##name, name) {                                                                           \
        (void)batch, (void)a;                                                                                          \
    }
EACH_OP(DEFINE_SKIPPED)
#define SKIPPED_ENTRY(name) .name = skip_##name,

static void watch(watcher *w, backend *b) {
    *w = (watcher){.table = {EACH_OP(SKIPPED_ENTRY)}, .plain = *b, .seed = 1};
    w->table.route = route_at_random;
    w->table.dispatch = dispatch_and_reply;
    b->ops = &w->table;
    b->finish = note_wait;
    b->copy_small = note_launch;
}

static bool step(engine *e, error *err) {
    if (!engine_step(e, &(token_run){.tokens = &(uint32_t){0}, .token_count = 1}, 1, err)) return false;
    engine_commit(e, 0, 1);
    return true;
}

static bool time_steps(engine *e, watcher *w, figures *out, error *err) {
    for (int i = 0; i < WARMING_STEPS; i++) {
        if (!step(e, err)) return false;
    }
    experts_stats before = engine_report(e).experts;
    double gaps_us[TIMED_STEPS], table_bytes[TIMED_STEPS];
    for (int i = 0; i < TIMED_STEPS; i++) {
        w->table_bytes = 0;
        if (!step(e, err)) return false;
        if (!w->table_bytes || !w->waited_ns) return error_set(err, "a step's launch or wait went unseen");
        gaps_us[i] = (double)w->gap_ns / 1000;
        table_bytes[i] = (double)w->table_bytes;
    }
    experts_stats after = engine_report(e).experts;
    *out = (figures){
        .gap_us = tool_median(gaps_us, TIMED_STEPS),
        .table_bytes = tool_median(table_bytes, TIMED_STEPS),
        .hit_rate = (double)(after.hits - before.hits) / (double)(after.uses - before.uses),
    };
    return true;
}

static choice given(uint64_t value) {
    return (choice){.value = value, .source = FROM_FLAG};
}

static bool measure(const char *path, miss_mode miss, figures *out, error *err) {
    engine_config config = {.model_path = path, .thread_count = 1};
    config.settings = (plan_settings){
        .context = given(0),
        .device_layers = given(0),
        .embeddings = given(EMBEDDINGS_IN_FILE),
        .cache_experts = given(CACHED),
        .miss = given(miss),
        .prefetch = given(PREFETCH_OFF),
    };
    watcher w;
    engine *e = engine_open(&config, err);
    bool ok = e && engine_make_plan(e, &(plan_extras){0}, err) && engine_load(e, err);
    if (ok) watch(&w, engine_backend(e));
    ok = ok && time_steps(e, &w, out, err);
    engine_close(e);
    return ok;
}

static bool measure_both(figures *copied, figures *computed, error *err) {
    const char *folder = getenv("TMPDIR");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/step_gap.XXXXXX", folder && *folder ? folder : "/tmp");
    int fd = mkstemp(path);
    if (fd < 0) return error_from_errno(err, "%s", path);
    blank_shape shape = {
        .layer_count = LAYERS, .expert_count = EXPERTS, .top_k = TOP_K, .context = WARMING_STEPS + TIMED_STEPS};
    bool ok = blank_write(fd, shape, err);
    close(fd);
    ok = ok && measure(path, MISS_COPY, copied, err) && measure(path, MISS_COMPUTE, computed, err);
    unlink(path);
    return ok;
}

static void print_figures(const char *name, figures f) {
    printf(", \"%s\": {\"gap_us\": %.1f, \"table_bytes\": %.0f, \"hit_rate\": %.3f}", name, f.gap_us, f.table_bytes,
           f.hit_rate);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        bool wants_help = strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "--help") == 0;
        fputs(usage, wants_help ? stdout : stderr);
        return wants_help ? 0 : 2;
    }
    figures copied = {0}, computed = {0};
    error err;
    if (!measure_both(&copied, &computed, &err)) {
        log_line("step_gap: %s", err.message);
        return 1;
    }
    printf("{\"gap_us\": %.1f, \"table_bytes\": %.0f", MAX(copied.gap_us, computed.gap_us),
           MAX(copied.table_bytes, computed.table_bytes));
    print_figures("copy", copied);
    print_figures("compute", computed);
    printf("}\n");
    return 0;
}
