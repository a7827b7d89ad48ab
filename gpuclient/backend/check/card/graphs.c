/* Queues, graphs and early starts. */
#include "backend/check/cases.h"

enum { WIDTH = 32 };

static void run_graph(rig *r, backend_graph *graph) {
    r->b->launch(r->b, graph);
    rig_finish(r, QUEUE_MAIN);
}

static void a_graph_keeps_its_arguments_and_reads_memory_anew(checker *ck) {
    rig *r = rig_open(ck);
    float rows[3][WIDTH] = {{1}, {2}, {3}}, *out = rig_pinned(r, sizeof rows[0]);
    uint32_t *token = rig_pinned(r, sizeof *token);
    matrix table = {.data = rig_upload(r, rows, sizeof rows), .format = FORMAT_F32, .columns = WIDTH, .rows = 3};

    r->b->begin_capture(r->b);
    r->b->ops->look_up(&r->batch, &(look_up_args){.out = out, .table = &table, .tokens = token, .scale = 10.0f});
    backend_graph *graph = rig_end_capture(r);
    table = (matrix){0};
    rig_finish(r, QUEUE_MAIN);
    REQUIRE(ck, out[0] == 0);

    for (*token = 0; *token < 3; ++*token) {
        run_graph(r, graph);
        REQUIRE(ck, out[0] == 10 * rows[*token][0]);
    }
}

static void a_graph_keeps_the_orderings_of_its_queues(checker *ck) {
    rig *r = rig_open(ck);
    backend *b = r->b;
    uint32_t *host = rig_pinned(r, 3 * sizeof *host), *device = rig_zeros(r, 2 * sizeof *device);
    b->begin_capture(b);
    b->copy(b, QUEUE_MAIN, device, host, sizeof *host);
    b->order(b, QUEUE_COPY, QUEUE_MAIN);
    b->copy(b, QUEUE_COPY, device + 1, device, sizeof *host);
    b->order(b, QUEUE_MAIN, QUEUE_COPY);
    b->copy(b, QUEUE_MAIN, host + 1, device + 1, sizeof *host);
    b->copy(b, QUEUE_COPY, host + 2, device + 1, sizeof *host); /* joined only by the graph's end */
    backend_graph *graph = rig_end_capture(r);

    for (host[0] = 1; host[0] < 50; host[0]++) {
        run_graph(r, graph);
        REQUIRE(ck, host[1] == host[0] && host[2] == host[0]);
    }
}

static void a_graph_takes_other_changes_to_a_table_at_each_launch(checker *ck) {
    enum { ENTRIES = 401, STRIDE = 7 };
    static const uint32_t counts[] = {ENTRIES, 0, 1, 129};
    rig *r = rig_open(ck);
    const uint8_t *expected[ENTRIES] = {0}, *targets = rig_zeros(r, MIB);
    table_changes changes = {
        .table = rig_zeros(r, sizeof expected),
        .count = rig_pinned(r, sizeof *changes.count),
        .indices = rig_pinned(r, ENTRIES * sizeof *changes.indices),
        .addresses = rig_pinned(r, sizeof expected),
    };
    r->b->begin_capture(r->b);
    r->b->copy_small(r->b, &(small_copies){.changes = changes});
    backend_graph *graph = rig_end_capture(r);
    for (uint32_t launch = 0; launch < COUNT_OF(counts); launch++) {
        *changes.count = counts[launch];
        for (uint32_t i = 0; i < ENTRIES; i++) {
            changes.indices[i] = (launch + i * STRIDE) % ENTRIES;
            changes.addresses[i] = i % 3 == 1 ? NULL : targets + rig_below(r, MIB);
            if (i < counts[launch]) expected[changes.indices[i]] = changes.addresses[i];
        }
        run_graph(r, graph);
        REQUIRE(ck, memcmp(rig_download(r, changes.table, sizeof expected), expected, sizeof expected) == 0);
    }
}

/* Each kernel adds 1. */
static void a_graph_as_long_as_a_models_step_runs_whole(checker *ck) {
    enum { KERNELS = 900 };
    rig *r = rig_open(ck);
    float *unit = rig_upload(r, (float[WIDTH]){1}, sizeof(float[WIDTH])), count;
    activation in = rig_activation(r, 1, WIDTH);
    product p = {.weights = {.data = (uint8_t *)unit, .format = FORMAT_F32, .columns = WIDTH, .rows = 1},
                 .out = rig_zeros(r, sizeof count),
                 .residual_scale = 1};
    RUN(r, norm, &(norm_args){.out = in, .in = unit});
    r->b->begin_capture(r->b);
    for (int i = 0; i < KERNELS; i++) {
        r->b->ops->multiply(&r->batch, &(multiply_args){.products = &p, .count = 1, .in = in});
    }
    run_graph(r, rig_end_capture(r));
    rig_copy(r, &count, p.out, sizeof count);
    if (count != KERNELS) check_fail(ck, "its %d kernels counted to %g", KERNELS, count);
}

static void a_wait_spoils_a_capture_but_not_the_next(checker *ck) {
    rig *r = rig_open(ck);
    backend *b = r->b;
    error err;
    uint32_t *host = rig_pinned(r, sizeof *host), *device = rig_zeros(r, sizeof *device);
    b->begin_capture(b);
    bool has_waited = b->finish(b, QUEUE_MAIN, &err);
    backend_graph *spoiled = b->end_capture(b, &err);
    REQUIRE(ck, !has_waited && !spoiled && strstr(err.message, "capture"));

    *host = 1;
    b->begin_capture(b);
    b->copy(b, QUEUE_MAIN, host, device, sizeof *host);
    run_graph(r, rig_end_capture(r));
    REQUIRE(ck, *host == 0);
}

static void a_refused_launch_is_reported_once_by_name(checker *ck) {
    rig *r = rig_open(ck);
    error err;
    r->batch.token_count = 0;
    r->b->ops->soft_cap(&r->batch, &(soft_cap_args){.logits = rig_zeros(r, 4), .vocabulary = 1, .cap = 1.0f});
    REQUIRE(ck, !r->b->finish(r->b, QUEUE_MAIN, &err) && strstr(err.message, "soft_cap"));
    rig_finish(r, QUEUE_MAIN);
}

/* Products and small ops with no wait between them. Each reads what the one before wrote, and overwrites its input. */
static void play_dependent_kernels(rig *r, const void *argument) {
    enum { ROUNDS = 4, LAUNCHES = 2 };
    bool is_captured = *(const bool *)argument && r->b->is_gpu && r->batch.ops;
    size_t count = (size_t)r->token_count * TILE_ELEMENTS;
    float *stream = rig_floats(r, count, -1, 1);
    product p = {
        .weights = rig_matrix(r, FORMAT_Q4_K, TILE_ELEMENTS, TILE_ELEMENTS), .out = stream, .residual_scale = 0.5f};
    activation in = rig_activation(r, r->token_count, TILE_ELEMENTS);
    const op_batch *batch = &r->batch;

    if (is_captured) r->b->begin_capture(r->b);
    for (int round = 0; batch->ops && round < (is_captured ? ROUNDS : ROUNDS * LAUNCHES); round++) {
        batch->ops->norm(batch, &(norm_args){.out = in, .in = stream});
        batch->ops->multiply(batch, &(multiply_args){.products = &p, .count = 1, .in = in});
    }
    backend_graph *graph = is_captured ? rig_end_capture(r) : NULL;
    for (int launch = 0; graph && launch < LAUNCHES; launch++) r->b->launch(r->b, graph);
    rig_record(r, "stream", stream, count, EXACT);
}

static void check_dependent_kernels(checker *ck) {
    error err;
    for (int in_graph = 0; in_graph < 2; in_graph++) {
        check_context(ck, "%s a graph", in_graph ? "in" : "outside");
        check_call(ck, backend_check_steps(ck->b, in_graph, &err), &err);
        for (uint32_t tokens = 1; tokens <= 2; tokens++) {
            check_scene(ck, play_dependent_kernels, &(bool){in_graph},
                        (scene_shape){.token_count = tokens, .is_one_batch = true});
        }
    }
}

static void kernels_run_in_order(checker *ck) {
    if (ck->b->starts_early) *ck->b->starts_early = false;
    check_dependent_kernels(ck);
}

static void kernels_that_start_early_run_in_order(checker *ck) {
    if (ck->b->starts_early && *ck->b->starts_early) {
        check_dependent_kernels(ck);
    } else {
        error_set(&ck->detail, "no kernel starts early with this card, driver, build and flags");
    }
}

const check_case graph_checks[] = {
    NAMED(a_graph_keeps_its_arguments_and_reads_memory_anew),
    NAMED(a_graph_keeps_the_orderings_of_its_queues),
    NAMED(a_graph_takes_other_changes_to_a_table_at_each_launch),
    NAMED(a_graph_as_long_as_a_models_step_runs_whole),
    NAMED(a_wait_spoils_a_capture_but_not_the_next),
    NAMED(a_refused_launch_is_reported_once_by_name),
    NAMED(kernels_run_in_order),
    NAMED(kernels_that_start_early_run_in_order),
    {0},
};
