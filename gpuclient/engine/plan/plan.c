/* Makes the plan, and says what in it a person would not expect. */
#include "engine/plan/internal.h"

#include <stdarg.h>
#include <stdio.h>

const char *memory_tier_name(memory_tier where) {
    static const char *const names[TIER_COUNT] = {"vram", "ram", "daemon", "file"};
    return names[where];
}

bool plan_describe_model(model_facts *facts, const catalog *c, error *err) {
    model_settings least = {.sequence_count = 1,
                            .context = 1,
                            .ubatch_tokens = 1,
                            .step_tokens = 1,
                            .run_tokens = 1,
                            .key_format = FORMAT_F16,
                            .value_format = FORMAT_F16};
    model *m = model_open(c, &least, err);
    if (!m) return false;
    *facts = *model_describe(m);
    model_close(m);
    return true;
}

static PRINTF_LIKE(2) void add_notice(plan *p, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (p->notice_count < MOST_PLAN_NOTICES)
        vsnprintf(p->notices[p->notice_count++], sizeof p->notices[0], format, arguments);
    va_end(arguments);
}

static void add_context_notices(plan *p) {
    uint32_t context = p->model.context, trained = p->facts.trained_context;
    if (is_automatic(p->settings.context) && context < trained) {
        add_notice(p, "the context shrank to %u tokens a slot, of the %u that the model was trained for; -c sets it",
                   context, trained);
    }
    if (context > trained)
        add_notice(p, "the model was trained for %u tokens, fewer than a slot's %u", trained, context);
    if (p->model.has_kv_on_host) {
        add_notice(p, "KV in host memory crosses the bus for every token; -ctk q8_0 -ctv q8_0 in VRAM is faster");
    }
}

static void add_placement_notices(plan *p, const catalog *c) {
    const plan_settings *s = &p->settings;
    if (p->model.host_layers) {
        add_notice(
            p, "%u layers (%s) stay in pinned RAM and cross the bus for every token, which is much slower than VRAM",
            p->model.host_layers, size_format(pool_bytes(p, "dense", TIER_RAM)).text);
    }
    if (p->facts.ngram_table && !is_automatic(s->embeddings) && s->embeddings.value != EMBEDDINGS_IN_FILE) {
        add_notice(p, "the n-gram table (%s) is never loaded, wherever the other embeddings lie",
                   size_format(p->facts.ngram_table->bytes).text);
    }
    bool sets_experts = !is_automatic(s->cache_experts) || !is_automatic(s->miss) || !is_automatic(s->prefetch) ||
                        !is_automatic(s->pin_bytes);
    if (!c->expert_count && sets_experts)
        add_notice(p, "this model has no experts, so there is nothing to cache, pin or prefetch");
    if (c->expert_count && s->cache_experts.value > c->expert_count) {
        add_notice(p, "the cache holds all %u experts of each layer, which is fewer than the %" PRIu64 " asked for",
                   c->expert_count, s->cache_experts.value);
    }
    if (s->has_remote_daemon && !is_automatic(s->pin_bytes))
        add_notice(p, "a daemon over a network shares no memory, so there is nothing for --pin to limit");
}

bool plan_make(plan *out, const catalog *c, const plan_settings *settings, const plan_budget *budget, error *err) {
    *out = (plan){.budget = *budget, .settings = *settings};
    if (!budget->is_gpu && settings->embeddings.value == EMBEDDINGS_IN_VRAM) {
        return error_set(err, "--embeddings-in vram needs a GPU, and this is the CPU back end");
    }
    if (gguf_is_remote(c->file) && !is_automatic(settings->embeddings) &&
        settings->embeddings.value == EMBEDDINGS_IN_FILE) {
        return error_set(err, "--embeddings-in file needs the file on this machine: name it with -m");
    }
    if (!plan_describe_model(&out->facts, c, err) || !fit_settings(out, c, err)) return false;
    if (out->fits) make_room_for_daemon(out, c, settings);
    add_context_notices(out);
    add_placement_notices(out, c);
    if (!out->fits) find_remedy(out, c, settings);
    return true;
}
