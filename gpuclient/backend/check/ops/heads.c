/* The ops of a draft head. */
#include "backend/check/cases.h"

#define TOLERANCE 4e-6f
#define ROPE_TOLERANCE 1e-5f
#define STORE_TOLERANCE 1.1e-3f /* a half's last bit */

typedef struct {
    uint32_t width, stream_count;
    bool has_norms, has_ring;
    bool skips_join, skips_keep;
} join_case;

/* Each batch is joined, and then kept for the next. */
static void play_join(rig *r, const void *argument) {
    const join_case *c = argument;
    if (r->cuts_runs) rig_position_cut_runs(r, 6);
    uint32_t state_width = c->stream_count * c->width;
    hidden_ring ring = {.row_count = 1 + CUT_RUN_SPARE_TOKENS, .width = state_width};
    size_t ring_floats = (size_t)MOST_SEQUENCES * ring.row_count * state_width;
    ring.rows = rig_floats(r, ring_floats, -3, 3);
    const float *embeddings = rig_floats(r, (size_t)r->token_count * c->width, -1, 1);
    const float *hidden = rig_floats(r, (size_t)r->token_count * state_width, -30, 30);
    join_hidden_args join = {.stream_count = c->stream_count, .epsilon = 1e-6f};
    if (c->has_ring) join.ring = ring;
    if (c->has_norms) {
        join.embedding_norm = rig_floats(r, c->width, -2, 2);
        join.hidden_norm = rig_floats(r, state_width, -2, 2);
    }
    activation out = rig_activation(r, (size_t)r->token_count * c->stream_count, 2 * c->width);
    FOR_EACH_BATCH(r, t) {
        join.out = activation_from(out, t * c->stream_count);
        join.embeddings = embeddings + t * c->width;
        join.hidden = hidden + t * state_width;
        if (!c->skips_join) RUN(r, join_hidden, &join);
        if (!c->skips_keep) RUN(r, keep_hidden, &(keep_hidden_args){.ring = ring, .hidden = join.hidden});
    }
    float tolerance = c->has_norms ? TOLERANCE : EXACT;
    rig_record(r, "ring", ring.rows, ring_floats, EXACT);
    if (c->skips_join) return;
    rig_record(r, "every row", out.values, (size_t)r->token_count * 2 * state_width, tolerance);
    rig_record_activation(r, "the last rows", activation_from(out, (size_t)r->token_count * (c->stream_count - 1)),
                          tolerance);
}

static void hidden_states_are_kept_and_joined_as_in_the_reference(checker *ck) {
    static const scene_shape shapes[] = {{5}, {19, .is_prefill = true}, {CUT_RUN_TOKENS + 7, .cuts_runs = true}};
    static const join_case cases[] = {
        {.width = 32, .stream_count = 1, .has_norms = true, .has_ring = true},
        {.width = 288, .stream_count = 3, .has_norms = true, .has_ring = true},
        {.width = 160, .stream_count = 1, .has_ring = true},
        {.width = 96, .stream_count = 2, .has_norms = true},
    };
    for (size_t i = 0; i < COUNT_OF(cases) * COUNT_OF(shapes); i++) {
        check_context(ck, "case %zu, shape %zu", i / COUNT_OF(shapes), i % COUNT_OF(shapes));
        check_scene(ck, play_join, &cases[i / COUNT_OF(shapes)], shapes[i % COUNT_OF(shapes)]);
    }
}

/* The queries alone, and then the keys and values alone. */
static void play_prepare_heads(rig *r, const void *argument) {
    (void)argument;
    enum { WIDTH = 64, Q_HEADS = 4, KV_HEADS = 2, KV_WIDTH = KV_HEADS * WIDTH, CAPACITY = 32 };
    token_position positions[MOST_SCENE_TOKENS];
    for (uint32_t t = 0; t < r->token_count; t++) positions[t] = (token_position){.position = 3 + t};
    rig_position(r, positions);
    attention_layer l = {.head_count = Q_HEADS,
                         .kv_head_count = KV_HEADS,
                         .head_width = WIDTH,
                         .epsilon = 1e-6f,
                         .rope_pair_count = WIDTH / 4,
                         .rope_growth = 0.25f,
                         .kv = {.key_format = FORMAT_F16, .value_format = FORMAT_F16, .capacity = CAPACITY}};
    size_t cache_count = (size_t)CAPACITY * KV_WIDTH, query_count = (size_t)r->token_count * Q_HEADS * WIDTH;
    l.rope_rates = rig_floats(r, l.rope_pair_count, 0, 1);
    l.q_norm = rig_floats(r, WIDTH, 0.5f, 1.5f);
    l.k_norm = rig_floats(r, WIDTH, 0.5f, 1.5f);
    l.kv.keys = rig_blocks(r, FORMAT_F16, 2 * cache_count, 1);
    l.kv.values = l.kv.keys + block_format_bytes(FORMAT_F16, cache_count);
    float *q = rig_floats(r, query_count, -2, 2);
    const float *k = rig_floats(r, (size_t)r->token_count * KV_WIDTH, -2, 2);
    const float *v = rig_floats(r, (size_t)r->token_count * KV_WIDTH, -2, 2);
    FOR_EACH_BATCH(r, t) {
        RUN(r, prepare_heads, &(prepare_heads_args){.layer = &l, .q = q + t * Q_HEADS * WIDTH});
        RUN(r, prepare_heads, &(prepare_heads_args){.layer = &l, .k = k + t * KV_WIDTH, .v = v + t * KV_WIDTH});
    }
    rig_record(r, "queries", q, query_count, ROPE_TOLERANCE);
    float *stored = rig_host(r, 2 * cache_count * sizeof(float));
    ref_decode(FORMAT_F16, stored, rig_download(r, l.kv.keys, block_format_bytes(FORMAT_F16, 2 * cache_count)),
               2 * cache_count);
    rig_keep(r, "cache", stored, 2 * cache_count * sizeof(float), STORE_TOLERANCE);
}

static void queries_and_keys_are_prepared_apart(checker *ck) {
    check_scene(ck, play_prepare_heads, NULL, (scene_shape){.token_count = 5});
    check_scene(ck, play_prepare_heads, NULL, (scene_shape){.token_count = 19, .is_prefill = true});
}

/* To pinned memory and back to the device, with the lists pinned. */
static void play_copy_rows(rig *r, const void *argument) {
    uint32_t row_bytes = *(const uint32_t *)argument, count = r->token_count;
    size_t bytes = (size_t)2 * count * row_bytes;
    uint8_t *random = rig_host(r, bytes);
    rig_fill_randomly(r, random, bytes);
    const uint8_t *table = rig_upload(r, random, bytes);
    uint8_t *pinned = rig_pinned(r, bytes), *out = rig_dirty(r, bytes);
    uint32_t *drawn = rig_pinned(r, count * sizeof *drawn), *odd = rig_pinned(r, count * sizeof *odd);
    for (uint32_t t = 0; t < count; t++) {
        drawn[t] = rig_below(r, 2 * count);
        odd[t] = 2 * (count - t) - 1;
    }
    FOR_EACH_BATCH(r, t) {
        copy_rows_args a = {
            .to = pinned, .from = table, .to_rows = odd + t, .from_rows = drawn + t, .row_bytes = row_bytes};
        RUN(r, copy_rows, &a);
        RUN(r, copy_rows,
            &(copy_rows_args){
                .to = out, .from = pinned, .to_rows = odd + t, .from_rows = odd + t, .row_bytes = row_bytes});
    }
    rig_record(r, "rows", out, bytes / sizeof(uint32_t), EXACT);
}

static void rows_are_copied_exactly(checker *ck) {
    check_scene(ck, play_copy_rows, &(uint32_t){18}, (scene_shape){.token_count = 3});
    check_scene(ck, play_copy_rows, &(uint32_t){85}, (scene_shape){.token_count = 4});
    check_scene(ck, play_copy_rows, &(uint32_t){1050}, (scene_shape){.token_count = 16});
}

/* The first token's best lies in the second part, the second has a tie across the parts, and the third a NaN. */
static void play_pick_draft(rig *r, const void *argument) {
    const uint32_t *counts = argument;
    float *first = rig_floats(r, (size_t)r->token_count * counts[0], -9, 9);
    float *second = rig_floats(r, (size_t)r->token_count * counts[1], -9, 9);
    rig_copy(r, second + counts[1] - 1, &(float){11}, sizeof(float));
    rig_copy(r, first + counts[0] + 7, &(float){10}, sizeof(float));
    rig_copy(r, second + counts[1], &(float){10}, sizeof(float));
    rig_copy(r, first + (size_t)2 * counts[0] + 5, &(float){NAN}, sizeof(float));
    picked_draft *out = rig_pinned(r, r->token_count * sizeof *out);
    uint32_t *rows = rig_dirty(r, r->token_count * sizeof *rows);
    FOR_EACH_BATCH(r, t) {
        RUN(r, pick_draft,
            &(pick_draft_args){.out = out + t,
                               .rows = rows + t,
                               .logits = {first + t * counts[0], second + t * counts[1]},
                               .counts = {counts[0], counts[1]}});
    }
    uint32_t *picked_rows = rig_host(r, r->token_count * sizeof *picked_rows);
    float *confidences = rig_host(r, r->token_count * sizeof *confidences);
    for (uint32_t t = 0; t < r->token_count; t++) {
        picked_rows[t] = out[t].row;
        confidences[t] = out[t].confidence;
    }
    if (r->is_live) {
        REQUIRE(r->ck, out[0].row == counts[0] + counts[1] - 1 && out[1].row == 7);
        REQUIRE(r->ck, out[1].confidence < 0.5f && out[2].confidence == 0);
    }
    rig_record(r, "rows", rows, r->token_count, EXACT);
    rig_keep(r, "picked rows", picked_rows, r->token_count * sizeof *picked_rows, EXACT);
    rig_keep(r, "confidences", confidences, r->token_count * sizeof *confidences, TOLERANCE);
}

static void drafts_are_picked_as_in_the_reference(checker *ck) {
    check_scene(ck, play_pick_draft, (const uint32_t[]){47, 11}, (scene_shape){.token_count = 16});
    check_scene(ck, play_pick_draft, (const uint32_t[]){2500, 613}, (scene_shape){.token_count = 3});
}

const check_case head_checks[] = {
    NAMED(hidden_states_are_kept_and_joined_as_in_the_reference),
    NAMED(queries_and_keys_are_prepared_apart),
    NAMED(rows_are_copied_exactly),
    NAMED(drafts_are_picked_as_in_the_reference),
    {0},
};

static const scene_shape few_cut_runs = {.token_count = CUT_RUN_TOKENS + 2, .cuts_runs = true};

static void try_keep_hidden(checker *ck) {
    check_scene(ck, play_join, &(join_case){.width = 160, .stream_count = 2, .skips_join = true}, few_cut_runs);
}

static void try_join_hidden(checker *ck) {
    join_case c = {.width = 160, .stream_count = 2, .has_norms = true, .has_ring = true, .skips_keep = true};
    check_scene(ck, play_join, &c, few_cut_runs);
}

static void try_prepare_heads(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_prepare_heads, NULL, check->shape);
}

static void try_copy_rows(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_copy_rows, &(uint32_t){34}, check->shape);
}

static void try_pick_draft(checker *ck) {
    const op_check *check = ck->argument;
    check_scene(ck, play_pick_draft, (const uint32_t[]){100, 33}, check->shape);
}

const op_check_plan head_start_up[] = {
    {OP(keep_hidden), .decode_counts = {1}},   {OP(join_hidden), .decode_counts = {1}},
    {OP(prepare_heads), .decode_counts = {2}}, {OP(copy_rows), .decode_counts = {2}},
    {OP(pick_draft), .decode_counts = {3}},    {0},
};
