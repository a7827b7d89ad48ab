/* Which checks run at start-up. The token counts reach every build of a kernel, so that none is loaded later. */
#include "backend/check/cases.h"

#define BIT(format) ((uint64_t)1 << (format))
#define FLOAT_FORMATS (BIT(FORMAT_F32) | BIT(FORMAT_F16) | BIT(FORMAT_BF16))
#define LONG_UBATCH (MOST_STEP_TOKENS + 1)

/* What a check is repeated for. */
typedef enum { ONCE, FORMATS, QUANTISED_FORMATS, HEADS, SPARSE_HEADS, STATE_HEADS, INDEX_HEADS } repetition;

typedef struct {
    const char *kernel;
    uint64_t op_bit; /* it runs for a model that has this op */
    op_check_function *function;
    repetition over;
    uint32_t decode_counts[3], prefill_count; /* 0 for none */
    uint32_t fast_path;
} op_check_plan;

#define OP(name) #name, OP_BIT(name), try_##name
#define OP_OF_EXPERTS(name) #name, OP_BIT(expert_ffn), try_##name

/* An op comes after those that its check leans on. */
static const op_check_plan plans[] = {
    {OP(look_up), FORMATS, {2}},
    {OP(norm), ONCE, {2}},
    {OP(add_norm), ONCE, {2}},
    {OP(multiply), FORMATS, {1, 3, 5}, LONG_UBATCH},
    {OP(gate), ONCE, {2}},
    {OP(attention), HEADS, {1, 2}, 3, FAST_SPLITS},
    {OP(attention), HEADS, {0}, LONG_UBATCH, FAST_ATTENTION},
    {"attention", OP_BIT(attention), try_sparse_attention, SPARSE_HEADS, {1}, 1, FAST_SPLITS},
    {OP(deltanet), STATE_HEADS, {2}, 3},
    {OP(deltanet), STATE_HEADS, {0}, LONG_UBATCH, FAST_DELTANET},
    {OP(choose_blocks), INDEX_HEADS, {1}, 2},
    {OP(norm_streams), ONCE, {2}},
    {OP(mix_streams), ONCE, {2}},
    {OP(add_ngrams), ONCE, {2}, 3},
    {OP(route), ONCE, {2}},
    {OP_OF_EXPERTS(dispatch), ONCE, {2}},
    {OP_OF_EXPERTS(predict), ONCE, {2}},
    {OP_OF_EXPERTS(copy_experts), ONCE, {1}},
    {OP(expert_ffn), FORMATS, {1, 2, MOST_STEP_TOKENS}},
    {OP(expert_ffn), QUANTISED_FORMATS, {0}, LONG_UBATCH, FAST_EXPERTS},
    {OP_OF_EXPERTS(merge), ONCE, {2}},
    {"chain", OP_BIT(norm), try_chain, ONCE, {1}},
    {OP(soft_cap), ONCE, {1}},
    {OP(select), ONCE, {1}},
};

typedef struct {
    backend *b;
    const op_needs *needs;
    uint64_t format_mask;
    bool may_fall_back;
} start_up;

static check_outcome run_op_check(const start_up *s, const op_check_plan *plan, op_check t, error *err) {
    if (t.shape.token_count == 0) return CHECK_PASSED;
    checker ck = {.b = s->b, .is_brief = true, .argument = &t};
    error subject = {0};
    if (plan->over == FORMATS || plan->over == QUANTISED_FORMATS) error_set(&subject, "%s, ", format_name(t.format));
    if (t.head_width) error_set(&subject, "heads of %u, ", t.head_width);
    check_context(&ck, "%s%s of %u", subject.message, t.shape.is_prefill ? "a prompt" : "a step", t.shape.token_count);
    return check_guarded(&ck, plan->function, err);
}

/* Bit n stands for a format's id, or for a head's width as in op_needs. */
static uint64_t repetitions(const start_up *s, repetition over) {
    const uint64_t masks[] = {
        [ONCE] = 1,
        [FORMATS] = s->format_mask,
        [QUANTISED_FORMATS] = s->format_mask & ~FLOAT_FORMATS,
        [HEADS] = s->needs->head_widths,
        [SPARSE_HEADS] = s->needs->sparse_head_widths,
        [STATE_HEADS] = s->needs->state_widths,
        [INDEX_HEADS] = s->needs->index_widths,
    };
    return masks[over];
}

static check_outcome run_op_checks(const start_up *s, const op_check_plan *plan, error *err) {
    bool is_by_width = plan->over >= HEADS;
    for (uint32_t n = 0; n < FORMAT_ID_LIMIT; n++) {
        if (!(repetitions(s, plan->over) & BIT(n)) || (!is_by_width && !ref_supports(n))) continue;
        op_check t = {.needs = s->needs, .format = is_by_width ? 0 : n, .head_width = is_by_width ? n * WIDTH_UNIT : 0};
        for (size_t i = 0; i <= COUNT_OF(plan->decode_counts); i++) {
            t.shape.is_prefill = i == COUNT_OF(plan->decode_counts);
            t.shape.token_count = t.shape.is_prefill ? plan->prefill_count : plan->decode_counts[i];
            check_outcome outcome = run_op_check(s, plan, t, err);
            if (outcome != CHECK_PASSED) return outcome;
        }
    }
    return CHECK_PASSED;
}

/* A fast kernel is to blame only when the same checks pass without it. */
static bool run_plan(const start_up *s, const op_check_plan *plan, error *err) {
    check_outcome outcome = run_op_checks(s, plan, err);
    if (outcome == CHECK_PASSED) return true;
    uint32_t *fast_paths = s->b->fast_paths;
    const char *kind = "";
    if (outcome == CHECK_DIFFERED && fast_paths && *fast_paths & plan->fast_path) {
        *fast_paths &= ~plan->fast_path;
        error plain;
        check_outcome plain_outcome = run_op_checks(s, plan, &plain);
        if (plain_outcome == CHECK_PASSED) {
            kind = plan->fast_path == FAST_DELTANET ? "chunked " : "tensor-core ";
        } else {
            outcome = plain_outcome;
            *err = plain;
        }
    }
    if (outcome == CHECK_DIFFERED) error_prefix(err, "its result differs from the reference");
    error_prefix(err, "the %s%s kernel failed its check on %s", kind, plan->kernel, s->b->description);
    if (!*kind || !s->may_fall_back) return false;
    log_line("notice: %s; the plain kernel takes its place", err->message);
    return true;
}

static bool run_plans(const start_up *s, error *err) {
    for (const op_check_plan *plan = plans; plan < plans + COUNT_OF(plans); plan++) {
        if (s->needs->op_mask & plan->op_bit && !run_plan(s, plan, err)) return false;
    }
    return true;
}

bool backend_check_kernels(backend *b, const op_needs *needs, uint64_t format_mask, error *err) {
    return run_plans(&(start_up){.b = b, .needs = needs, .format_mask = format_mask, .may_fall_back = true}, err);
}

/* Here a fast kernel may not fall back. The later models reach the other builds of attention, and each KV format. */
static void the_start_up_checks_pass(checker *ck) {
#define ATTENTION_ALONE(width, keys, values)                                                                           \
    { .op_mask = OP_BIT(attention), .head_widths = WIDTH_BIT(width), .key_format = (keys), .value_format = (values) }
    static const op_needs models[] = {
        {.op_mask = EVERY_OP,
         .has_spare_tokens = true,
         .head_widths = WIDTH_BIT(32) | WIDTH_BIT(256),
         .sparse_head_widths = WIDTH_BIT(32) | WIDTH_BIT(256),
         .state_widths = WIDTH_BIT(64) | WIDTH_BIT(MOST_STATE_WIDTH),
         .index_widths = WIDTH_BIT(32) | WIDTH_BIT(MOST_INDEX_WIDTH),
         .key_format = FORMAT_F16,
         .value_format = FORMAT_F16},
        ATTENTION_ALONE(32, FORMAT_Q8_0, FORMAT_Q8_0),
        ATTENTION_ALONE(32, FORMAT_Q4_0, FORMAT_Q4_0),
        ATTENTION_ALONE(64, FORMAT_Q4_0, FORMAT_Q8_0),
        ATTENTION_ALONE(128, FORMAT_Q8_0, FORMAT_Q4_0),
        ATTENTION_ALONE(MOST_HEAD_WIDTH, FORMAT_F16, FORMAT_Q8_0),
    };
    error err;
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        check_call(ck, run_plans(&(start_up){.b = ck->b, .needs = &models[i], .format_mask = UINT64_MAX}, &err), &err);
    }
}

const check_case start_up_checks[] = {NAMED(the_start_up_checks_pass), {0}};
