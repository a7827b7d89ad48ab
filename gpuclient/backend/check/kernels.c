/* Which trials run. The token counts reach every build of a kernel, so that none is loaded later. */
#include "backend/check/trial.h"

#define BIT(format) ((uint64_t)1 << (format))
#define NO_FORMAT 0
#define MODEL_FORMATS UINT64_MAX
#define KV_FORMATS (BIT(FORMAT_F16) | BIT(FORMAT_Q8_0) | BIT(FORMAT_Q4_0))
#define FLOAT_FORMATS (BIT(FORMAT_F32) | BIT(FORMAT_F16) | BIT(FORMAT_BF16))
#define QUANTISED_MODEL_FORMATS (MODEL_FORMATS & ~FLOAT_FORMATS)
#define LONG_PIECE (MOST_DECODE_TOKENS + 1)

typedef struct {
    const char *kernel;
    trial_function *function;
    uint64_t formats;
    uint32_t decode_counts[3], prompt_count; /* 0 for none */
    uint32_t fast_path;
} trial_plan;

/* An op comes after those that its trial leans on. */
static const trial_plan plans[] = {
    {"look_up", try_look_up, MODEL_FORMATS, {2}},
    {"norm", try_norm, NO_FORMAT, {2}},
    {"add_norm", try_add_norm, NO_FORMAT, {2}},
    {"multiply", try_multiply, MODEL_FORMATS, {1, 3, 5}, LONG_PIECE},
    {"gate", try_gate, NO_FORMAT, {2}},
    {"tensor-core decode attention", try_attention, BIT(FORMAT_F16), {1}, 0, FAST_SPLITS},
    {"attention", try_attention, KV_FORMATS, {1, 2}, 3},
    {"deltanet", try_deltanet, NO_FORMAT, {2}, 3},
    {"choose_blocks", try_choose_blocks, NO_FORMAT, {1}, 2},
    {"attention", try_sparse_attention, NO_FORMAT, {1}, 1},
    {"norm_streams", try_norm_streams, NO_FORMAT, {2}},
    {"mix_streams", try_mix_streams, NO_FORMAT, {2}},
    {"add_ngrams", try_add_ngrams, NO_FORMAT, {2}, 3},
    {"route", try_route, NO_FORMAT, {2}},
    {"dispatch", try_dispatch, NO_FORMAT, {2}},
    {"guess", try_guess, NO_FORMAT, {2}},
    {"copy_experts", try_copy_experts, NO_FORMAT, {1}},
    {"expert_ffn", try_expert_up, MODEL_FORMATS, {1, 2, MOST_DECODE_TOKENS}},
    {"expert_ffn", try_expert_down, MODEL_FORMATS, {1, 2, MOST_DECODE_TOKENS}},
    {"merge", try_merge, NO_FORMAT, {2}},
    {"soft_cap", try_soft_cap, NO_FORMAT, {1}},
    {"select", try_select, NO_FORMAT, {1}},
    {"tensor-core expert_ffn", try_expert_up, QUANTISED_MODEL_FORMATS, {0}, LONG_PIECE, FAST_EXPERTS},
    {"tensor-core expert_ffn", try_expert_down, QUANTISED_MODEL_FORMATS, {0}, LONG_PIECE, FAST_EXPERTS},
    {"tensor-core attention", try_attention_64, NO_FORMAT, {0}, LONG_PIECE, FAST_ATTENTION},
    {"tensor-core attention", try_attention_128, NO_FORMAT, {0}, LONG_PIECE, FAST_ATTENTION},
    {"tensor-core attention", try_attention_256, NO_FORMAT, {0}, LONG_PIECE, FAST_ATTENTION},
    {"tensor-core attention", try_attention_512, NO_FORMAT, {0}, LONG_PIECE, FAST_ATTENTION},
    {"chunked deltanet", try_deltanet, NO_FORMAT, {0}, LONG_PIECE, FAST_DELTANET},
};

static bool run_case(const trial_bench *bench, const trial_plan *plan, trial_case c, error *err) {
    uint32_t *fast_paths = bench->device->fast_paths;
    if (c.token_count == 0 || (plan->fast_path && !(fast_paths && *fast_paths & plan->fast_path))) return true;
    trial_outcome outcome = trial_run(bench, plan->function, c, err);
    if (outcome == TRIAL_MATCHED) return true;
    error_prefix(err, "the %s kernel failed its check on %s (%s%s%s of %u)", plan->kernel, bench->device->description,
                 plan->formats ? block_format_find(c.format)->name : "", plan->formats ? ", " : "",
                 c.is_prompt ? "a prompt" : "a step", c.token_count);
    if (outcome != TRIAL_DIFFERED || !plan->fast_path) return false;
    log_line("notice: %s; the plain kernel takes its place", err->message);
    *fast_paths &= ~plan->fast_path;
    return true;
}

static bool run_plan(const trial_bench *bench, const trial_plan *plan, uint64_t format_mask, error *err) {
    uint64_t formats = plan->formats ? plan->formats : BIT(FORMAT_F32);
    if (formats == MODEL_FORMATS || formats == QUANTISED_MODEL_FORMATS) formats &= format_mask;
    for (uint32_t format = 0; format < FORMAT_ID_LIMIT; format++) {
        if (!(formats & BIT(format)) || !ref_supports(format)) continue;
        for (size_t i = 0; i < COUNT_OF(plan->decode_counts); i++) {
            if (!run_case(bench, plan, (trial_case){format, plan->decode_counts[i]}, err)) return false;
        }
        if (!run_case(bench, plan, (trial_case){format, plan->prompt_count, true}, err)) return false;
    }
    return true;
}

bool backend_check_kernels(backend *b, uint64_t format_mask, error *err) {
    trial_bench bench;
    bool is_sound = trial_bench_open(&bench, b, err) || error_prefix(err, "checking the kernels");
    for (size_t i = 0; is_sound && i < COUNT_OF(plans); i++) is_sound = run_plan(&bench, &plans[i], format_mask, err);
    trial_bench_close(&bench);
    return is_sound;
}
