/* Each level of the CPU's ops hands a NaN or an infinity on, to its own token alone. Whole models, and the GPU's ops,
 * are in e2e/test_not_finite.py. */
#include "cpu/cpu.h"
#include "ref/ref.h"
#include "support/check.h"

enum { TOKENS = 5, BAD_TOKEN = 2, WIDTH = 256, ROWS = 3, ROUNDS = 12 };

typedef struct {
    op_batch batch;
    uint64_t seed;
    _Alignas(64) float in[TOKENS][WIDTH]; /* with one bad value */
    uint32_t bad_column;
} scene;

static void play_on_each_level(void (*play)(scene *c)) {
    static const token_position positions[TOKENS] = {{0, 0}, {1, 0}, {2, 0}, {3, 0}, {4, 0}};
    static const float bad_values[] = {NAN, -NAN, INFINITY, -INFINITY};
    for (cpu_level level = CPU_SCALAR; level <= cpu_best_level(); level++) {
        error err;
        cpu_context *context = cpu_context_create(level, 1, &err);
        CHECK_OK(context, err);
        for (uint64_t round = 0; round < ROUNDS; round++) {
            test_context("%s, seed %" PRIu64, cpu_level_name(level), round);
            scene c = {.seed = round};
            c.batch = (op_batch){
                .ops = cpu_context_ops(context), .context = context, .token_count = TOKENS, .positions = positions};
            for (size_t i = 0; i < (size_t)TOKENS * WIDTH; i++)
                c.in[i / WIDTH][i % WIDTH] = (float)random_fraction(&c.seed) - 0.5f;
            c.bad_column = random_next(&c.seed) % WIDTH;
            c.in[BAD_TOKEN][c.bad_column] = bad_values[round % COUNT_OF(bad_values)];
            play(&c);
        }
        cpu_context_destroy(context);
    }
}

static void check_only_bad_token(const float *out, size_t width) {
    for (size_t token = 0; token < TOKENS; token++) {
        bool is_finite = true;
        for (size_t i = 0; i < width; i++) is_finite &= isfinite(out[token * width + i]) != 0;
        CHECK_EQ(is_finite, token != BAD_TOKEN);
    }
}

typedef struct {
    _Alignas(64) uint8_t packed[TOKENS * 448];
    float values[TOKENS * WIDTH];
} activation_memory;

static void play_products(scene *c) {
    activation_memory memory;
    activation in = {memory.values, memory.packed, WIDTH};
    c->batch.ops->norm(&c->batch, &(norm_args){.out = in, .in = c->in[0]});
    for (uint32_t format = 0; format < FORMAT_ID_LIMIT; format++) {
        if (!ref_supports(format)) continue;
        _Alignas(64) uint8_t blocks[sizeof(float) * ROWS * WIDTH];
        float out[TOKENS * ROWS];
        ref_randomise(format, blocks, (uint64_t)ROWS * WIDTH, 0.1f, &c->seed);
        c->batch.ops->multiply(
            &c->batch, &(multiply_args){.products = &(product){.weights = {blocks, format, WIDTH, ROWS}, .out = out},
                                        .count = 1,
                                        .in = in});
        check_only_bad_token(out, ROWS);
    }
}

TEST(a_product_in_any_format_keeps_a_bad_input) {
    play_on_each_level(play_products);
}

static void play_attention(scene *c) {
    static const uint32_t formats[] = {FORMAT_F16, FORMAT_Q8_0, FORMAT_Q4_0};
    for (size_t i = 0; i < 2 * COUNT_OF(formats); i++) {
        _Alignas(64) uint8_t keys[TOKENS * WIDTH * 2], values[TOKENS * WIDTH * 2];
        _Alignas(64) float queries[TOKENS * WIDTH], sound[TOKENS * WIDTH];
        for (size_t at = 0; at < COUNT_OF(sound); at++) queries[at] = sound[at] = 0.25f;
        attention_layer l = {.head_count = 1, .kv_head_count = 1, .head_width = WIDTH, .scale = 0.1f};
        l.kv = (kv_cache){keys, values, formats[i / 2], formats[i / 2], 1};
        activation_memory memory;
        activation out = {memory.values, memory.packed, WIDTH};
        c->batch.ops->attention(
            &c->batch,
            &(attention_args){
                .out = out, .layer = &l, .q = queries, .k = i % 2 ? c->in[0] : sound, .v = i % 2 ? sound : c->in[0]});
        check_only_bad_token(out.values, WIDTH);
    }
}

TEST(a_kv_cache_in_any_format_keeps_a_bad_key_or_value) {
    play_on_each_level(play_attention);
}

static void play_route(scene *c) {
    static const float bias[WIDTH];
    static const routing rules[] = {
        {0},
        {.skips_normalising = true},
        {.gating = GATING_SIGMOID, .group_count = 8, .groups_used = 2, .bias = bias},
        {.gating = GATING_ROOT_SOFTPLUS, .skips_normalising = true},
    };
    for (const routing *rule = rules; rule < rules + COUNT_OF(rules); rule++) {
        uint32_t ids[TOKENS * ROWS];
        float weights[TOKENS * ROWS];
        route_args a = {
            .ids = ids, .weights = weights, .logits = c->in[0], .expert_count = WIDTH, .top_k = ROWS, .rule = *rule};
        c->batch.ops->route(&c->batch, &a);
        check_only_bad_token(weights, ROWS);
        for (size_t i = 0; i < COUNT_OF(ids); i++) CHECK(ids[i] < WIDTH);
    }
}

TEST(one_bad_logit_of_the_router_spoils_the_weights) {
    play_on_each_level(play_route);
}

static void play_limited_gate(scene *c) {
    activation_memory memory;
    activation out = {memory.values, memory.packed, WIDTH};
    _Alignas(64) float sound[TOKENS * WIDTH];
    for (size_t at = 0; at < COUNT_OF(sound); at++) sound[at] = 0.25f;
    for (uint32_t i = 0; i < 2 * ACT_KINDS; i++) {
        gate_args a = {.out = out,
                       .act = {.kind = i / 2, .alpha = 1.702f, .limit = 7},
                       .gate = sound,
                       .up = sound,
                       .up_stride = WIDTH};
        *(i % 2 ? &a.gate : &a.up) = c->in[0];
        c->batch.ops->gate(&c->batch, &a);
        check_only_bad_token(out.values, WIDTH);
    }
}

TEST(an_activations_limit_hides_no_infinity) {
    play_on_each_level(play_limited_gate);
}

static void play_select(scene *c) {
    static adjustment_list lists[TOKENS];
    candidate out[TOKENS][CANDIDATE_COUNT];
    for (uint32_t variant = 0; variant < 3; variant++) {
        lists[0] = (adjustment_list){1, {{.token = 9, .bias = FLT_MAX, .repeat = 0.5f}}};
        lists[BAD_TOKEN] = (adjustment_list){variant % 2, {{.token = c->bad_column, .bias = -INFINITY, .repeat = 1}}};
        if (variant == 2)
            c->batch.ops->soft_cap(&c->batch, &(soft_cap_args){.logits = c->in[0], .vocabulary = WIDTH, .cap = 30});
        c->batch.ops->select(&c->batch,
                             &(select_args){.out = out[0], .logits = c->in[0], .vocabulary = WIDTH, .lists = lists});
        for (size_t token = 0; token < TOKENS; token++) CHECK_EQ(out[token][0].logit == INFINITY, token == BAD_TOKEN);
    }
}

TEST(select_reports_one_bad_logit_even_when_banned_or_capped) {
    play_on_each_level(play_select);
}

static void play_overflow(scene *c) {
    activation_memory memory;
    activation out = {memory.values, memory.packed, WIDTH};
    c->in[BAD_TOKEN][c->bad_column] = 1e30f;
    c->batch.ops->norm(&c->batch, &(norm_args){.out = out, .in = c->in[0], .weight = c->in[0], .epsilon = 1e-6f});
    check_only_bad_token(out.values, WIDTH);
}

TEST(a_norm_whose_squares_overflow_gives_no_row_of_zeros) {
    play_on_each_level(play_overflow);
}
