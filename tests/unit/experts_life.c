/* The experts and their back end are destroyed and made again, while the fleet and the history stay. */
#include "experts/experts.h"

#include "unit/daemon_rig.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOP_K = 2, EARLY_EXPERT = 1, LATE_EXPERT = 4, TOTAL_COUNT = TOY_LAYERS * TOY_EXPERTS };

typedef struct {
    daemon_rig rig;
    const char *endpoint;
    fleet *daemons;
    experts_config config;

    backend *backend; /* these three end with each unload */
    void *workspace;
    experts *experts;
} client;

static void open_client(client *c, miss_mode miss, uint64_t pin_bytes) {
    error err;
    *c = (client){.rig = rig_start(1)};
    const catalog *model = c->rig.toy.catalog;
    remote_config common = {.catalog = model, .timeout_ns = PATIENCE_NS, .is_quiet = true};
    c->endpoint = c->rig.endpoint;
    CHECK_OK(c->daemons = fleet_open(&common, &c->endpoint, 1, &err), err);
    CHECK_OK(fleet_join(c->daemons, model, &err), err);
    c->config = (experts_config){
        .catalog = model,
        .top_k = TOP_K,
        .step_tokens = 1,
        .ubatch_tokens = 1,
        .miss = miss,
        .prefetch = PREFETCH_OFF,
        .pin_bytes = pin_bytes,
    };
    CHECK_OK(c->config.history = use_history_open(model, TOP_K, false, &err), err);
    CHECK_OK(experts_list_pools(&c->config, &err), err);
    experts_size_cache_by_count(&c->config, TOP_K);
}

static void close_client(client *c) {
    use_history_close(c->config.history);
    fleet_close(c->daemons);
    rig_stop(&c->rig);
}

static void load(client *c, bool uses_graphs) {
    error err;
    CHECK_OK(c->backend = backend_open_cpu(1, &err), err);
    CHECK_OK(c->workspace = c->backend->allocate(c->backend, MIB, &err), err);
    CHECK_OK(c->experts = experts_create(&c->config, c->backend, &err), err);
    CHECK_OK(experts_connect(c->experts, c->daemons, uses_graphs, &err), err);
}

static void unload(client *c) {
    experts_destroy(c->experts);
    c->backend->destroy(c->backend);
}

static op_batch one_token(const client *c) {
    return (op_batch){.ops = c->backend->ops, .context = c->backend->context, .token_count = 1};
}

/* Routes a fixed input to `first_expert` and the one after it. */
static experts_call begin_layer(client *c, uint32_t layer, uint32_t first_expert) {
    static const routing softmax = {0};
    op_batch batch = one_token(c);
    arena workspace = {.base = c->workspace};
    float *input = arena_take(&workspace, TOY_WIDTH, sizeof(float));
    float *logits = arena_take(&workspace, TOY_EXPERTS, sizeof(float));
    for (int i = 0; i < TOY_WIDTH; i++) input[i] = (float)(i % 7 - 3);
    for (uint32_t i = 0; i < TOY_EXPERTS; i++) logits[i] = i == first_expert || i == first_expert + 1 ? 1 : 0;
    experts_call call = {
        .path = EXPERTS_DECODE,
        .layer = layer,
        .top_k = TOP_K,
        .catalog = c->config.catalog,
        .in = {.width = TOY_WIDTH},
        .router = {.logits = logits, .rule = &softmax},
    };
    call.in.values = arena_take(&workspace, TOY_WIDTH, sizeof(float));
    call.in.packed = arena_take(&workspace, 1, packed_bytes(TOY_WIDTH));
    batch.ops->norm(&batch, &(norm_args){.out = call.in, .in = input});
    experts_begin(c->experts, &batch, &workspace, &call);
    return call;
}

static void begin_step(client *c) {
    small_copies inputs = {0};
    experts_begin_step(c->experts, 1);
    experts_list_step_inputs(c->experts, &inputs);
    c->backend->copy_small(c->backend, &inputs);
    experts_tend_cache(c->experts);
}

typedef struct {
    _Alignas(16) float rows[TOY_LAYERS][TOY_WIDTH];
} step_output;

static step_output run_step(client *c, uint32_t first_expert) {
    step_output out = {0};
    op_batch batch = one_token(c);
    begin_step(c);
    for (uint32_t layer = 1; layer < TOY_LAYERS; layer++) {
        experts_call call = begin_layer(c, layer, first_expert);
        experts_merge(c->experts, &batch, &call, (merge_args){.out = out.rows[layer]});
    }
    experts_queue_read_back(c->experts);
    bool must_resume;
    error err;
    CHECK_OK(experts_end_step(c->experts, 1, 1, &must_resume, &err), err);
    CHECK(!must_resume && out.rows[1][0] != 0);
    return out;
}

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks);
    int count = 0;
    for (const struct dirent *task = readdir(tasks); task; task = readdir(tasks)) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static bool is_writable(const void *address) {
    buffer maps = {0};
    error err;
    CHECK_OK(buffer_read_file(&maps, "/proc/self/maps", 16 * MIB, &err), err);
    char start[32];
    snprintf(start, sizeof start, "\n%" PRIxPTR "-", (uintptr_t)address);
    const char *line = strstr(maps.data, start);
    CHECK(line);
    bool result = strncmp(strchr(line, ' '), " rw", 3) == 0;
    buffer_free(&maps);
    return result;
}

TEST(a_second_load_starts_with_the_experts_that_were_cached_even_if_others_were_used_more) {
    for (uint64_t pin_bytes = 0; pin_bytes <= GIB; pin_bytes += GIB) {
        test_context("--pin %" PRIu64, pin_bytes);
        client c;
        open_client(&c, MISS_COPY, pin_bytes);
        load(&c, false);
        for (int i = 0; i < 150; i++) run_step(&c, EARLY_EXPERT);
        step_output before;
        for (int i = 0; i < 50; i++) before = run_step(&c, LATE_EXPERT);
        unload(&c);

        load(&c, false);
        step_output after = run_step(&c, LATE_EXPERT);
        experts_stats stats = experts_report(c.experts);
        CHECK(stats.uses == (uint64_t)TOP_K * (TOY_LAYERS - 1) && stats.hits == stats.uses);
        CHECK_BYTES_EQ((const char *)&before, (const char *)&after, sizeof after);
        unload(&c);

        expert_uses totals[TOTAL_COUNT];
        use_history_list(c.config.history, totals);
        CHECK(totals[TOY_EXPERTS + EARLY_EXPERT].uses == 150 && totals[TOY_EXPERTS + LATE_EXPERT].uses == 51);
        close_client(&c);
    }
}

/* The last step before the failure has admitted two experts of each layer, and evicted two. */
TEST(the_tables_changes_outlast_a_step_that_never_reached_the_device) {
    client c;
    error err;
    open_client(&c, MISS_COPY, GIB);
    load(&c, false);
    run_step(&c, EARLY_EXPERT);
    step_output before = run_step(&c, EARLY_EXPERT);
    run_step(&c, LATE_EXPERT);
    experts_begin_step(c.experts, 1);
    CHECK_OK(experts_disconnect(c.experts, &err), err);
    CHECK_OK(experts_connect(c.experts, c.daemons, false, &err), err);

    uint64_t copied_count = experts_report(c.experts).copied;
    run_step(&c, LATE_EXPERT);
    CHECK_EQ(experts_report(c.experts).copied, copied_count);
    step_output after = run_step(&c, EARLY_EXPERT);
    CHECK_GT(experts_report(c.experts).copied, copied_count);
    CHECK_BYTES_EQ((const char *)&before, (const char *)&after, sizeof after);
    unload(&c);
    close_client(&c);
}

TEST(an_unload_leaves_no_thread) {
    client c;
    open_client(&c, MISS_COMPUTE, 0);
    load(&c, true);
    run_step(&c, LATE_EXPERT);
    int running_count = count_threads();
    unload(&c);
    /* The fetcher and the mailbox thread. A thread may stay listed for a moment after it was joined. */
    for (uint64_t start_ns = clock_now_ns(); count_threads() != running_count - 2;) wait_a_moment(start_ns);
    close_client(&c);
}

TEST(an_unload_in_mid_request_leaves_the_fleet_as_it_found_it) {
    client c;
    open_client(&c, MISS_COMPUTE, GIB);
    error err;
    region mapping;
    CHECK_OK(fleet_map_experts(c.daemons, &mapping, &err), err);
    load(&c, false);
    CHECK(!is_writable(mapping.data));
    begin_step(&c);
    begin_layer(&c, 1, LATE_EXPERT);
    unload(&c);

    CHECK(is_writable(mapping.data)); /* or some cards could not pin it again */
    CHECK_EQ(status_of(fleet_requests(c.daemons, 1)).compute_count, 1);
    load(&c, false);
    run_step(&c, LATE_EXPERT);
    CHECK_GT(experts_report(c.experts).computed, 0);
    unload(&c);
    close_client(&c);
}
