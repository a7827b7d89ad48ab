/* look_up, multiply and expert_ffn. */
#include "ops/rig.h"

#include <stdlib.h>

/* A GPU's prompt takes halves where the reference takes 8-bit activations, whose error is 1/254 of a group's peak. */
#define PROMPT_TOLERANCE 2e-2f

static const char *format_name(uint32_t format) {
    return block_format_find(format)->name;
}

static uint32_t fit_width(uint32_t format, uint32_t width) {
    return ROUND_UP(width, block_format_find(format)->block_elements);
}

static void play_look_up(rig *r, const void *argument) {
    uint32_t format = *(const uint32_t *)argument, width = fit_width(format, 288), ids[MOST_SCENE_TOKENS];
    matrix table = rig_matrix(r, format, width, 11);
    for (uint32_t t = 0; t < r->token_count; t++) ids[t] = t ? rig_below(r, table.rows) : table.rows - 1;
    const uint32_t *tokens = rig_upload(r, ids, r->token_count * sizeof *ids);
    float *out = rig_dirty(r, sizeof(float) * r->token_count * width);
    FOR_EACH_STEP(r, t) RUN(r, look_up, out + t * width, &table, tokens + t, 1.7f);
    rig_record(r, "out", out, (size_t)r->token_count * width, EXACT);
}

TEST(look_up_decodes_every_format_exactly) {
    for (size_t i = 0; i < block_format_count; i++) {
        test_context("%s", format_name(block_formats[i]));
        check_scene(play_look_up, &block_formats[i], (scene_shape){3});
        check_scene(play_look_up, &block_formats[i], (scene_shape){19, .is_prompt = true});
    }
}

typedef struct {
    uint32_t width, count;
    struct {
        uint32_t format, rows;
        bool has_bias;
        float residual_scale;
        bool has_scale;
    } items[MOST_PRODUCTS];
} multiply_case;

static void play_multiply(rig *r, const void *argument) {
    const multiply_case *c = argument;
    product products[MOST_PRODUCTS], part[MOST_PRODUCTS];
    for (uint32_t i = 0; i < c->count; i++) {
        uint32_t rows = c->items[i].rows;
        products[i] = (product){rig_matrix(r, c->items[i].format, c->width, rows)};
        products[i].bias = c->items[i].has_bias ? rig_floats(r, rows, -1, 1) : NULL;
        products[i].scale = c->items[i].has_scale ? rig_floats(r, 1, 0.2f, 0.7f) : NULL;
        products[i].out = rig_floats(r, (size_t)r->token_count * rows + 1, -1, 1) + 1;
        products[i].residual_scale = c->items[i].residual_scale;
    }
    activation in = rig_input(r, c->width);
    FOR_EACH_STEP(r, t) {
        for (uint32_t i = 0; i < c->count; i++) {
            part[i] = products[i];
            part[i].out += t * products[i].weights.rows;
        }
        RUN(r, multiply, part, c->count, activation_from(in, t));
    }
    for (uint32_t i = 0; i < c->count; i++) {
        rig_record(r, format_name(c->items[i].format), products[i].out - 1,
                   (size_t)r->token_count * c->items[i].rows + 1, r->rounds_prompts ? PROMPT_TOLERANCE : EXACT);
    }
}

static void check_multiply(uint32_t format, uint32_t width, uint32_t rows, scene_shape shape) {
    multiply_case c = {fit_width(format, width), 1, {{format, rows}}};
    test_context("%s, %u columns, %u rows, %u tokens", format_name(format), c.width, rows, shape.token_count);
    check_scene(play_multiply, &c, shape);
}

TEST(multiply_is_exact_in_every_format_and_width) {
    for (size_t i = 0; i < block_format_count; i++) {
        check_multiply(block_formats[i], 32, 1, (scene_shape){1});
        check_multiply(block_formats[i], 256, 67, (scene_shape){1});
        check_multiply(block_formats[i], 736, 13, (scene_shape){2});
        check_multiply(block_formats[i], 736, 13, (scene_shape){4});
        check_multiply(block_formats[i], 2080, 5, (scene_shape){1});
        check_multiply(block_formats[i], 4416, 3, (scene_shape){7});
        check_multiply(block_formats[i], 352, 9, (scene_shape){16});
    }
}

/* Row n has n as the first scale of each block. Vector code builds these floats from their bits. */
static void play_scale_bytes(rig *r, const void *argument) {
    uint32_t format = *(const uint32_t *)argument, rows = format == FORMAT_MXFP4 ? 240 : 256; /* more overflows */
    size_t row_bytes = block_format_bytes(format, 64), bytes = rows * row_bytes;
    uint8_t *blocks = rig_download(r, rig_blocks(r, format, (size_t)rows * 64, 0.1f), bytes);
    for (size_t at = 0; at < bytes; at += block_format_find(format)->block_bytes) blocks[at] = at / row_bytes;
    product p = {{rig_upload(r, blocks, bytes), format, 64, rows}, .out = rig_dirty(r, rows * sizeof(float))};
    free(blocks);
    activation in = rig_input(r, 64);
    FOR_EACH_STEP(r, t) RUN(r, multiply, &p, 1, in);
    rig_record(r, format_name(format), p.out, rows, EXACT);
}

TEST(multiply_is_exact_for_every_scale_of_the_fp4_formats) {
    check_scene(play_scale_bytes, &(uint32_t){FORMAT_MXFP4}, (scene_shape){1});
    check_scene(play_scale_bytes, &(uint32_t){FORMAT_NVFP4}, (scene_shape){1});
}

TEST(multiply_is_exact_for_any_batch) {
    for (uint32_t tokens = 1; tokens <= MOST_DECODE_TOKENS; tokens++) {
        check_multiply(block_formats[tokens % block_format_count], 288, 7, (scene_shape){tokens});
        check_multiply(FORMAT_Q4_K, 512, 5, (scene_shape){tokens});
    }
}

TEST(multiply_takes_a_prompt_in_every_format) {
    for (size_t i = 0; i < block_format_count; i++) {
        check_multiply(block_formats[i], 288, 35, (scene_shape){i % 2 ? 37 : 17, .is_prompt = true});
    }
    check_multiply(FORMAT_Q6_K, 256, 35, (scene_shape){3, .is_prompt = true});
    check_multiply(FORMAT_Q4_K, 512, 41, (scene_shape){150, .is_prompt = true});
}

TEST(multiply_mixes_formats_scales_biases_and_residuals) {
    multiply_case c = {256,
                       MOST_PRODUCTS,
                       {{FORMAT_Q4_K, 131, true, 0},
                        {FORMAT_F32, 1, false, 0, true},
                        {FORMAT_Q6_K, 33, true, 0.22f, true},
                        {FORMAT_Q8_0, 64, false, 1},
                        {FORMAT_F16, 7, true, -1}}};
    check_scene(play_multiply, &c, (scene_shape){1});
    check_scene(play_multiply, &c, (scene_shape){3});
    check_scene(play_multiply, &c, (scene_shape){21, .is_prompt = true});
}

enum { MOST_JOBS = 4 };

typedef struct {
    uint32_t width, ffn_width, formats[EXPERT_PARTS];
    nonlinearity kind;
    uint32_t job_count, row_counts[MOST_JOBS];
    bool has_scales;
} expert_case;

static expert_layout lay_out(const expert_case *c) {
    expert_layout layout = {c->width, c->ffn_width};
    for (int part = 0; part < EXPERT_PARTS; part++) {
        layout.formats[part] = c->formats[part];
        layout.offsets[part] = layout.bytes;
        layout.bytes += ROUND_UP(block_format_bytes(c->formats[part], (uint64_t)c->width * c->ffn_width), 256);
    }
    layout.scales_offset = c->has_scales ? layout.bytes : 0;
    layout.bytes += c->has_scales ? SCALED_PARTS * sizeof(float) : 0;
    return layout;
}

static const uint8_t *random_expert(rig *r, const expert_layout *layout) {
    uint8_t *host = calloc(layout->bytes, 1);
    CHECK(host);
    for (int part = 0; part < EXPERT_PARTS; part++) {
        ref_randomise(layout->formats[part], host + layout->offsets[part], (uint64_t)layout->width * layout->ffn_width,
                      0.15f, &r->seed);
    }
    float scales[SCALED_PARTS] = {1.0f / (float)(3 + rig_below(r, 9)), 1.1f + (float)rig_below(r, 9)};
    if (layout->scales_offset) memcpy(host + layout->scales_offset, scales, sizeof scales);
    const uint8_t *expert = rig_upload(r, host, layout->bytes);
    free(host);
    return expert;
}

/* A row that belongs to no job comes before each job's, and must stay as it is. */
static void play_experts(rig *r, const void *argument) {
    const expert_case *c = argument;
    expert_layout layout = lay_out(c);
    expert_job jobs[MOST_JOBS] = {0};
    uint32_t tokens[MOST_JOBS * (MOST_DECODE_TOKENS + 1)] = {0}, row_count = 1;
    for (uint32_t j = 0; j < c->job_count; j++) {
        jobs[j] = (expert_job){random_expert(r, &layout), row_count, c->row_counts[j]};
        for (uint32_t i = 0; i < c->row_counts[j]; i++) tokens[row_count++] = rig_below(r, r->token_count);
        row_count += j + 1 < c->job_count;
    }
    expert_ffn_args a = {&layout, c->kind, .most_jobs = MOST_JOBS,
                         .most_rows = MIN(r->token_count, MOST_DECODE_TOKENS)};
    a.jobs = rig_upload(r, jobs, sizeof jobs);
    a.job_count = rig_upload(r, &c->job_count, sizeof c->job_count);
    a.row_tokens = rig_upload(r, tokens, row_count * sizeof *tokens);
    a.in = rig_input(r, c->width);
    a.inner = rig_activation(r, row_count, c->ffn_width);
    a.rows = rig_floats(r, (size_t)row_count * c->width, -1, 1);
    RUN(r, expert_ffn, &a);
    rig_record(r, "rows", a.rows, (size_t)row_count * c->width, EXACT);
}

/* Every back end runs this against the scalar code, so AVX2, AVX-512 and CUDA also agree with one another. The larger
 * expert has rows of several tiles, and each token count takes another build of the kernels. */
TEST(an_expert_has_the_scalar_codes_bits_in_every_format) {
    static const uint32_t sizes[][3] = {{96, 32, 1}, {96, 32, 2}, {96, 32, MOST_DECODE_TOKENS}, {1184, 288, 1}};
    for (size_t i = 0; i < block_format_count * COUNT_OF(sizes); i++) {
        uint32_t f = block_formats[i / COUNT_OF(sizes)];
        const uint32_t *size = sizes[i % COUNT_OF(sizes)], tokens = size[2];
        expert_case c = {fit_width(f, size[0]), fit_width(f, size[1]), {f, f, f}, i % NONLINEARITY_COUNT, 1, {tokens}};
        test_context("%s, %u by %u, %u tokens", format_name(f), c.width, c.ffn_width, tokens);
        check_scene(play_experts, &c, (scene_shape){tokens, .is_one_batch = true});
    }
}

TEST(experts_are_exact_in_mixed_formats_and_any_batch) {
    test_context("one token");
    expert_case one = {512, 96, {FORMAT_Q4_K, FORMAT_Q5_K, FORMAT_Q8_0}, NONLINEARITY_SILU, 3, {1, 1, 1}};
    check_scene(play_experts, &one, (scene_shape){1});
    test_context("16 tokens");
    expert_case many = {64, 288, {FORMAT_Q4_0, FORMAT_F16, FORMAT_IQ4_NL}, NONLINEARITY_GELU, 4, {16, 1, 7, 3}};
    check_scene(play_experts, &many, (scene_shape){16, .is_one_batch = true});
    test_context("no jobs");
    many.job_count = 0;
    check_scene(play_experts, &many, (scene_shape){1});
}

TEST(each_expert_takes_its_own_scales) {
    expert_case c = {128, 64, {FORMAT_NVFP4, FORMAT_F16, FORMAT_NVFP4}, NONLINEARITY_SILU, 3, {1, 1, 1}, true};
    check_scene(play_experts, &c, (scene_shape){1});
    c.row_counts[1] = MOST_DECODE_TOKENS;
    check_scene(play_experts, &c, (scene_shape){MOST_DECODE_TOKENS, .is_one_batch = true});
    check_scene(play_experts, &c, (scene_shape){40, .is_prompt = true});
}

/* Where blocks are short, rows end within a tile, and start at every alignment. */
TEST(a_prompts_expert_has_the_scalar_codes_bits_in_every_format) {
    for (size_t i = 0; i < block_format_count; i++) {
        uint32_t f = block_formats[i];
        expert_case c = {fit_width(f, 288), fit_width(f, 96), {f, f, f}, i % NONLINEARITY_COUNT, 1, {1 + i * 7 % 10}};
        test_context("%s, %u by %u, %u rows", format_name(f), c.width, c.ffn_width, c.row_counts[0]);
        check_scene(play_experts, &c, (scene_shape){20, .is_prompt = true});
    }
}

TEST(experts_take_a_prompt) {
    expert_case c = {768, 64, {FORMAT_Q4_K, FORMAT_Q6_K, FORMAT_Q8_0}, NONLINEARITY_SILU, 4, {16, 8, 1, 9}};
    check_scene(play_experts, &c, (scene_shape){40, .is_prompt = true});
    c = (expert_case){32, 800, {FORMAT_Q8_0, FORMAT_Q5_1, FORMAT_Q4_1}, NONLINEARITY_GELU, 2, {3, 13}, true};
    check_scene(play_experts, &c, (scene_shape){17, .is_prompt = true});
}
