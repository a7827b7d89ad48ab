/* Measures what a run of four tokens of one sequence costs on the CPU, in steps of one token.
 * The two kinds of step take turns in short rounds, so that other load on the machine favours neither. */
#include "runner/runner.h"
#include "tool/tool.h"

#include <stdio.h>

enum { MODEL, THREADS, PROMPT, ROUNDS, HELP };
enum { RUN_TOKENS = 4, ROUND_STEPS = 4, ROUND_TOKENS = ROUND_STEPS * (1 + RUN_TOKENS) };
enum { DEFAULT_PROMPT = 512, MOST_PROMPT = 1 << 16, DEFAULT_ROUNDS = 16, MOST_ROUNDS = 256 };
/* The ids whose embeddings drift in a twin: see bench/twin.py. */
enum { FIRST_ID = 1000, ID_COUNT = 8192 };
#define MOST_RATIO 1.6

static const flag flags[] = {
    [MODEL] = {"-m --model", FLAG_TEXT, "FILE", .help = "A GGUF file. The goal is for the Qwen twin of 8 layers"},
    [THREADS] = {"-t --threads", FLAG_INTEGER, "N", .help = "For both sides (default: one a core)", .least = 1,
                 .most = 1024},
    [PROMPT] = {"-p --prompt", FLAG_INTEGER, "N", .help = "Tokens before the first step (default: 512)", .least = 1,
                .most = MOST_PROMPT},
    [ROUNDS] = {"-r --rounds", FLAG_INTEGER, "N", .help = "Rounds of 4 steps a side (default: 16)", .least = 1,
                .most = MOST_ROUNDS},
    [HELP] = {"-h --help", FLAG_SWITCH, .help = "Print this"},
};

/* The sequence never sees a token twice, so no side finds the other's experts in a cache. */
static bool time_steps(engine *e, const uint32_t *tokens, uint32_t run_tokens, double *seconds, error *err) {
    for (size_t i = 0; i < ROUND_STEPS; i++) {
        uint64_t start_ns = clock_now_ns();
        if (!runner_step(e, tokens + engine_position(e, 0), run_tokens, err)) return false;
        seconds[i] = clock_seconds_since(start_ns);
    }
    return true;
}

static bool compare(engine *e, uint32_t prompt_tokens, size_t rounds, error *err) {
    static uint32_t tokens[MOST_PROMPT + MOST_ROUNDS * ROUND_TOKENS];
    for (uint32_t i = 0; i < COUNT_OF(tokens); i++) {
        tokens[i] = (FIRST_ID + i % ID_COUNT) % engine_plan(e)->facts.vocabulary;
    }
    if (!runner_prefill(e, tokens, prompt_tokens, err)) return false;

    double singles[MOST_ROUNDS * ROUND_STEPS], runs[MOST_ROUNDS * ROUND_STEPS];
    size_t count = rounds * ROUND_STEPS;
    for (size_t at = 0; at < count; at += ROUND_STEPS) {
        if (!time_steps(e, tokens, 1, singles + at, err)) return false;
        if (!time_steps(e, tokens, RUN_TOKENS, runs + at, err)) return false;
    }
    double single = tool_median(singles, count), run = tool_median(runs, count), ratio = run / single;
    printf("%s; the median of %zu steps a side\n\n", engine_device(e), count);
    printf("| One token, ms | A run of %d, ms | Ratio | Goal |\n|---|---|---|---|\n", RUN_TOKENS);
    printf("| %.3f | %.3f | %.2f | at most %g |\n", 1e3 * single, 1e3 * run, ratio, MOST_RATIO);
    return ratio <= MOST_RATIO || error_set(err, "the goal is missed");
}

static bool run(const setting *settings, error *err) {
    uint32_t prompt_tokens = settings[PROMPT].source ? (uint32_t)settings[PROMPT].integer : DEFAULT_PROMPT;
    uint32_t rounds = settings[ROUNDS].source ? (uint32_t)settings[ROUNDS].integer : DEFAULT_ROUNDS;
    engine *e = runner_open(settings[MODEL].text, (uint32_t)settings[THREADS].integer,
                            prompt_tokens + rounds * ROUND_TOKENS, RUN_TOKENS, err);
    bool ok = e && compare(e, prompt_tokens, rounds, err);
    engine_close(e);
    return ok;
}

int main(int argc, char **argv) {
    tool t = {
        .name = "run_cost",
        .needed_usage = "-m FILE",
        .purpose = "Compares a decode step of four tokens of one sequence with a step of one, on the CPU.",
        .flags = {.flags = flags, .count = COUNT_OF(flags)},
        .needed_flag = MODEL,
        .help_flag = HELP,
        .run = run,
    };
    return tool_main(&t, argc, argv);
}
