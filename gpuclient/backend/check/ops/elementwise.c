/* norm, add_norm, gate, merge and soft_cap. */
#include "backend/check/cases.h"

/* A few roundings of a sum or of a library function. */
#define TOLERANCE 4e-6f

static const scene_shape shapes[] = {{1}, {5}, {16}, {19, .is_prefill = true}};

typedef struct {
    uint32_t width, variant;
} variant_case;

static void check_variants(checker *ck, scene *play, uint32_t variant_count) {
    static const uint32_t widths[] = {32, 288, 2304};
    for (uint32_t i = 0; i < variant_count * COUNT_OF(widths); i++) {
        variant_case c = {widths[i % COUNT_OF(widths)], i / COUNT_OF(widths)};
        scene_shape shape = shapes[i % COUNT_OF(shapes)];
        check_context(ck, "variant %u, width %u, %u tokens", c.variant, c.width, shape.token_count);
        check_scene(ck, play, &c, shape);
    }
}

/* Variants: a plain norm, a copy, and inputs so small that epsilon matters. */
static void play_norm(rig *r, const void *argument) {
    const variant_case *c = argument;
    float size = c->variant == 2 ? 1e-3f : 30;
    const float *in = rig_floats(r, (size_t)r->token_count * c->width, -size, size);
    const float *weight = c->variant == 1 ? NULL : rig_floats(r, c->width, -2, 2);
    activation out = rig_activation(r, r->token_count, c->width);
    FOR_EACH_BATCH(r, t) {
        RUN(r, norm,
            &(norm_args){.out = activation_from(out, t), .in = in + t * c->width, .weight = weight, .epsilon = 1e-6f});
    }
    rig_record_activation(r, "out", out, weight ? TOLERANCE : EXACT);
}

static void norm_matches_the_reference(checker *ck) {
    check_variants(ck, play_norm, 3);
}

/* Variants: no base, into the base, and into the input with several rows a token. */
static void play_add_norm(rig *r, const void *argument) {
    const variant_case *c = argument;
    uint32_t rows = c->variant == 2 ? 3 : 1;
    size_t stride = (size_t)rows * c->width, count = r->token_count * stride;
    float *base = rig_floats(r, count, -1, 1), *in = rig_floats(r, count, -0.01f, 0.01f);
    float *out = c->variant == 0 ? rig_dirty(r, count * sizeof(float)) : c->variant == 1 ? base : in;
    const float *weight = rig_floats(r, c->width, -2, 2);
    FOR_EACH_BATCH(r, t) {
        add_norm_args a = {.out = out + t * stride,
                           .base = c->variant ? base + t * stride : NULL,
                           .in = in + t * stride,
                           .weight = weight,
                           .width = c->width,
                           .rows_per_token = rows,
                           .epsilon = 1e-5f,
                           .scale = 0.7f};
        RUN(r, add_norm, &a);
    }
    rig_record(r, "out", out, count, TOLERANCE);
}

static void add_norm_matches_the_reference(checker *ck) {
    check_variants(ck, play_add_norm, 3);
}

/* Variants: each of checked_acts, and then each past the clamp of arith_exp, with a wider `up`. */
static void play_gate(rig *r, const void *argument) {
    const variant_case *c = argument;
    bool is_extreme = c->variant >= CHECKED_ACTS;
    uint32_t stride = is_extreme ? 3 * c->width : c->width;
    float size = is_extreme ? 120 : 5;
    const float *gates = rig_floats(r, (size_t)r->token_count * c->width, -size, size);
    const float *up = rig_floats(r, (size_t)r->token_count * stride, -2, 2);
    activation out = rig_activation(r, r->token_count, c->width);
    FOR_EACH_BATCH(r, t) {
        RUN(r, gate,
            &(gate_args){.out = activation_from(out, t),
                         .act = checked_acts[c->variant % CHECKED_ACTS],
                         .gate = gates + t * c->width,
                         .up = up + t * stride,
                         .up_stride = stride});
    }
    rig_record_activation(r, "out", out, EXACT);
}

static void gate_is_exact(checker *ck) {
    check_variants(ck, play_gate, 2 * CHECKED_ACTS);
}

/* Variants: routed experts alone, a shared one, and a gated shared one added to the residual. */
static void play_merge(rig *r, const void *argument) {
    const variant_case *c = argument;
    uint32_t top_k = (const uint32_t[]){1, MOST_TOP_K, 3}[c->variant];
    size_t width = c->width, use_count = (size_t)r->token_count * top_k, row_count = 9;
    float *rows = rig_floats(r, row_count * width, -1, 1), *replies = rig_pinned(r, width * sizeof(float));
    rig_copy(r, replies, rig_floats(r, width, -1, 1), width * sizeof(float));
    const float *outputs[MOST_SCENE_TOKENS * MOST_TOP_K];
    for (size_t use = 0; use < use_count; use++) {
        outputs[use] = use % 5 == 2 ? replies : rows + rig_below(r, row_count) * width;
    }

    const float *const *use_outputs = rig_upload(r, outputs, use_count * sizeof *outputs);
    const float *weights = rig_floats(r, use_count, 0, 1), *shared = rig_floats(r, r->token_count * width, -1, 1);
    const float *shared_gates = rig_floats(r, r->token_count, -3, 3);
    float *out = rig_floats(r, r->token_count * width, -1, 1);
    FOR_EACH_BATCH(r, t) {
        merge_args a = {.out = out + t * width,
                        .residual_scale = c->variant == 2 ? 0.22f : 0,
                        .width = c->width,
                        .top_k = top_k,
                        .use_outputs = use_outputs + t * top_k,
                        .weights = weights + t * top_k};
        if (c->variant >= 1) a.shared = shared + t * width;
        if (c->variant == 2) a.shared_gate = shared_gates + t;
        RUN(r, merge, &a);
    }
    rig_record(r, "out", out, r->token_count * width, EXACT);
}

static void merge_is_exact(checker *ck) {
    check_variants(ck, play_merge, 3);
}

static void play_soft_cap(rig *r, const void *argument) {
    uint32_t vocabulary = ((const variant_case *)argument)->width + 3;
    float *logits = rig_floats(r, (size_t)r->token_count * vocabulary, -200, 200);
    FOR_EACH_BATCH(r, t) {
        RUN(r, soft_cap, &(soft_cap_args){.logits = logits + t * vocabulary, .vocabulary = vocabulary, .cap = 30});
    }
    rig_record(r, "logits", logits, (size_t)r->token_count * vocabulary, TOLERANCE);
}

static void soft_cap_matches_the_reference(checker *ck) {
    check_variants(ck, play_soft_cap, 1);
}

const check_case elementwise_checks[] = {
    NAMED(norm_matches_the_reference),
    NAMED(add_norm_matches_the_reference),
    NAMED(gate_is_exact),
    NAMED(merge_is_exact),
    NAMED(soft_cap_matches_the_reference),
    {0},
};

static void try_norm(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_norm, &(variant_case){288, 0}, check->shape);
}

static void try_add_norm(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_add_norm, &(variant_case){288, 1}, check->shape);
}

static void try_gate(checker *ck) {
    const op_check *check = ck->argument;
    for (uint32_t act = 0; act < CHECKED_ACTS; act++) {
        check_scene(ck, play_gate, &(variant_case){64, act}, check->shape);
    }
}

static void try_merge(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_merge, &(variant_case){32, 2}, check->shape);
}

static void try_soft_cap(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_soft_cap, &(variant_case){128, 0}, check->shape);
}

const op_check_plan elementwise_start_up[] = {
    {OP(norm), .decode_counts = {2}},     {OP(add_norm), .decode_counts = {2}},
    {OP(gate), .decode_counts = {2}},     {OP_OF_EXPERTS(merge), .decode_counts = {2}},
    {OP(soft_cap), .decode_counts = {1}}, {0},
};
