/* runs_driver MODEL cpu|gpu SEED ROUNDS [OPTION...]: steps of random runs, cut short at random, must give the bits of
 * an engine that takes one token at a time and never sees the dropped ones. Prints how often each case came up, as
 * JSON. The options are:
 *   host, graph   a value of --step. The tested engine then has a small cache, and leaves its misses to the daemon
 *   longest       runs of up to MOST_STEP_TOKENS, in place of RUN_TOKENS
 *   quantised     keys in Q8_0 and values in Q4_0 */
#include "engine/engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SEQUENCES = 3, RUN_TOKENS = 4, CONTEXT = 64, UBATCH_TOKENS = 18 };

typedef struct {
    engine *tested, *plain;
    uint64_t seed;
    uint32_t vocabulary, run_tokens;
    uint8_t *snapshot;
    float *rows; /* the tested engine's, for one step */
    uint32_t whole_runs, cut_runs, mixed_steps, prefills, restores, full_contexts;
} trial;

static error err;

static void require(bool ok) {
    if (ok) return;
    fprintf(stderr, "runs_driver: %s\n", err.message);
    exit(1);
}

static uint32_t below(trial *t, uint32_t limit) {
    return (uint32_t)(random_next(&t->seed) % limit);
}

static uint32_t room_of(const trial *t, uint32_t sequence) {
    return CONTEXT - engine_position(t->plain, sequence);
}

static void draw_tokens(trial *t, uint32_t *tokens, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) tokens[i] = below(t, t->vocabulary);
}

static const float *logits_of(engine *e, uint32_t row) {
    const float *logits = engine_logits(e, row, &err);
    require(logits != NULL);
    return logits;
}

static void compare_with_plain(const trial *t, const float *got, uint32_t sequence) {
    if (memcmp(got, logits_of(t->plain, 0), t->vocabulary * sizeof *got) == 0) return;
    require(error_set(&err, "sequence %u differs after %u tokens", sequence, engine_position(t->plain, sequence)));
}

static void prefill(trial *t, uint32_t sequence, uint32_t count) {
    uint32_t tokens[UBATCH_TOKENS];
    draw_tokens(t, tokens, count);
    prefill_span span = {.sequence = sequence, .tokens = tokens, .token_count = count, .ends_prompt = true},
                 same = span;
    require(engine_run_span(t->tested, &span, &err) && engine_run_span(t->plain, &same, &err));
    compare_with_plain(t, logits_of(t->tested, 0), sequence);
    t->prefills++;
}

/* `rows` are the run's results in the tested engine. */
static void commit(trial *t, token_run run, uint32_t kept_count, const float *rows) {
    engine_commit(t->tested, run.sequence, kept_count);
    for (size_t i = 0; i < kept_count; i++) {
        token_run one = {.sequence = run.sequence, .tokens = run.tokens + i, .token_count = 1};
        require(engine_step(t->plain, &one, 1, &err));
        compare_with_plain(t, rows + i * t->vocabulary, run.sequence);
    }
    t->whole_runs += kept_count == t->run_tokens;
    t->cut_runs += kept_count < run.token_count;
}

static void run_step(trial *t, const token_run *runs, uint32_t run_count) {
    require(engine_step(t->tested, runs, run_count, &err));
    size_t row_count = 0;
    for (uint32_t i = 0; i < run_count; i++) row_count += runs[i].token_count;
    for (size_t row = 0; row < row_count; row++) {
        memcpy(t->rows + row * t->vocabulary, logits_of(t->tested, row), t->vocabulary * sizeof(float));
    }
}

static void step_whole_run(trial *t, uint32_t sequence, uint32_t kept_count) {
    uint32_t tokens[MOST_STEP_TOKENS];
    draw_tokens(t, tokens, t->run_tokens);
    token_run run = {.sequence = sequence, .tokens = tokens, .token_count = t->run_tokens};
    run_step(t, &run, 1);
    commit(t, run, kept_count, t->rows);
}

static void step_at_random(trial *t) {
    uint32_t tokens[SEQUENCES][MOST_STEP_TOKENS], step_room = MOST_STEP_TOKENS;
    uint32_t run_count = 1 + below(t, SEQUENCES), first_sequence = below(t, SEQUENCES);
    token_run runs[SEQUENCES];
    for (uint32_t i = 0; i < run_count; i++) {
        uint32_t sequence = (first_sequence + i) % SEQUENCES, later_runs = run_count - 1 - i;
        uint32_t most = MIN(MIN(t->run_tokens, room_of(t, sequence)), step_room - later_runs);
        runs[i] = (token_run){.sequence = sequence, .tokens = tokens[i], .token_count = 1 + below(t, most)};
        draw_tokens(t, tokens[i], runs[i].token_count);
        step_room -= runs[i].token_count;
    }
    run_step(t, runs, run_count);
    const float *rows = t->rows;
    for (uint32_t i = 0; i < run_count; i++) {
        commit(t, runs[i], 1 + below(t, runs[i].token_count), rows);
        rows += (size_t)runs[i].token_count * t->vocabulary;
    }
    t->mixed_steps += run_count > 1 && runs[0].token_count != runs[1].token_count;
}

/* The tested engine alone goes on, and comes back by its snapshot, as prefix reuse does. */
static void wander_and_restore(trial *t, uint32_t sequence) {
    uint32_t position = engine_position(t->tested, sequence), tokens[MOST_STEP_TOKENS];
    uint32_t count = MIN(t->run_tokens, room_of(t, sequence));
    require(engine_copy_snapshot(t->tested, sequence, t->snapshot, TO_HOST, &err));
    draw_tokens(t, tokens, count);
    token_run run = {.sequence = sequence, .tokens = tokens, .token_count = count};
    require(engine_step(t->tested, &run, 1, &err));
    engine_commit(t->tested, sequence, 1 + below(t, count));
    if (engine_position(t->tested, sequence) > engine_plan(t->tested)->sizes.rewindable_tokens) {
        require(engine_copy_snapshot(t->tested, sequence, t->snapshot, FROM_HOST, &err));
    }
    engine_seek(t->tested, sequence, position);
    t->restores++;
}

/* A sequence as long as rewindable_tokens goes back to its start with no snapshot, though its dropped tokens have
 * filled the spare rows of the rings. */
static void rewind_within_rings(trial *t, uint32_t sequence) {
    uint32_t limit = engine_plan(t->tested)->sizes.rewindable_tokens;
    if (limit < 2 || limit >= CONTEXT) return;
    while (engine_position(t->plain, sequence) < limit - 1) {
        prefill(t, sequence, MIN(limit - 1 - engine_position(t->plain, sequence), (uint32_t)UBATCH_TOKENS));
    }
    step_whole_run(t, sequence, 1);
    engine_seek(t->tested, sequence, 1);
    engine_seek(t->plain, sequence, 1);
    step_whole_run(t, sequence, 1);
}

static void require_refusal(trial *t, const token_run *runs, uint32_t run_count, const char *words) {
    if (engine_step(t->tested, runs, run_count, &err)) require(error_set(&err, "not refused: %s", words));
    require(strstr(err.message, words) != NULL);
}

static void check_refusals(trial *t) {
    const uint32_t tokens[MOST_STEP_TOKENS + 1] = {0};
    token_run run = {.tokens = tokens, .token_count = 1}, twice[] = {run, run};
    require_refusal(t, twice, 2, "two runs of sequence 0");
    run.token_count = t->run_tokens + 1;
    require_refusal(t, &run, 1, "a run has");
    run = (token_run){.sequence = SEQUENCES, .tokens = tokens, .token_count = 1};
    require_refusal(t, &run, 1, "names sequence 3");
}

static void restart(trial *t, uint32_t sequence) {
    engine_seek(t->tested, sequence, 0);
    engine_seek(t->plain, sequence, 0);
}

static void restart_full_sequences(trial *t) {
    for (uint32_t sequence = 0; sequence < SEQUENCES; sequence++) {
        if (room_of(t, sequence)) continue;
        restart(t, sequence);
        t->full_contexts++;
    }
}

/* First the cases that must come up: a whole run, one cut to two, and after a cut both prefills and a restore. */
static void play(trial *t, uint32_t rounds) {
    check_refusals(t);
    prefill(t, 1, 3);
    step_whole_run(t, 1, t->run_tokens);
    step_whole_run(t, 1, 2);
    step_whole_run(t, 1, 3);
    prefill(t, 1, UBATCH_TOKENS);
    step_whole_run(t, 1, 2);
    wander_and_restore(t, 1);
    prefill(t, 1, 2);
    rewind_within_rings(t, 2);
    for (uint32_t round = 0; round < rounds; round++) {
        uint32_t sequence = below(t, SEQUENCES), event = below(t, 8);
        if (event == 0) prefill(t, sequence, 1 + below(t, MIN((uint32_t)UBATCH_TOKENS, room_of(t, sequence))));
        if (event == 1) wander_and_restore(t, sequence);
        if (event == 2 && sequence == 0) restart(t, sequence); /* the others go on to the end of their context */
        restart_full_sequences(t);
        step_at_random(t);
        restart_full_sequences(t);
    }
}

static choice given(uint64_t value) {
    return (choice){.value = value, .source = FROM_FLAG};
}

static engine *load(engine_config config) {
    engine *e = engine_open(&config, &err);
    require(e && engine_make_plan(e, &(plan_extras){0}, &err) && engine_load(e, &err));
    return e;
}

static bool has_option(char **argv, const char *name) {
    for (char **option = argv + 5; *option; option++) {
        if (strcmp(*option, name) == 0) return true;
    }
    return false;
}

int main(int argc, char **argv) {
    require(argc >= 5 || error_set(&err, "give MODEL cpu|gpu SEED ROUNDS [OPTION...]"));
    engine_config config = {.model_path = argv[1], .thread_count = 1, .vram_bytes = given(256 * MIB)};
    config.settings = (plan_settings){.sequences = given(SEQUENCES),
                                      .context = given((uint64_t)SEQUENCES * CONTEXT),
                                      .ubatch_tokens = given(UBATCH_TOKENS)};
    if (strcmp(argv[2], "cpu") == 0) {
        config.settings.device_layers = given(0);
        config.vram_bytes = (choice){0};
    }
    if (has_option(argv, "quantised")) {
        config.settings.key_format = given(FORMAT_Q8_0);
        config.settings.value_format = given(FORMAT_Q4_0);
    }
    trial t = {.seed = strtoull(argv[3], NULL, 10), .plain = load(config)};
    t.run_tokens = has_option(argv, "longest") ? MOST_STEP_TOKENS : RUN_TOKENS;
    config.settings.draft_tokens = (choice){.value = t.run_tokens - 1, .source = FROM_FLAG};
    if (has_option(argv, "host") || has_option(argv, "graph")) {
        config.stepping = has_option(argv, "host") ? STEP_HOST : STEP_GRAPH;
        config.settings.cache_experts = given(2);
        config.settings.miss = given(MISS_COMPUTE);
    }
    t.tested = load(config);

    const plan *p = engine_plan(t.tested);
    require(p->model.context == CONTEXT || error_set(&err, "the plan changed the context to %u", p->model.context));
    t.vocabulary = p->facts.vocabulary;
    t.snapshot = alloc_zeroed(p->sizes.snapshot_bytes + 1, &err);
    t.rows = alloc_array((size_t)MOST_STEP_TOKENS * t.vocabulary, sizeof(float), &err);
    require(t.snapshot && t.rows);
    play(&t, (uint32_t)strtoul(argv[4], NULL, 10));

    engine_stats stats = engine_report(t.tested);
    printf("{\"whole_runs\": %u, \"cut_runs\": %u, \"mixed_steps\": %u, \"prefills\": %u, \"restores\": %u, "
           "\"full_contexts\": %u, \"graphs\": %d, \"resumed_steps\": %" PRIu64 "}\n",
           t.whole_runs, t.cut_runs, t.mixed_steps, t.prefills, t.restores, t.full_contexts, stats.uses_graphs,
           stats.experts.resumed_steps);
    engine_close(t.tested);
    engine_close(t.plain);
    free(t.snapshot);
    free(t.rows);
    return 0;
}
