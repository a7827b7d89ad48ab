/* Small ops that follow one another with no wait between them. In a step a GPU runs them as one kernel, which
 * must change no bit. */
#include "backend/check/cases.h"

#define TOLERANCE 2e-5f /* three norms in a row */
enum { TOP_K = 2 };

typedef struct {
    uint32_t width;
    uint64_t op_mask; /* the start-up check leaves out what the model lacks */
} chain_case;

/* More ops than a chain has links, and widths that differ. The widest gate takes two blocks, and so ends a chain. */
static void play_chain(rig *r, const void *argument) {
    const chain_case *c = argument;
    bool routes = c->op_mask & OP_BIT(route), adds = c->op_mask & OP_BIT(add_norm), gates = c->op_mask & OP_BIT(gate);
    size_t width = c->width, tokens = r->token_count;
    const uint32_t narrow = 32;
    const float *rows = rig_floats(r, TOP_K * tokens * width, -1, 1), *outputs[MOST_USES];
    for (size_t use = 0; use < tokens * TOP_K; use++) outputs[use] = rows + use * width;
    const float *const *use_outputs = rig_upload(r, outputs, tokens * TOP_K * sizeof *outputs);
    const float *weights = rig_floats(r, tokens * TOP_K, 0, 1), *norm = rig_floats(r, width, 0.5f, 2);
    float *stream = rig_floats(r, tokens * width, -1, 1), *branch = rig_floats(r, tokens * width, -1, 1);
    activation wide = rig_activation(r, tokens, width), thin = rig_activation(r, tokens, narrow);
    activation gated = rig_activation(r, tokens, width);
    const float *thin_in = rig_floats(r, tokens * narrow, -1, 1);
    uint32_t *ids = rig_dirty(r, tokens * TOP_K * sizeof *ids);
    float *routed = rig_dirty(r, tokens * TOP_K * sizeof *routed);

    FOR_EACH_BATCH(r, t) {
        const op_batch *batch = &r->batch;
        const ops *op = batch->ops;
        if (!op) continue;
        float *b = branch + t * width, *x = stream + t * width;
        if (routes) {
            op->merge(batch, &(merge_args){.out = b,
                                           .width = width,
                                           .top_k = TOP_K,
                                           .use_outputs = use_outputs + t * TOP_K,
                                           .weights = weights + t * TOP_K,
                                           .rows = rows + t * TOP_K * width});
        }
        if (adds) {
            add_norm_args a = {
                .out = b, .in = b, .weight = norm, .width = width, .rows_per_token = 1, .epsilon = 1e-6f, .scale = 1};
            op->add_norm(batch, &a);
            a.out = x;
            a.base = x;
            a.scale = 0.5f;
            op->add_norm(batch, &a);
        }
        op->norm(batch,
                 &(norm_args){
                     .out = activation_from(thin, t), .in = thin_in + t * narrow, .weight = norm, .epsilon = 1e-6f});
        if (routes) {
            op->route(batch, &(route_args){.ids = ids + t * TOP_K,
                                           .weights = routed + t * TOP_K,
                                           .logits = thin.values + t * narrow,
                                           .expert_count = narrow,
                                           .top_k = TOP_K});
        }
        op->norm(batch, &(norm_args){.out = activation_from(wide, t), .in = x, .weight = norm, .epsilon = 1e-6f});
        if (gates) {
            op->gate(batch, &(gate_args){.out = activation_from(gated, t),
                                         .act = {.kind = ACT_SILU},
                                         .gate = x,
                                         .up = b,
                                         .up_stride = width});
        }
        rig_after_op(r);
    }
    rig_record_activation(r, "wide", wide, TOLERANCE);
    rig_record_activation(r, "thin", thin, TOLERANCE);
    if (gates) rig_record_activation(r, "gated", gated, TOLERANCE);
    if (!routes) return;
    rig_record(r, "ids", ids, tokens * TOP_K, EXACT);
    rig_record(r, "weights", routed, tokens * TOP_K, TOLERANCE);
}

static void neighbours_give_the_same_bits_for_one_token_as_in_a_batch(checker *ck) {
    static const uint32_t widths[] = {64, 288, 4128};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        check_context(ck, "width %u", widths[i]);
        check_scene(ck, play_chain, &(chain_case){widths[i], EVERY_OP}, (scene_shape){.token_count = 2});
    }
}

static uint64_t launches_so_far(const rig *r) {
    return r->b->is_gpu ? r->b->count(r->b).kernel_launches : 0;
}

/* Waits for the ops that were queued since `before`. */
static void expect_launches(rig *r, uint64_t before, uint64_t count) {
    rig_after_op(r);
    uint64_t launches = launches_so_far(r) - before;
    if (r->b->is_gpu && launches != count) {
        check_fail(r->ck, "the ops took %" PRIu64 " kernels, and should take %" PRIu64, launches, count);
    }
}

/* ---- A layer's two chains: gate, route and dispatch; and then wait, merge and norm. */

enum { WIDTH = 64, EXPERTS = 12, CACHED_EXPERTS = 7 };

/* The other experts are the host's to compute, whose reply is there already. */
static dispatch_args layer_dispatch(rig *r) {
    size_t tokens = r->token_count, output_count = tokens * TOP_K * WIDTH;
    const uint8_t *cached[EXPERTS] = {0}, *cache = rig_dirty(r, CACHED_EXPERTS);
    for (int e = 0; e < CACHED_EXPERTS; e++) cached[e] = cache + e;
    dispatch_args a = {.expert_count = EXPERTS, .top_k = TOP_K, .width = WIDTH};
    a.cached = rig_upload(r, cached, sizeof cached);
    a.host_addresses = rig_zeros(r, sizeof cached);
    a.ring = rig_zeros(r, sizeof *a.ring);
    a.state = rig_zeros(r, sizeof *a.state);
    a.inputs = rig_floats(r, tokens * WIDTH, -1, 1);
    a.rows = rig_floats(r, output_count, -1, 1);
    a.request_inputs = rig_pinned(r, tokens * WIDTH * sizeof(float));
    float *replies = rig_pinned(r, output_count * sizeof(float));
    a.reply_rows = memcpy(replies, rig_host_floats(r, output_count, -1, 1), output_count * sizeof(float));
    a.box = rig_pinned(r, sizeof *a.box);
    a.box->reply = 1;
    return a;
}

static void play_layer(rig *r, const void *argument) {
    (void)argument;
    size_t tokens = r->token_count, uses = tokens * TOP_K;
    dispatch_args placing = layer_dispatch(r);
    route_args route = {.expert_count = EXPERTS, .top_k = TOP_K, .logits = rig_floats(r, tokens * EXPERTS, -4, 4)};
    placing.ids = route.ids = rig_dirty(r, uses * sizeof(uint32_t));
    route.weights = rig_dirty(r, uses * sizeof(float));
    float *stream = rig_floats(r, tokens * WIDTH, -1, 1);
    const float *norm = rig_floats(r, WIDTH, 0.5f, 2);
    activation gated = rig_activation(r, tokens, WIDTH), normed = rig_activation(r, tokens, WIDTH);

    const op_batch *batch = &r->batch;
    const ops *op = batch->ops;
    if (op) {
        uint64_t before = launches_so_far(r);
        op->gate(batch, &(gate_args){.out = gated, .gate = stream, .up = placing.inputs, .up_stride = WIDTH});
        op->route(batch, &route);
        op->dispatch(batch, &placing);
        op->await_reply(batch, &(await_reply_args){.state = placing.state, .box = placing.box});
        op->merge(batch, &(merge_args){.out = stream,
                                       .residual_scale = 1,
                                       .width = WIDTH,
                                       .top_k = TOP_K,
                                       .use_outputs = placing.state->use_outputs,
                                       .weights = route.weights,
                                       .shared = gated.values,
                                       .rows = placing.rows});
        op->norm(batch, &(norm_args){.out = normed, .in = stream, .weight = norm, .epsilon = 1e-6f});
        expect_launches(r, before, 2);
    }
    if (r->is_live && tokens == MOST_STEP_TOKENS) REQUIRE(r->ck, placing.box->request == 1);
    rig_record(r, "ids", route.ids, uses, EXACT);
    rig_record(r, "totals", &placing.state->totals, sizeof(dispatch_counts) / sizeof(uint32_t), EXACT);
    rig_record(r, "stream", stream, tokens * WIDTH, TOLERANCE);
    rig_record_activation(r, "normed", normed, TOLERANCE);
}

static void a_layer_takes_two_chains_for_any_number_of_tokens(checker *ck) {
    static const uint32_t counts[] = {1, 2, 5, MOST_STEP_TOKENS};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        check_context(ck, "%u tokens", counts[i]);
        check_scene(ck, play_layer, NULL, (scene_shape){.token_count = counts[i], .is_one_batch = true});
    }
}

/* ---- An op, and then one that writes over one of its arrays in rows of another width, as when workspace is reused. */

enum { REUSE_TOKENS = 3, NARROW = 32, MOST_ARRAYS = 5, ARRAY_FLOATS = 512, MARGIN = 48 };

typedef struct {
    const char *name;
    void (*queue)(rig *r, float *const *arrays);
    uint32_t array_count;
    bool packs; /* into array 0 */
} first_op;

static void queue_merge(rig *r, float *const *a) {
    const float *outputs[REUSE_TOKENS * TOP_K];
    for (size_t use = 0; use < COUNT_OF(outputs); use++) outputs[use] = a[1] + use * NARROW;
    r->batch.ops->merge(&r->batch, &(merge_args){.out = a[0],
                                                 .width = NARROW,
                                                 .top_k = TOP_K,
                                                 .use_outputs = rig_upload(r, outputs, sizeof outputs),
                                                 .rows = a[1],
                                                 .weights = a[2],
                                                 .shared = a[3],
                                                 .shared_gate = a[4]});
}

static void queue_norm(rig *r, float *const *a) {
    r->batch.ops->norm(&r->batch, &(norm_args){.out = {.packed = a[0], .values = a[1], .width = NARROW}, .in = a[2]});
}

static void queue_add_norm(rig *r, float *const *a) {
    add_norm_args args = {
        .out = a[0], .base = a[1], .in = a[2], .weight = a[3], .width = NARROW, .rows_per_token = 1, .scale = 1};
    r->batch.ops->add_norm(&r->batch, &args);
}

static void queue_gate(rig *r, float *const *a) {
    activation out = {.packed = a[0], .values = a[1], .width = NARROW};
    r->batch.ops->gate(&r->batch, &(gate_args){.out = out, .gate = a[2], .up = a[3], .up_stride = 2 * NARROW});
}

static void queue_route(rig *r, float *const *a) {
    route_args args = {
        .ids = (uint32_t *)a[0], .weights = a[1], .logits = a[2], .expert_count = NARROW, .top_k = TOP_K};
    r->batch.ops->route(&r->batch, &args);
}

typedef struct {
    first_op first;
    uint32_t overwritten; /* the last array is none of the first op's */
} reuse_case;

static void play_reuse(rig *r, const void *argument) {
    const reuse_case *c = argument;
    const size_t float_count = (size_t)(MOST_ARRAYS + 1) * ARRAY_FLOATS;
    float *pool = rig_floats(r, float_count, -1, 1), *arrays[MOST_ARRAYS + 1];
    for (size_t i = 0; i < COUNT_OF(arrays); i++) arrays[i] = pool + i * ARRAY_FLOATS + MARGIN;
    const float *in = rig_floats(r, (size_t)REUSE_TOKENS * WIDTH, -1, 1);
    add_norm_args second = {.out = arrays[c->overwritten] - MARGIN,
                            .in = in,
                            .weight = in,
                            .width = WIDTH,
                            .rows_per_token = 1,
                            .scale = 1};
    if (r->batch.ops) {
        uint64_t before = launches_so_far(r);
        c->first.queue(r, arrays);
        r->batch.ops->add_norm(&r->batch, &second);
        expect_launches(r, before, c->overwritten == MOST_ARRAYS ? 1 : 2);
    }
    size_t skipped = c->first.packs ? ARRAY_FLOATS : 0; /* a packed form is the back end's own */
    rig_record(r, "arrays", pool + skipped, float_count - skipped, TOLERANCE);
}

static void an_op_that_overwrites_another_tokens_rows_starts_a_new_kernel(checker *ck) {
    static const first_op firsts[] = {{"merge", queue_merge, 5},
                                      {"norm", queue_norm, 3, true},
                                      {"add_norm", queue_add_norm, 3},
                                      {"gate", queue_gate, 4, true},
                                      {"route", queue_route, 3}};
    for (const first_op *first = firsts; first < firsts + COUNT_OF(firsts); first++) {
        for (uint32_t i = 0; i <= first->array_count; i++) {
            reuse_case c = {*first, i < first->array_count ? i : MOST_ARRAYS};
            check_context(ck, "array %u of %s", c.overwritten, first->name);
            check_scene(ck, play_reuse, &c, (scene_shape){.token_count = REUSE_TOKENS, .is_one_batch = true});
        }
    }
}

const check_case chain_checks[] = {
    NAMED(neighbours_give_the_same_bits_for_one_token_as_in_a_batch),
    NAMED(a_layer_takes_two_chains_for_any_number_of_tokens),
    NAMED(an_op_that_overwrites_another_tokens_rows_starts_a_new_kernel),
    {0},
};

static void try_chain(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_chain, &(chain_case){288, check->needs->op_mask}, check->shape);
}

const op_check_plan chain_start_up[] = {
    {.kernel = "chain", .op_bit = OP_BIT(norm), .function = try_chain, .decode_counts = {2}},
    {0},
};
