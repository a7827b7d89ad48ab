/* Small ops that follow one another with no wait between them. With one token a GPU runs them as one kernel, and the
 * bits must be those of a batch. */
#include "backend/check/cases.h"

#define TOLERANCE 2e-5f /* three norms in a row */
enum { TOP_K = 2 };

typedef struct {
    uint32_t width;
    uint64_t op_mask; /* the start-up check leaves out what the model lacks */
} chain_case;

/* More ops than a chain has links, of widths that differ. The widest gate takes two blocks, and so ends a chain. */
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
                                           .weights = weights + t * TOP_K});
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

const check_case chain_checks[] = {
    NAMED(neighbours_give_the_same_bits_for_one_token_as_in_a_batch),
    {0},
};

static void try_chain(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_chain, &(chain_case){288, check->needs->op_mask}, check->shape);
}

const op_check_plan chain_start_up[] = {
    {.kernel = "chain", .op_bit = OP_BIT(norm), .function = try_chain, .decode_counts = {1}},
    {0},
};
