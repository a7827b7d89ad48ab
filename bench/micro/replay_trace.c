/* Replays routing traces through the expert cache's policy and through LRU, and prints a table for each. */
#include "trace/trace.h"

#include <stdio.h>
#include <string.h>

static const char usage[] =
    "Usage: replay_trace TRACE...\n\n"
    "Prints the share of expert uses that a cache of four sizes would hit, after the first third of the tokens.\n\n"
    "A trace is text. Its first line is `TOKENS LAYERS EXPERTS TOP_K`. Each later line is one decoded token: the\n"
    "TOP_K experts of the first MoE layer, then those of the second, and so on, numbered from 0 within a layer.\n";

static bool print_row(const trace *t, const char *name, replay_policy policy, error *err) {
    printf("| %s |", name);
    for (uint32_t eighths = 1; eighths <= 4; eighths++) {
        replay_counts c;
        if (!trace_replay(t, policy, t->layer_count * t->expert_count * eighths / 8, &c, err)) return false;
        double tokens = (double)c.uses / t->layer_count / t->top_k;
        printf(" %.1f (%.1f) |", 100.0 * (double)c.hits / (double)c.uses, (double)c.copies / tokens);
    }
    printf("\n");
    return true;
}

static bool print_table(const char *path, error *err) {
    trace t;
    bool ok = trace_read(&t, path, err);
    if (ok) {
        printf("%s: %u tokens, %u layers, %u of %u experts. Hits in %% (copies a token)\n\n", path, t.token_count,
               t.layer_count, t.top_k, t.expert_count);
        printf("| Share of experts cached | 12.5%% | 25%% | 37.5%% | 50%% |\n|---|---|---|---|---|\n");
        ok = print_row(&t, "LRU", REPLAY_LRU, err) && print_row(&t, "Every miss admitted", REPLAY_EVERY_MISS, err) &&
             print_row(&t, "Admitted by a margin", REPLAY_EARNED, err);
        printf("\n");
    }
    trace_free(&t);
    return ok;
}

int main(int argc, char **argv) {
    bool wants_help = argc == 2 && (strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "--help") == 0);
    if (argc < 2 || wants_help) {
        fputs(usage, wants_help ? stdout : stderr);
        return wants_help ? 0 : 2;
    }
    for (int i = 1; i < argc; i++) {
        error err;
        if (print_table(argv[i], &err)) continue;
        log_line("replay_trace: %s", err.message);
        return 1;
    }
    return 0;
}
