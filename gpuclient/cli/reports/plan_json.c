#include "cli/reports/plan.h"

#include <ctype.h>

static const char *const source_names[] = {
    [FROM_AUTOMATIC] = "automatic", [FROM_MODEL] = "model", [FROM_ENVIRONMENT] = "environment", [FROM_FLAG] = "flag"};

static void add(json_t *settings, const char *key, const char *flag_name, setting_source source, json_t *value) {
    json_object_set_new(settings, key,
                        json_pack("{ss so ss}", "flag", flag_name, "value", value, "source", source_names[source]));
}

static void add_number(json_t *settings, const char *key, const char *flag_name, choice c) {
    add(settings, key, flag_name, c.source, json_integer((json_int_t)c.value));
}

static void add_word(json_t *settings, const char *key, const char *flag_name, choice c, const char *const *words) {
    add(settings, key, flag_name, c.source, json_string(words[c.value]));
}

#define WORDS(...) ((const char *const[]){__VA_ARGS__})

static void add_format(json_t *settings, const char *key, const char *flag_name, choice c) {
    char name[16];
    snprintf(name, sizeof name, "%s", block_format_find((uint32_t)c.value)->name);
    for (char *letter = name; *letter; letter++) *letter = (char)tolower(*letter);
    add(settings, key, flag_name, c.source, json_string(name));
}

static uint64_t total_context(const plan *p) {
    uint64_t given = p->settings.context.value;
    return given ? given : (uint64_t)p->model.context * p->model.sequence_count;
}

static void add_planned(json_t *out, const plan *p) {
    const plan_settings *s = &p->settings;
    add_number(out, "context", "-c", (choice){total_context(p), s->context.source});
    add_number(out, "sequences", "-np", s->sequences);
    add_number(out, "batch_tokens", "-b", s->batch_tokens);
    add_number(out, "piece_tokens", "-ub", s->ubatch_tokens);
    add_number(out, "gpu_layers", "-ngl", s->device_layers);
    add_format(out, "key_format", "-ctk", s->key_format);
    add_format(out, "value_format", "-ctv", s->value_format);
    add_word(out, "kv_offload", "-kvo", s->has_kv_on_host, WORDS("on", "off"));
    add_word(out, "embeddings", "--embeddings-in", s->embeddings, WORDS("file", "ram", "vram"));
    add_word(out, "fit", "-fit", s->may_shrink, WORDS("off", "on"));
    add_number(out, "least_context", "-fitc", s->least_context);
    add_number(out, "cache_experts", "--moe-expert-cache-size", s->cache_experts);
    add_word(out, "miss", "--miss", s->miss, WORDS("auto", "copy", "compute"));
    add_word(out, "prefetch", "--prefetch", s->prefetch, WORDS("auto", "on", "off"));
    add_number(out, "pin_bytes", "--pin", s->pin_bytes);
    if (!s->serves) return;
    add_number(out, "checkpoints", "--ctx-checkpoints", s->checkpoints);
    add_number(out, "saved_bytes", "--cache-ram", s->saved_bytes);
}

static choice chosen_or(const setting *s, uint64_t automatic) {
    return s->integer > 0 ? (choice){(uint64_t)s->integer, s->source} : (choice){automatic};
}

static json_t *describe_settings(const session *s) {
    const setting *options = s->call->options;
    json_t *out = json_object();
    choice vram = s->config.vram_bytes;
    add_number(out, "vram_bytes", "--vram", vram.source ? vram : (choice){s->plan->budget.vram_bytes});
    add_planned(out, s->plan);
    add_word(out, "step", "--step", chosen_or(&options[OPT_STEP], STEP_AUTO), WORDS("auto", "graph", "host"));

    load_mode mode = load_mode_of(options);
    choice loading = {0};
    if (mode.unmapping) loading = (choice){1 + mode.locks + 2 * mode.reads_directly, mode.unmapping->source};
    add_word(out, "load_mode", "--load-mode", loading, WORDS("auto", "none", "mlock", "dio", "mlock+dio"));

    choice threads = chosen_or(&options[OPT_THREADS], host_cpu_count());
    add_number(out, "threads", "-t", threads);
    add_number(out, "prompt_threads", "-tb", chosen_or(&options[OPT_PROMPT_THREADS], threads.value));
    return out;
}

static json_t *list_pools(const plan *p) {
    json_t *out = json_array();
    for (const plan_pool *each = p->pools; each < p->pools + p->pool_count; each++) {
        json_array_append_new(out, json_pack("{ss ss sI so}", "name", each->name, "place",
                                             memory_tier_name(each->where), "bytes", (json_int_t)each->bytes, "detail",
                                             json_of_text(slice_of(each->detail))));
    }
    return out;
}

static json_t *list_notices(const session *s) {
    static const option placements[] = {OPT_CPU_MOE, OPT_CPU_MOE_LAYERS, OPT_OVERRIDE_TENSOR};
    json_t *out = json_array();
    for (uint32_t i = 0; i < s->plan->notice_count; i++) {
        json_array_append_new(out, json_of_text(slice_of(s->plan->notices[i])));
    }
    if (s->config.only_plans && !s->plan->settings.serves)
        json_array_append_new(out, json_string("`expert serve` takes more RAM than this; --serve counts it"));
    const setting *unmapping = load_mode_of(s->call->options).unmapping;
    if (unmapping && s->plan->model.embeddings == EMBEDDINGS_IN_FILE) {
        json_array_append_new(
            out, json_sprintf("--embeddings-in keeps the tables in the file, despite %s", unmapping->name));
    }
    for (size_t i = 0; i < COUNT_OF(placements); i++) {
        const setting *given = &s->call->options[placements[i]];
        if (!given->source || (placements[i] == OPT_CPU_MOE && !given->integer)) continue;
        json_array_append_new(out,
                              json_sprintf("%s changes nothing: every expert lives in RAM already, and VRAM caches "
                                           "them, within --vram",
                                           given->name));
    }
    return out;
}

static json_t *describe_daemon_command(const session *s) {
    if (!s->plan->daemon_ram_bytes) return json_null();
    buffer line = {0};
    buffer_printf(&line, "expertd -m ");
    buffer_append_shell_word(&line, s->config.model_path);
    if (s->config.endpoint_count) {
        buffer_printf(&line, " --listen ");
        buffer_append_shell_word(&line, s->config.endpoints[0]);
    }
    buffer_printf(&line, " --ram %" PRIu64 "M", s->plan->daemon_ram_bytes / MIB);
    json_t *out = json_of_text((slice){line.data, line.size});
    buffer_free(&line);
    return out;
}

static json_t *describe_remedy(const session *s) {
    const plan *p = s->plan;
    bool has_remedy = p->needs_other_daemon ? p->daemon_ram_bytes != 0 : p->remedy[0] != 0;
    if (p->fits || !has_remedy) return json_null();
    buffer line = {0};
    buffer_printf(&line, "%s%s%s", s->call->shell_line, p->remedy[0] ? " " : "", p->remedy);
    json_t *out = json_pack("{ss so so}", "flags", p->remedy, "command", json_of_text((slice){line.data, line.size}),
                            "daemon_command", describe_daemon_command(s));
    buffer_free(&line);
    return out;
}

json_t *plan_json(const session *s) {
    const plan *p = s->plan;
    json_t *shortfall = p->fits ? json_null()
                                : json_pack("{ss sI}", "place", memory_tier_name(p->short_tier), "bytes",
                                            (json_int_t)p->shortfall_bytes);
    // clang-format off
    return json_pack("{sb sI si si si sI sI sI sI so so so so so so so}",
        "fits", p->fits,
        "context", (json_int_t)total_context(p),
        "slots", (int)p->model.sequence_count,
        "expert_cache_slots", (int)p->cache_slots,
        "experts_per_layer", p->experts.catalog ? (int)p->experts.catalog->expert_count : 0,
        "vram_bytes", (json_int_t)p->totals[TIER_VRAM],
        "ram_bytes", (json_int_t)p->totals[TIER_RAM],
        "daemon_bytes", (json_int_t)p->totals[TIER_DAEMON],
        "file_bytes", (json_int_t)p->totals[TIER_FILE],
        "architecture", json_of_text(slice_of(p->facts.architecture)),
        "device", json_of_text(slice_of(engine_device(s->engine))),
        "pools", list_pools(p),
        "settings", describe_settings(s),
        "notices", list_notices(s),
        "shortfall", shortfall,
        "remedy", describe_remedy(s));
    // clang-format on
}
