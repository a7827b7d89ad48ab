/* One text goes through the model on the CPU, and on the card with its experts placed in several ways. */
#include "cli/commands/check/model_checks.h"

#include "scheduler/forced.h"
#include "scheduler/served_model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The shortest prompt that takes a prompt's own kernels, and some steps. */
enum { PROMPT_TOKENS = MOST_STEP_TOKENS + 1, ROWS = 9, TOKENS = PROMPT_TOKENS + ROWS - 1, CONTEXT = 32 };

/* Of the logits' own deviation, in the median row. Two back ends round differently, which now and then swaps a
 * router's last choice. A trained model's rows for two different tokens are 0.5 or more apart. */
#define MOST_DISTANCE 0.25

#define TEXT                                                                                                           \
    "The river rises in the hills to the north of the town, and flows south for two hundred miles before it reaches "  \
    "the sea. In the spring, when the snow melts, it often floods the fields on both of its banks."

typedef struct {
    check_report *report;
    uint32_t tokens[TOKENS], vocabulary, small_cache;
    bool has_experts;
} model_check;

typedef struct {
    served_model *model;
    float *logits; /* [ROWS][vocabulary] */
    size_t row_count;
} model_run;

/* A model is less sensitive to rounding on text than on arbitrary ids, which serve where it has no tokenizer. */
static void choose_tokens(model_check *c, const gguf *file) {
    error ignored;
    token_list text = {0};
    tokenizer *t = tokenizer_create(file, &ignored);
    bool has_text = t && tokenizer_encode(t, slice_of(TEXT), ENCODE_BOS, &text, &ignored) && text.count >= TOKENS;
    for (uint32_t i = 0; i < TOKENS; i++) c->tokens[i] = has_text ? text.ids[i] : i;
    token_list_free(&text);
    tokenizer_destroy(t);
}

static bool keep_row(void *argument, const float *logits, error *err) {
    model_run *run = argument;
    size_t vocabulary = run->model->plan->facts.vocabulary;
    for (size_t i = 0; i < vocabulary; i++) {
        if (!isfinite(logits[i])) return error_set(err, "logit %zu of row %zu is not finite", i, run->row_count);
    }
    memcpy(run->logits + run->row_count * vocabulary, logits, vocabulary * sizeof *logits);
    run->row_count++;
    return true;
}

static bool keep_rows(const model_check *c, model_run *run, error *err) {
    forced_text text = {
        .tokens = c->tokens,
        .prompt_count = PROMPT_TOKENS,
        .step_count = ROWS - 1,
        .take_row = keep_row,
        .argument = run,
        .allows_not_finite = true, /* the scheduler's complaint would advise this very command */
    };
    job *j = forced_prefill(run->model->scheduler, &text, err);
    bool ok = j != NULL;
    for (size_t step = 0; ok && step < text.step_count; step++) ok = forced_step(&j, 1, err);
    job_release(j);
    return ok;
}

/* The run needs close_run even when this fails. */
static bool run_model(model_check *c, const engine_config *config, model_run *run, error *detail) {
    *run = (model_run){.model = served_model_open(&(served_model_config){.engine = *config}, detail)};
    if (!run->model) return false;
    c->vocabulary = run->model->plan->facts.vocabulary;
    run->logits = alloc_array((size_t)ROWS * c->vocabulary, sizeof(float), detail);
    if (!run->logits) return false;
    if (!served_model_start(run->model, &(scheduler_config){.runs_in_caller = true}, detail)) return false;
    if (!keep_rows(c, run, detail)) return false;

    engine_stats stats = engine_report(run->model->engine);
    const experts_stats *x = &stats.experts;
    error_set(detail, "%d rows", ROWS);
    if (stats.has_cache) {
        error_set(detail, "%d rows; %" PRIu64 " hits, %" PRIu64 " copied, %" PRIu64 " computed", ROWS, x->hits,
                  x->copied, x->computed);
    }
    return true;
}

static void close_model(model_run *run) {
    served_model_release(run->model);
    run->model = NULL;
}

static void close_run(model_run *run) {
    close_model(run);
    free(run->logits);
}

/* ---- Placements. */

typedef struct {
    const char *name;
    miss_mode miss;
    prefetch_mode prefetch;
    step_mode stepping;
    bool has_cache, is_pinned;
} placement;

static const placement placements[] = {
    {.name = "copied_experts_give_the_same_bits",
     .miss = MISS_COPY,
     .prefetch = PREFETCH_ON,
     .has_cache = true,
     .is_pinned = true},
    {.name = "computed_experts_give_the_same_bits", .miss = MISS_COMPUTE, .prefetch = PREFETCH_OFF, .is_pinned = true},
    {.name = "host_steps_with_nothing_pinned_give_the_same_bits",
     .miss = MISS_COPY,
     .prefetch = PREFETCH_OFF,
     .stepping = STEP_HOST,
     .has_cache = true},
};

static choice given(uint64_t value) {
    return (choice){.value = value, .source = FROM_FLAG};
}

static bool has_same_bits(const model_check *c, const float *found, const float *wanted, error *detail) {
    for (size_t i = 0; i < (size_t)ROWS * c->vocabulary; i++) {
        if (memcmp((const uint8_t *)&found[i], (const uint8_t *)&wanted[i], sizeof(float)) == 0) continue;
        return error_set(detail, "logit %zu of row %zu is %.9g, but %.9g in the first run", i % c->vocabulary,
                         i / c->vocabulary, found[i], wanted[i]);
    }
    return true;
}

static void check_placements(model_check *c, engine_config config, const float *wanted, bool is_gpu) {
    choice pin_bytes = config.settings.pin_bytes;
    for (const placement *p = placements; p < placements + COUNT_OF(placements); p++) {
        if (!c->has_experts && !(is_gpu && p->stepping == STEP_HOST)) continue;
        config.stepping = p->stepping;
        config.settings.miss = given(p->miss);
        config.settings.prefetch = given(p->prefetch);
        config.settings.cache_experts = given(p->has_cache ? c->small_cache : 0);
        config.settings.pin_bytes = p->is_pinned ? pin_bytes : given(0);
        model_run run;
        error detail;
        bool passed = run_model(c, &config, &run, &detail) && has_same_bits(c, run.logits, wanted, &detail);
        check_report_add(c->report, "model", p->name, passed, &detail);
        close_run(&run);
    }
}

/* ---- The card against the CPU. */

/* A shift of a whole row changes no probability. */
static double row_distance(const float *found, const float *wanted, size_t count) {
    double mean = 0, shift = 0, spread = 0, difference = 0;
    for (size_t i = 0; i < count; i++) {
        mean += wanted[i] / (double)count;
        shift += ((double)found[i] - wanted[i]) / (double)count;
    }
    for (size_t i = 0; i < count; i++) {
        spread += pow(wanted[i] - mean, 2);
        difference += pow((double)found[i] - wanted[i] - shift, 2);
    }
    return difference > 0 ? sqrt(difference / spread) : 0;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool agrees(const model_check *c, const float *found, const float *wanted, error *detail) {
    double distances[ROWS];
    for (size_t row = 0; row < ROWS; row++) {
        distances[row] = row_distance(found + row * c->vocabulary, wanted + row * c->vocabulary, c->vocabulary);
    }
    qsort(distances, ROWS, sizeof *distances, compare_doubles);
    error_set(detail, "%.2g of their deviation apart in the median row, where %g is allowed; %.2g at most",
              distances[ROWS / 2], MOST_DISTANCE, distances[ROWS - 1]);
    return distances[ROWS / 2] <= MOST_DISTANCE;
}

/* The other placements take a cache that is small enough to miss, and no larger than one that fits. */
static bool run_first(model_check *c, const char *name, const engine_config *config, model_run *run) {
    error detail;
    bool has_run = run_model(c, config, run, &detail);
    check_report_add(c->report, "model", name, has_run, &detail);
    if (!has_run) return false;
    const plan *p = run->model->plan;
    c->has_experts = p->facts.top_k > 0;
    c->small_cache = p->budget.is_gpu ? (uint32_t)MIN(p->facts.top_k, p->settings.cache_experts.value) : 1;
    return true;
}

/* The model's own graphs and pinned experts are far larger than those of any other check. */
static bool needs_no_fallback(const engine *e, error *detail) {
    engine_stats stats = engine_report(e);
    if (stats.given_up) return error_set(detail, "it has to do without %s", stats.given_up);
    error_set(detail, "%s of VRAM, and %s of experts pinned", size_format(stats.vram_bytes).text,
              size_format(stats.experts.pinned_bytes).text);
    return true;
}

void check_logits(check_report *report, const gguf *file, engine_config config, bool has_card) {
    config.starts_warm = false;
    config.settings.context = given(CONTEXT);
    config.settings.ubatch_tokens = given(CONTEXT);
    engine_config cpu_config = config;
    cpu_config.settings.device_layers = given(0);
    model_check c = {.report = report};
    choose_tokens(&c, file);

    /* The CPU's model stays open, so that its daemon reads the experts once for all the runs. */
    model_run on_cpu, on_card = {0};
    bool runs_on_cpu = run_first(&c, "the_model_runs_on_the_cpu", &cpu_config, &on_cpu);
    if (!has_card && runs_on_cpu) check_placements(&c, cpu_config, on_cpu.logits, false);
    if (has_card && run_first(&c, "the_model_runs_on_the_card", &config, &on_card)) {
        error detail;
        check_report_add(report, "model", "it_needs_no_fallback", needs_no_fallback(on_card.model->engine, &detail),
                         &detail);
        close_model(&on_card);
        if (runs_on_cpu) {
            bool passed = agrees(&c, on_card.logits, on_cpu.logits, &detail);
            check_report_add(report, "model", "its_logits_agree_with_the_cpus", passed, &detail);
        }
        check_placements(&c, config, on_card.logits, true);
    }
    close_run(&on_card);
    close_run(&on_cpu);
}
