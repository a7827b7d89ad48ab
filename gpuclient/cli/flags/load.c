#include "cli/flags/load.h"

#include "cli/reports/plan.h"
#include "server/server.h"

#include <stdio.h>
#include <strings.h>

bool parse_gpu_layers(const setting *layers, choice *out) {
    *out = (choice){0};
    if (!layers->source) return true;
    char word[8], extra;
    bool is_word = sscanf(layers->text, "%7s %c", word, &extra) == 1;
    int64_t count = -1;
    if (is_word && strcasecmp(word, "all") == 0) {
        count = UINT32_MAX;
    } else if (!(is_word && strcasecmp(word, "auto") == 0) && !parse_integer(layers->text, -1, UINT32_MAX, &count)) {
        return false;
    }
    if (count >= 0) *out = (choice){(uint64_t)count, layers->source};
    return true;
}

/* The switches add to --load-mode, except that a variable gives way to the flag. */
static const setting *asks_for(const setting *options, int64_t mode, option alias, bool alias_value) {
    const setting *named = &options[OPT_LOAD_MODE], *s = &options[alias];
    if (s->source && s->source >= named->source && s->integer == alias_value) return s;
    return named->integer == mode && named->source >= s->source ? named : NULL;
}

load_mode load_mode_of(const setting *options) {
    const setting *none = asks_for(options, LOAD_NONE, OPT_MMAP, false);
    const setting *lock = asks_for(options, LOAD_MLOCK, OPT_MLOCK, true);
    const setting *direct = asks_for(options, LOAD_DIRECT, OPT_DIRECT_IO, true);
    return (load_mode){none ? none : lock ? lock : direct, lock != NULL, direct != NULL};
}

uint64_t daemon_timeout_ns(const setting *options) {
    const setting *timeout = &options[OPT_EXPERTS_TIMEOUT];
    return timeout->source ? (uint64_t)(timeout->real * (double)NS_PER_SECOND) : DEFAULT_TIMEOUT_NS;
}

/* -1 leaves a value automatic. */
static choice number_of(const setting *s) {
    return s->integer < 0 ? (choice){0} : (choice){(uint64_t)s->integer, s->source};
}

/* A flag's first word, `auto`, leaves its value automatic. */
static choice mode_of(const setting *s) {
    return s->integer ? number_of(s) : (choice){0};
}

static choice derived(const setting *s, uint64_t value) {
    return s->source ? (choice){value, s->source} : (choice){0};
}

static choice kv_format_of(const setting *s) {
    static const uint32_t formats[] = {FORMAT_F16, FORMAT_Q8_0, FORMAT_Q4_0};
    return derived(s, formats[s->integer]);
}

static plan_settings plan_settings_of(const setting *options) {
    plan_settings settings = {
        .context = number_of(&options[OPT_CONTEXT]),
        .sequences = number_of(&options[OPT_SEQUENCES]),
        .batch_tokens = number_of(&options[OPT_BATCH]),
        .ubatch_tokens = number_of(&options[OPT_UBATCH]),
        .cache_experts = number_of(&options[OPT_CACHE_EXPERTS]),
        .key_format = kv_format_of(&options[OPT_KEY_FORMAT]),
        .value_format = kv_format_of(&options[OPT_VALUE_FORMAT]),
        .has_kv_on_host = derived(&options[OPT_KV_OFFLOAD], !options[OPT_KV_OFFLOAD].integer),
        .embeddings = number_of(&options[OPT_EMBEDDINGS_IN]),
        .miss = mode_of(&options[OPT_MISS]),
        .prefetch = mode_of(&options[OPT_PREFETCH]),
        .pin_bytes = number_of(&options[OPT_PIN]),
        .may_shrink = derived(&options[OPT_FIT], options[OPT_FIT].integer == CHOICE_ON),
        .least_context = number_of(&options[OPT_FIT_CONTEXT]),
    };
    parse_gpu_layers(&options[OPT_GPU_LAYERS], &settings.device_layers);
    const setting *unmapping = load_mode_of(options).unmapping;
    if (unmapping && !settings.embeddings.source) settings.embeddings = derived(unmapping, EMBEDDINGS_IN_RAM);
    return settings;
}

engine_config engine_config_of(const setting *options) {
    load_mode mode = load_mode_of(options);
    return (engine_config){
        .model_path = options[OPT_MODEL].text,
        .settings = plan_settings_of(options),
        .vram_bytes = number_of(&options[OPT_VRAM]),
        .margin_bytes = derived(&options[OPT_FIT_MARGIN], (uint64_t)options[OPT_FIT_MARGIN].integer * MIB),
        .endpoints = options[OPT_EXPERTS].texts,
        .endpoint_count = options[OPT_EXPERTS].text_count,
        .key_path = options[OPT_KEY_FILE].text,
        .timeout_ns = daemon_timeout_ns(options),
        .thread_count = (uint32_t)number_of(&options[OPT_THREADS]).value,
        .prefill_thread_count = (uint32_t)number_of(&options[OPT_PROMPT_THREADS]).value,
        .stepping = (step_mode)options[OPT_STEP].integer,
        .forbids_early_starts = !option_or(&options[OPT_EARLY_START], true),
        .locks_weights = mode.locks,
        .reads_directly = mode.reads_directly,
        .starts_warm = option_or(&options[OPT_WARM_START], true),
    };
}

engine_config server_engine_config_of(const setting *options) {
    engine_config config = engine_config_of(options);
    config.settings.serves = true;
    config.settings.checkpoints = number_of(&options[OPT_CHECKPOINTS]);
    config.settings.saved_bytes = derived(&options[OPT_CACHE_RAM], (uint64_t)options[OPT_CACHE_RAM].integer * MIB);
    config.settings.request_bytes = server_request_bytes;
    return config;
}

bool session_open(session *s, const invocation *call, const served_model_config *config, error *err) {
    *s = (session){.call = call, .model = served_model_open(config, err)};
    return s->model != NULL;
}

bool session_load(session *s, const scheduler_config *config, error *err) {
    return plan_print(s, stderr, err) && engine_check_fit(s->model->engine, err) &&
           served_model_start(s->model, config, err);
}

void session_close(session *s) {
    served_model_release(s->model);
}

bool session_check_prompt(const session *s, const char *what, const token_list *prompt, uint64_t later_tokens,
                          error *err) {
    const model_settings *sizes = &s->model->plan->model;
    job_failure why = scheduler_check_prompt(s->model->plan, prompt, later_tokens, err);
    if (why != JOB_TOO_LONG) return why == JOB_FINE;
    uint64_t token_count = prompt->count + later_tokens;
    return error_set(err, "%s: %" PRIu64 " tokens, but a sequence's context is %u; raise -c to %" PRIu64 " or more",
                     what, token_count, sizes->context, token_count * sizes->sequence_count);
}
