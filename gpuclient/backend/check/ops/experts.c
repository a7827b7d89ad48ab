/* expert_ffn. */
#include "backend/check/cases.h"

enum { MOST_JOBS = 4, EVERY_VECTOR = (1 << EXPERT_VECTORS) - 1 };

typedef struct {
    uint32_t width, ffn_width, formats[EXPERT_PARTS];
    uint32_t act; /* in checked_acts, which starts with each act_kind */
    uint32_t job_count, row_counts[MOST_JOBS];
    uint32_t vector_mask; /* bit n for vector n of EXPERT_VECTORS */
    uint32_t copy_count;  /* the first so many experts start in pinned memory */
    bool has_product_beside;
} expert_case;

static expert_layout lay_out(const expert_case *c) {
    expert_layout layout = {.width = c->width, .ffn_width = c->ffn_width};
    for (int part = 0; part < EXPERT_PARTS; part++) {
        layout.formats[part] = c->formats[part];
        layout.offsets[part] = layout.bytes;
        layout.bytes += ROUND_UP(block_format_bytes(c->formats[part], (uint64_t)c->width * c->ffn_width), 256);
    }
    for (uint32_t vector = 0; vector < EXPERT_VECTORS; vector++) {
        if (!(c->vector_mask >> vector & 1)) continue;
        layout.vector_offsets[vector] = layout.bytes;
        layout.bytes += ROUND_UP(sizeof(float) * expert_vector_length(&layout, vector), 16);
    }
    return layout;
}

static const uint8_t *random_expert(rig *r, const expert_layout *layout, bool is_pinned) {
    uint8_t *host = is_pinned ? rig_pinned(r, layout->bytes) : rig_host(r, layout->bytes);
    for (int part = 0; part < EXPERT_PARTS; part++) {
        ref_randomise(layout->formats[part], host + layout->offsets[part], (uint64_t)layout->width * layout->ffn_width,
                      0.15f, &r->seed);
    }
    for (uint32_t vector = 0; vector < EXPERT_VECTORS; vector++) {
        uint64_t offset = layout->vector_offsets[vector], length = expert_vector_length(layout, vector);
        if (offset) memcpy(host + offset, rig_host_floats(r, length, -2, 2), sizeof(float) * length);
    }
    return is_pinned ? host : rig_upload(r, host, layout->bytes);
}

/* Lists the job's expert for copying, and leaves the job an empty slot. */
static void list_copy(rig *r, dispatch_state *state, expert_job *job, uint64_t bytes) {
    expert_copy copy = {.from = job->weights, .to = rig_zeros(r, bytes)};
    state->copies[COPIES_DEMANDED][state->copy_counts[COPIES_DEMANDED]++] = copy;
    job->weights = copy.to;
}

/* A row that belongs to no job comes before each job's, and must stay as it is. */
static void play_experts(rig *r, const void *argument) {
    const expert_case *c = argument;
    expert_layout layout = lay_out(c);
    expert_job jobs[MOST_JOBS] = {0};
    uint32_t tokens[MOST_JOBS * (MOST_JOB_ROWS + 1)] = {0}, row_count = 1;
    dispatch_state *state = rig_host(r, sizeof *state);
    for (uint32_t j = 0; j < c->job_count; j++) {
        jobs[j] = (expert_job){.weights = random_expert(r, &layout, j < c->copy_count),
                               .first_row = row_count,
                               .row_count = c->row_counts[j]};
        if (j < c->copy_count) list_copy(r, state, &jobs[j], layout.bytes);
        for (uint32_t i = 0; i < c->row_counts[j]; i++) tokens[row_count++] = rig_below(r, r->token_count);
        row_count += j + 1 < c->job_count;
    }
    expert_ffn_args a = {.layout = &layout,
                         .act = checked_acts[c->act],
                         .most_jobs = r->ck->is_brief ? c->job_count : MOST_JOBS,
                         .most_rows = MIN(r->token_count, MOST_JOB_ROWS)};
    a.jobs = rig_upload(r, jobs, sizeof jobs);
    a.job_count = rig_upload(r, &c->job_count, sizeof c->job_count);
    a.row_tokens = rig_upload(r, tokens, row_count * sizeof *tokens);
    a.in = rig_input(r, c->width);
    a.inner = rig_activation(r, row_count, c->ffn_width);
    a.rows = rig_floats(r, (size_t)row_count * c->width, -1, 1);
    if (c->copy_count) a.copying = rig_upload(r, state, sizeof *state);
    product shared = {0};
    multiply_args beside = {.products = &shared, .count = 1};
    if (c->has_product_beside) {
        shared.weights = rig_matrix(r, FORMAT_Q8_0, 96, c->width);
        shared.out = rig_dirty(r, sizeof(float) * r->token_count * c->width);
        beside.in = rig_input(r, shared.weights.columns);
        a.beside = &beside;
    }
    RUN(r, expert_ffn, &a);
    if (a.beside) rig_record(r, "beside", shared.out, (size_t)r->token_count * c->width, EXACT);
    for (uint32_t j = 0; j < c->copy_count; j++) rig_record(r, "slot", jobs[j].weights, layout.bytes / 4, EXACT);
    rig_record(r, "rows", a.rows, (size_t)row_count * c->width, EXACT);
}

/* Every back end runs this against the scalar code, so AVX2, AVX-512 and CUDA also agree with one another. The larger
 * expert has rows of several tiles. */
static void an_expert_has_the_scalar_codes_bits_in_every_format(checker *ck) {
    static const uint32_t sizes[][3] = {{96, 32, 1}, {96, 32, 2}, {96, 32, MOST_STEP_TOKENS}, {1184, 288, 1}};
    for (size_t i = 0; i < block_format_count * COUNT_OF(sizes); i++) {
        uint32_t f = block_formats[i / COUNT_OF(sizes)];
        const uint32_t *size = sizes[i % COUNT_OF(sizes)], tokens = size[2];
        expert_case c = {.width = fit_width(f, size[0]),
                         .ffn_width = fit_width(f, size[1]),
                         .formats = {f, f, f},
                         .act = (i + i / COUNT_OF(sizes)) % CHECKED_ACTS,
                         .job_count = 1,
                         .row_counts = {tokens}};
        check_context(ck, "%s, %u by %u, %u tokens", format_name(f), c.width, c.ffn_width, tokens);
        check_scene(ck, play_experts, &c, (scene_shape){.token_count = tokens, .is_one_batch = true});
    }
}

static void experts_are_exact_in_mixed_formats_and_any_batch(checker *ck) {
    check_context(ck, "one token");
    expert_case one = {512, 96, {FORMAT_Q4_K, FORMAT_Q5_K, FORMAT_Q8_0}, ACT_SILU, 3, {1, 1, 1}};
    check_scene(ck, play_experts, &one, (scene_shape){.token_count = 1});
    check_context(ck, "16 tokens");
    expert_case many = {64, 288, {FORMAT_Q4_0, FORMAT_F16, FORMAT_IQ4_NL}, ACT_GELU, 4, {16, 1, 7, 3}};
    check_scene(ck, play_experts, &many, (scene_shape){.token_count = 16, .is_one_batch = true});
    check_context(ck, "no jobs");
    many.job_count = 0;
    check_scene(ck, play_experts, &many, (scene_shape){.token_count = 1});
}

static void experts_are_copied_as_they_run_beside_a_product(checker *ck) {
    expert_case c = {288, 96, {FORMAT_MXFP4, FORMAT_F16, FORMAT_Q5_0}, ACT_SILU, 4, {1, 3, 1, 2}, EVERY_VECTOR};
    c.has_product_beside = true;
    for (c.copy_count = 0; c.copy_count <= c.job_count; c.copy_count += 2) {
        check_context(ck, "%u copied", c.copy_count);
        check_scene(ck, play_experts, &c, (scene_shape){.token_count = 3, .is_one_batch = true});
    }
}

static void each_expert_takes_its_own_scales_and_biases(checker *ck) {
    expert_case c = {128, 64, {FORMAT_NVFP4, FORMAT_F16, FORMAT_NVFP4}, ACT_SILU, 3, {1, 1, 1}, EVERY_VECTOR};
    check_scene(ck, play_experts, &c, (scene_shape){.token_count = 1});
    c.row_counts[1] = MOST_STEP_TOKENS;
    check_scene(ck, play_experts, &c, (scene_shape){.token_count = MOST_STEP_TOKENS, .is_one_batch = true});
    check_scene(ck, play_experts, &c, (scene_shape){.token_count = 40, .is_prefill = true});
    for (uint32_t vector = 0; vector < EXPERT_VECTORS; vector++) {
        check_context(ck, "vector %u alone", vector);
        expert_case lone = {64, 64, {FORMAT_Q8_0, FORMAT_Q8_0, FORMAT_Q8_0}, ACT_OFFSET_SWISH, 1, {2}, 1 << vector};
        check_scene(ck, play_experts, &lone, (scene_shape){.token_count = 2, .is_one_batch = true});
        check_scene(ck, play_experts, &lone, (scene_shape){.token_count = 17, .is_prefill = true});
    }
}

/* Where blocks are short, rows end within a tile, and start at every alignment. */
static void a_prompts_expert_has_the_scalar_codes_bits_in_every_format(checker *ck) {
    for (size_t i = 0; i < block_format_count; i++) {
        uint32_t f = block_formats[i];
        expert_case c = {fit_width(f, 288), fit_width(f, 96), {f, f, f}, i % CHECKED_ACTS, 1, {1 + i * 7 % 10}};
        check_context(ck, "%s, %u by %u, %u rows", format_name(f), c.width, c.ffn_width, c.row_counts[0]);
        check_scene(ck, play_experts, &c, (scene_shape){.token_count = 20, .is_prefill = true});
    }
}

static void experts_take_a_prompt(checker *ck) {
    expert_case c = {768, 64, {FORMAT_Q4_K, FORMAT_Q6_K, FORMAT_Q8_0}, ACT_SILU, 4, {40, 8, 1, 9}};
    check_scene(ck, play_experts, &c, (scene_shape){.token_count = 40, .is_prefill = true});
    c = (expert_case){1280, 96, {FORMAT_Q5_1, FORMAT_Q5_K, FORMAT_Q4_0}, ACT_SILU, 2, {MOST_JOB_ROWS, 5}};
    check_scene(ck, play_experts, &c, (scene_shape){.token_count = MOST_JOB_ROWS, .is_prefill = true});
    c = (expert_case){32, 800, {FORMAT_Q8_0, FORMAT_Q5_1, FORMAT_Q4_1}, ACT_GELU, 2, {3, 13}, EVERY_VECTOR};
    check_scene(ck, play_experts, &c, (scene_shape){.token_count = 17, .is_prefill = true});
}

const check_case expert_checks[] = {
    NAMED(an_expert_has_the_scalar_codes_bits_in_every_format),
    NAMED(experts_are_exact_in_mixed_formats_and_any_batch),
    NAMED(experts_are_copied_as_they_run_beside_a_product),
    NAMED(each_expert_takes_its_own_scales_and_biases),
    NAMED(a_prompts_expert_has_the_scalar_codes_bits_in_every_format),
    NAMED(experts_take_a_prompt),
    {0},
};

/* A whole expert in a format with long blocks would cost ref/ too much time, so each of the two launches has a scene.
 * Tensor cores take eight rows and a tile at a time. */
static void try_expert_ffn(checker *ck) {
    const op_check *check = ck->argument;
    uint32_t f = check->format, width = fit_width(f, check->shape.is_prefill ? 2 * TILE_ELEMENTS : 32);
    uint32_t rows = check->shape.is_prefill ? 9 : MIN(check->shape.token_count, 2);
    expert_case up = {width, 32, {f, f, FORMAT_Q8_0}, ACT_SILU, 1, {rows}, EVERY_VECTOR, !check->shape.is_prefill};
    check_scene(ck, play_experts, &up, check->shape);
    expert_case down = {32, width, {FORMAT_Q8_0, FORMAT_Q8_0, f}, ACT_GELU, 1, {rows}, EVERY_VECTOR};
    check_scene(ck, play_experts, &down, check->shape);
}

const op_check_plan expert_start_up[] = {
    {OP(expert_ffn), .over = FORMATS, .decode_counts = {2}},
    {OP(expert_ffn), .over = QUANTISED_FORMATS, .prefill_count = LONG_UBATCH, .fast_path = FAST_PRODUCTS},
    {0},
};
