/* Our side of bench/compare_perplexity.py. Standard input has chunks of ids, each id 4 bytes in the machine's order.
 *
 * A chunk is a prompt as far as its middle token. The ids after that are scored, and go through decode's kernels in the
 * longest runs, which have the bits of single steps and read each weight once. */
#include "runner/runner.h"
#include "tool/tool.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MODEL, THREADS, CONTEXT, HELP };
enum { DEFAULT_CONTEXT = 256 };

static const flag flags[] = {
    [MODEL] = {"-m --model", FLAG_TEXT, "FILE", .help = "A GGUF file"},
    [THREADS] = {"-t --threads", FLAG_INTEGER, "N", .help = "On the CPU (default: one a core)", .least = 1,
                 .most = 1024},
    [CONTEXT] = {"-c --context", FLAG_INTEGER, "N", .help = "The ids in a chunk (default: 256)", .least = 4,
                 .most = 1 << 20},
    [HELP] = {"-h --help", FLAG_SWITCH, .help = "Print this"},
};

typedef struct {
    double loss;
    uint64_t count;
} score;

static bool score_rows(engine *e, const uint32_t *targets, uint32_t count, score *total, error *err) {
    uint32_t vocabulary = engine_plan(e)->facts.vocabulary;
    for (uint32_t row = 0; row < count; row++) {
        const float *logits = engine_logits(e, row, err);
        if (!logits) return false;
        float peak = logits[0];
        for (uint32_t i = 1; i < vocabulary; i++) peak = MAX(peak, logits[i]);
        double sum = 0;
        for (uint32_t i = 0; i < vocabulary; i++) sum += expf(logits[i] - peak);
        total->loss += log(sum) - (logits[targets[row]] - peak);
        total->count++;
    }
    return isfinite(total->loss) || error_set(err, "a logit is not finite");
}

static bool score_chunk(engine *e, const uint32_t *ids, uint32_t count, score *total, error *err) {
    uint32_t vocabulary = engine_plan(e)->facts.vocabulary, prompt_count = count / 2 + 1;
    for (uint32_t i = 0; i < count; i++) {
        if (ids[i] >= vocabulary) return error_set(err, "id %u is past the vocabulary of %u", ids[i], vocabulary);
    }
    if (!runner_prefill(e, ids, prompt_count, err) || !score_rows(e, ids + prompt_count, 1, total, err)) return false;
    for (uint32_t at = prompt_count; at < count - 1; at += MOST_STEP_TOKENS) {
        uint32_t run_tokens = MIN(count - 1 - at, (uint32_t)MOST_STEP_TOKENS);
        if (!runner_step(e, ids + at, run_tokens, err)) return false;
        if (!score_rows(e, ids + at + 1, run_tokens, total, err)) return false;
    }
    return true;
}

static bool score_input(engine *e, uint32_t *ids, uint32_t context, error *err) {
    score total = {0};
    size_t chunk_bytes = context * sizeof *ids, bytes;
    while ((bytes = fread(ids, 1, chunk_bytes, stdin)) == chunk_bytes) {
        if (!score_chunk(e, ids, context, &total, err)) return false;
    }
    if (bytes || !total.count) return error_set(err, "standard input must hold whole chunks of %u ids", context);
    printf("{\"scored_tokens\": %" PRIu64 ", \"perplexity\": %.9g}\n", total.count,
           exp(total.loss / (double)total.count));
    return true;
}

static bool run(const setting *settings, error *err) {
    uint32_t context = settings[CONTEXT].source ? (uint32_t)settings[CONTEXT].integer : DEFAULT_CONTEXT;
    uint32_t thread_count = (uint32_t)settings[THREADS].integer, *ids = alloc_array(context, sizeof *ids, err);
    engine *e = ids ? runner_open(settings[MODEL].text, thread_count, context, MOST_STEP_TOKENS, err) : NULL;
    bool ok = e && score_input(e, ids, context, err);
    engine_close(e);
    free(ids);
    return ok;
}

int main(int argc, char **argv) {
    tool t = {
        .name = "score_chunks",
        .needed_usage = "-m FILE",
        .purpose = "Prints the perplexity of the second halves of the chunks of ids on standard input.",
        .flags = {.flags = flags, .count = COUNT_OF(flags)},
        .needed_flag = MODEL,
        .help_flag = HELP,
        .run = run,
    };
    return tool_main(&t, argc, argv);
}
