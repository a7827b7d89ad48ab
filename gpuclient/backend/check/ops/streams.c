/* Hyper-connections, and the n-gram layer. */
#include "backend/check/cases.h"

#define TOLERANCE 2e-5f      /* float sums in another order */
#define GATE_TOLERANCE 1e-4f /* the same, through a square root that is steep near 0 */

typedef struct {
    uint32_t count, width;
    stream_update update;
    uint32_t conv_taps, tap_spacing, position;
} streams_case;

static const streams_case shapes[] = {{4, 2560}, {3, 32}, {2, 4128}, {5, 160}};

static void play_norm(rig *r, const void *argument) {
    const streams_case *c = argument;
    size_t tokens = r->token_count, channels = (size_t)c->count * c->width;
    /* Streams that start must not depend on what was there. */
    float *streams = c->update == STREAMS_START ? rig_dirty(r, tokens * channels * sizeof(float))
                                                : rig_floats(r, tokens * channels, -2, 2);
    const float *branch = rig_floats(r, tokens * c->width, -3, 3), *gates = rig_floats(r, tokens * c->count, -4, 4);
    const float *weight = rig_floats(r, channels, 0.5f, 1.5f);
    activation out = rig_activation(r, tokens, channels);
    FOR_EACH_BATCH(r, t) {
        RUN(r, norm_streams,
            &(norm_streams_args){.out = activation_from(out, t),
                                 .streams = streams + t * channels,
                                 .branch = branch + t * c->width,
                                 .gates = gates + t * c->count,
                                 .weight = weight,
                                 .count = c->count,
                                 .width = c->width,
                                 .update = c->update,
                                 .epsilon = 0.01f});
    }
    rig_record(r, "streams", streams, tokens * channels, EXACT);
    rig_record_activation(r, "out", out, TOLERANCE);
}

static void streams_start_take_a_branch_or_stay_and_are_normed_apart(checker *ck) {
    for (size_t i = 0; i < 3 * COUNT_OF(shapes); i++) {
        streams_case c = shapes[i / 3];
        c.update = (stream_update)(i % 3);
        check_context(ck, "%u streams of %u, update %d", c.count, c.width, c.update);
        check_scene(ck, play_norm, &c, (scene_shape){.token_count = 2});
    }
}

static void play_mix(rig *r, const void *argument) {
    const streams_case *c = argument;
    size_t channels = (size_t)c->count * c->width;
    const float *streams = rig_floats(r, r->token_count * channels, -2, 2);
    const float *gates = rig_floats(r, r->token_count * channels, -6, 6);
    activation out = rig_activation(r, r->token_count, c->width);
    FOR_EACH_BATCH(r, t) {
        RUN(r, mix_streams,
            &(mix_streams_args){.out = activation_from(out, t),
                                .streams = streams + t * channels,
                                .gates = gates + t * channels,
                                .count = c->count});
    }
    rig_record_activation(r, "out", out, EXACT);
}

static void streams_mix_exactly(checker *ck) {
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        check_context(ck, "%u streams of %u", shapes[i].count, shapes[i].width);
        check_scene(ck, play_mix, &shapes[i], (scene_shape){.token_count = 3});
    }
}

/* Returns the number of sequences. */
static size_t position_tokens(rig *r, uint32_t position) {
    if (r->cuts_runs) {
        rig_position_cut_runs(r, position);
        return CUT_RUN_SEQUENCES;
    }
    token_position positions[MOST_SCENE_TOKENS];
    for (uint32_t t = 0; t < r->token_count; t++) {
        positions[t] = (token_position){r->is_prefill ? 1 : r->token_count - t, position + t};
    }
    rig_position(r, positions);
    return r->is_prefill ? 2 : r->token_count + 1;
}

static void play_ngrams(rig *r, const void *argument) {
    const streams_case *c = argument;
    size_t tokens = r->token_count, channels = (size_t)c->count * c->width;
    ngram_layer l = {.stream_count = c->count,
                     .width = c->width,
                     .conv_taps = c->conv_taps,
                     .tap_spacing = c->tap_spacing,
                     .epsilon = 0.01f,
                     .spare_tokens = r->cuts_runs ? CUT_RUN_SPARE_TOKENS : 0};
    size_t history_count = position_tokens(r, c->position) * ngram_history_rows(&l) * channels;
    l.key_norm = rig_floats(r, channels, 0.5f, 1.5f);
    l.conv_norm = rig_floats(r, channels, 0.5f, 1.5f);
    l.conv = rig_floats(r, channels * c->conv_taps, -1, 1);
    l.history = rig_floats(r, history_count, -1, 1);
    float *streams = rig_floats(r, tokens * channels, -1, 1), *keys = rig_floats(r, tokens * channels, -3, 3);
    const float *queries = rig_floats(r, tokens * channels, -2, 2), *values = rig_floats(r, tokens * c->width, -2, 2);
    FOR_EACH_BATCH(r, t) {
        ngram_inputs in = {
            .keys = keys + t * channels, .queries = queries + t * channels, .values = values + t * c->width};
        RUN(r, add_ngrams, &(add_ngrams_args){.streams = streams + t * channels, .layer = &l, .in = in});
    }
    rig_record(r, "streams", streams, tokens * channels, GATE_TOLERANCE);
    rig_record(r, "history", l.history, history_count, GATE_TOLERANCE);
}

static void check_ngrams(checker *ck, streams_case c, uint32_t taps, uint32_t spacing, uint32_t position,
                         scene_shape shape) {
    c.conv_taps = taps;
    c.tap_spacing = spacing;
    c.position = position;
    check_context(ck, "%u tokens from %u: %u streams of %u, %u taps %u apart", shape.token_count, position, c.count,
                  c.width, taps, spacing);
    check_scene(ck, play_ngrams, &c, shape);
}

static void ngrams_decode_before_and_after_the_ring_fills(checker *ck) {
    check_ngrams(ck, shapes[1], 4, 3, 0, (scene_shape){.token_count = MOST_STEP_TOKENS});
    check_ngrams(ck, shapes[0], 4, 3, 100, (scene_shape){.token_count = 2});
    check_ngrams(ck, shapes[2], 2, 1, 7, (scene_shape){.token_count = 1});
}

static void ngrams_take_a_prompt_of_any_length(checker *ck) {
    check_ngrams(ck, shapes[3], 4, 3, 0, (scene_shape){.token_count = 25, .is_prefill = true});
    check_ngrams(ck, shapes[1], 3, 2, 2, (scene_shape){.token_count = 9, .is_prefill = true});
    check_ngrams(ck, shapes[1], 4, 3, 50,
                 (scene_shape){.token_count = 4, .is_prefill = true}); /* shorter than the ring */
}

static void ngrams_go_on_from_a_run_that_was_cut_short(checker *ck) {
    check_ngrams(ck, shapes[1], 3, 2, 5, (scene_shape){.token_count = CUT_RUN_TOKENS + 3, .cuts_runs = true});
}

const check_case stream_checks[] = {
    NAMED(streams_start_take_a_branch_or_stay_and_are_normed_apart),
    NAMED(streams_mix_exactly),
    NAMED(ngrams_decode_before_and_after_the_ring_fills),
    NAMED(ngrams_take_a_prompt_of_any_length),
    NAMED(ngrams_go_on_from_a_run_that_was_cut_short),
    {0},
};

static void try_norm_streams(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_norm, &(streams_case){2, 160, STREAMS_ADD}, check->shape);
}

static void try_mix_streams(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_mix, &(streams_case){2, 160}, check->shape);
}

static void try_add_ngrams(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_ngrams, &(streams_case){2, 160, .conv_taps = 3, .tap_spacing = 2, .position = 3},
                check->shape);
}

const op_check_plan stream_start_up[] = {
    {OP(norm_streams), .decode_counts = {2}},
    {OP(mix_streams), .decode_counts = {2}},
    {OP(add_ngrams), .decode_counts = {2}, .prefill_count = 3},
    {0},
};
