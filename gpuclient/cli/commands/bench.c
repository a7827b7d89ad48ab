#include "cli/flags/sampling.h"
#include "cli/reports/profile.h"

#include <stdlib.h>

/* The ids whose embeddings drift in a twin: see bench/twin.py. */
enum { FIRST_ID = 1000, ID_COUNT = 8192, SEQUENCE_STRIDE = 509 };

typedef struct {
    session session;
    uint32_t sequence_count, prompt_tokens, decode_tokens, follow_up_tokens;
    picker pickers[MOST_SEQUENCES];
    double prompt_seconds, decode_seconds, follow_up_seconds;
    uint64_t prefill_link_bytes;
    backend_counts decode_counts;
    profile *profile;        /* or NULL */
    profile_report measured; /* at the end of decode; only `stats` without a profile */
} trial;

static trial trial_of(const setting *options) {
    return (trial){.sequence_count = (uint32_t)MAX(options[OPT_SEQUENCES].integer, 1),
                   .prompt_tokens = (uint32_t)option_or(&options[OPT_BENCH_PROMPT], DEFAULT_BENCH_PROMPT),
                   .decode_tokens = (uint32_t)option_or(&options[OPT_BENCH_DECODE], DEFAULT_BENCH_DECODE),
                   .follow_up_tokens = (uint32_t)options[OPT_FOLLOW_UP].integer};
}

static uint64_t sequence_tokens(const trial *t) {
    return (uint64_t)t->prompt_tokens + t->decode_tokens + t->follow_up_tokens;
}

static uint64_t needed_context(const trial *t) {
    return t->sequence_count * sequence_tokens(t);
}

static void check(const setting *options, buffer *complaints) {
    if (options[OPT_DEGRADE_GUESSES].integer && options[OPT_PREFETCH].integer == PREFETCH_OFF)
        flags_complain(complaints, options[OPT_DEGRADE_GUESSES].name, "--prefetch off makes no guesses");
    trial t = trial_of(options);
    if (needed_context(&t) <= MOST_CONTEXT) return;
    flags_complain(complaints, "-p", "with -n and -np it makes %" PRIu64 " tokens, and the limit is %d",
                   needed_context(&t), MOST_CONTEXT);
}

/* The sampled tokens are dropped, so that the routing is the same in every run and in every engine. */
static uint32_t take_token(trial *t, uint32_t sequence, uint32_t position) {
    uint32_t token =
        (FIRST_ID + (SEQUENCE_STRIDE * sequence + position) % ID_COUNT) % t->session.plan->facts.vocabulary;
    sampler_accept(t->pickers[sequence].sampler, token);
    return token;
}

static bool time_prompts(trial *t, uint32_t count, double *seconds, error *err) {
    engine *e = t->session.engine;
    uint32_t *tokens = alloc_array(count, sizeof *tokens, err), picked;
    bool ok = tokens != NULL;
    uint64_t start_ns = clock_now_ns();
    for (uint32_t sequence = 0; ok && sequence < t->sequence_count; sequence++) {
        for (uint32_t i = 0; i < count; i++) tokens[i] = take_token(t, sequence, engine_position(e, sequence) + i);
        picker_prepare(&t->pickers[sequence], e, 0);
        ok = engine_prompt(e, sequence, tokens, count, err) && picker_pick(&t->pickers[sequence], e, &picked, err);
    }
    *seconds = clock_seconds_since(start_ns);
    free(tokens);
    return ok;
}

static bool time_decode(trial *t, error *err) {
    engine *e = t->session.engine;
    uint64_t start_ns = clock_now_ns();
    for (uint32_t i = 0; i < t->decode_tokens; i++) {
        uint32_t sequences[MOST_SEQUENCES], tokens[MOST_SEQUENCES];
        for (uint32_t row = 0; row < t->sequence_count; row++) {
            sequences[row] = row;
            tokens[row] = take_token(t, row, t->prompt_tokens + i);
            picker_prepare(&t->pickers[row], e, row);
        }
        if (!engine_step(e, sequences, tokens, t->sequence_count, err)) return false;
        for (uint32_t row = 0; row < t->sequence_count; row++) {
            if (!picker_pick(&t->pickers[row], e, &tokens[row], err)) return false;
        }
    }
    t->decode_seconds = clock_seconds_since(start_ns);
    return true;
}

static backend_counts counts_so_far(const trial *t) {
    backend *b = engine_backend(t->session.engine);
    return b->is_gpu ? b->count(b) : (backend_counts){0};
}

static bool run_trial(trial *t, error *err) {
    engine *e = t->session.engine;
    if (!time_prompts(t, t->prompt_tokens, &t->prompt_seconds, err)) return false;
    t->prefill_link_bytes = engine_report(e).experts.prefill_link_bytes;
    if (t->profile && !profile_start(t->profile, err)) return false;
    backend_counts before = counts_so_far(t);
    if (!time_decode(t, err)) return false;
    backend_counts after = counts_so_far(t);
    t->decode_counts =
        (backend_counts){after.kernel_launches - before.kernel_launches, after.host_waits - before.host_waits};
    if (t->profile && !profile_stop(t->profile, &t->measured.totals, err)) return false;
    t->measured.stats = engine_report(e);
    return !t->follow_up_tokens || time_prompts(t, t->follow_up_tokens, &t->follow_up_seconds, err);
}

static double speed_of(const trial *t, uint32_t token_count, double seconds) {
    return (double)t->sequence_count * token_count / seconds;
}

static uint64_t bytes_per_token(const trial *t, uint64_t bytes, uint32_t token_count) {
    return bytes / MAX((uint64_t)t->sequence_count * token_count, 1);
}

static double per_decoded_token(const trial *t, uint64_t count) {
    return (double)count / t->sequence_count / t->decode_tokens;
}

static double prediction_precision(const experts_stats *x) {
    return (double)x->predictions_used / (double)MAX(x->predicted, 1);
}

static double prediction_recall(const experts_stats *x) {
    return (double)x->predictions_used / (double)MAX(x->predictions_used + x->copied + x->computed, 1);
}

static bool print_json(const trial *t, error *err) {
    const engine_stats *stats = &t->measured.stats;
    // clang-format off
    json_t *out = json_pack("{sf sf sf sf sf sI sI sI sf sf si si si sb so so}",
        "prefill_tps", speed_of(t, t->prompt_tokens, t->prompt_seconds),
        "decode_tps", speed_of(t, t->decode_tokens, t->decode_seconds),
        "hit_rate", stats_hit_rate(stats),
        "guess_precision", prediction_precision(&stats->experts),
        "guess_recall", prediction_recall(&stats->experts),
        "peak_vram_bytes", (json_int_t)stats->vram_bytes,
        "link_bytes_per_token", (json_int_t)bytes_per_token(t, stats->experts.link_bytes, t->decode_tokens),
        "link_bytes_per_prompt_token", (json_int_t)bytes_per_token(t, t->prefill_link_bytes, t->prompt_tokens),
        "launches_per_token", per_decoded_token(t, t->decode_counts.kernel_launches),
        "host_waits_per_token", per_decoded_token(t, t->decode_counts.host_waits),
        "sequences", (int)t->sequence_count,
        "prompt_tokens", (int)t->prompt_tokens,
        "decode_tokens", (int)t->decode_tokens,
        "is_gpu", engine_backend(t->session.engine)->is_gpu,
        "device", json_of_text(slice_of(engine_device(t->session.engine))),
        "stats", json_of_stats(stats));
    // clang-format on
    if (t->follow_up_tokens) {
        uint64_t bytes = engine_report(t->session.engine).experts.prefill_link_bytes - t->prefill_link_bytes;
        json_object_set_new(out, "follow_up_tps", json_real(speed_of(t, t->follow_up_tokens, t->follow_up_seconds)));
        json_object_set_new(out, "link_bytes_per_follow_up_token",
                            json_integer((json_int_t)bytes_per_token(t, bytes, t->follow_up_tokens)));
    }
    if (t->profile) json_object_set_new(out, "profile", profile_report_json(&t->measured));
    return json_print(out, stdout, err);
}

static void print_speed(const trial *t, const char *what, uint32_t token_count, double seconds) {
    printf("%s: %u x %u tokens in %.2f s, %.1f tokens/s\n", what, t->sequence_count, token_count, seconds,
           speed_of(t, token_count, seconds));
}

static void print_text(const trial *t) {
    const engine_stats *stats = &t->measured.stats;
    print_speed(t, "prompt", t->prompt_tokens, t->prompt_seconds);
    print_speed(t, "decode", t->decode_tokens, t->decode_seconds);
    if (t->follow_up_tokens) print_speed(t, "follow-up", t->follow_up_tokens, t->follow_up_seconds);
    stats_print_experts(stats, stdout);
    if (stats->experts.predicted) {
        printf("guesses: %.0f%% were used, for %.0f%% of the misses\n", 100 * prediction_precision(&stats->experts),
               100 * prediction_recall(&stats->experts));
    }
    if (stats->has_cache) {
        printf("link: %s of weights a token, and %s a prompt token\n",
               size_format(bytes_per_token(t, stats->experts.link_bytes, t->decode_tokens)).text,
               size_format(bytes_per_token(t, t->prefill_link_bytes, t->prompt_tokens)).text);
    }
    if (t->decode_counts.kernel_launches) {
        printf("GPU: %.1f kernels and %.2f waits of the host a token\n",
               per_decoded_token(t, t->decode_counts.kernel_launches),
               per_decoded_token(t, t->decode_counts.host_waits));
    }
    printf("memory: %s of VRAM, %s of the client's RAM\n", size_format(stats->vram_bytes).text,
           size_format(stats->ram_bytes).text);
    if (t->profile) profile_report_print(&t->measured, stdout);
}

/* Before the load, while there is memory to measure with. */
static bool prepare_profile(trial *t, error *err) {
    backend *b = engine_backend(t->session.engine);
    uint32_t thread_count = t->session.config.thread_count ? t->session.config.thread_count : host_cpu_count();
    t->measured = (profile_report){.plan = t->session.plan, .step_count = t->decode_tokens};
    return ceilings_measure(&t->measured.machine, b, thread_count, err) && (t->profile = profile_create(b, err));
}

static bool execute(const invocation *call, error *err) {
    trial t = trial_of(call->options);
    engine_config config = engine_config_of(call->options);
    config.degrades_predictions = call->options[OPT_DEGRADE_GUESSES].integer;
    config.starts_warm = false; /* no figure may depend on an earlier run */
    /* -p and -n set the context, which leaves the most for the cache. */
    if (!config.settings.context.source) config.settings.context = (choice){needed_context(&t), FROM_FLAG};

    bool ok = session_open(&t.session, call, config, err) &&
              session_check_room(&t.session, "-p and -n", sequence_tokens(&t), err);
    for (uint32_t i = 0; ok && i < t.sequence_count; i++) ok = picker_create(&t.pickers[i], &t.session, err);
    ok = ok && (!call->options[OPT_PROFILE].integer || prepare_profile(&t, err)) && session_load(&t.session, err) &&
         run_trial(&t, err);
    if (ok && call->options[OPT_JSON].integer) {
        ok = print_json(&t, err);
    } else if (ok) {
        print_text(&t);
    }
    for (uint32_t i = 0; i < t.sequence_count; i++) sampler_destroy(t.pickers[i].sampler);
    session_close(&t.session);
    profile_destroy(t.profile);
    return ok;
}

const command bench_command = {
    "bench", "-m FILE [-p N] [-n N] [flags]", "Measures prompt and decode speed", FOR_BENCH, check, execute};
