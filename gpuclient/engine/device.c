/* Picks the back end, checks it, and takes the budget from what the machine reports. */
#include "engine/internal.h"

#include "ops/arith.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define MARGIN_BYTES (256 * MIB)
#define WSL_MARGIN_BYTES GIB
#define UNPINNED_BYTES (4 * GIB)

enum { WSL_PINNABLE_PERCENT = 45 };

static bool is_given(choice c) {
    return c.source != FROM_AUTOMATIC;
}

static bool open_cpu(engine *e, error *err) {
    const engine_config *config = &e->config;
    if (config->stepping == STEP_GRAPH) return error_set(err, "--step graph needs a GPU, and this is the CPU back end");
    uint32_t thread_count = config->thread_count ? config->thread_count : host_cpu_count();
    snprintf(e->budget_origin, sizeof e->budget_origin, "no GPU is used");
    if (!(e->backend = backend_open_cpu(thread_count, err))) return false;
    if (!config->prefill_thread_count || config->prefill_thread_count == thread_count) return true;
    return (e->prefill_backend = backend_open_cpu(config->prefill_thread_count, err)) != NULL;
}

static bool is_multiplied(const gguf_tensor *t, const model_facts *facts) {
    for (uint32_t i = 0; i < facts->table_count; i++) {
        if (t == facts->tables[i]) return false;
    }
    return t != facts->ngram_table && t->shape[0] % STEP_ELEMENTS == 0 && t->shape[1] > 1 && t->shape[2] == 1;
}

static bool is_same_product(const gguf_tensor *a, const gguf_tensor *b) {
    return memcmp(a->shape, b->shape, sizeof a->shape) == 0 && (a->format == FORMAT_F32) == (b->format == FORMAT_F32);
}

static bool rehearse_products(engine *e, const model_facts *facts, error *err) {
    const plan_settings *s = &e->config.settings;
    uint64_t most_tokens = is_given(s->ubatch_tokens) ? s->ubatch_tokens.value : STREAMING_UBATCH;
    if (is_given(s->context) && s->context.value) most_tokens = MIN(most_tokens, s->context.value);
    size_t count;
    const gguf_tensor *tensors = gguf_tensors(e->file, &count);
    for (const gguf_tensor *t = tensors; t < tensors + count; t++) {
        if (!is_multiplied(t, facts)) continue;
        const gguf_tensor *first = tensors;
        while (!is_multiplied(first, facts) || !is_same_product(first, t)) first++;
        matrix shape = {NULL, t->format, (uint32_t)t->shape[0], (uint32_t)t->shape[1]};
        if (first == t && !e->backend->rehearse_product(e->backend, &shape, (uint32_t)most_tokens, err)) return false;
    }
    return true;
}

/* Under WSL2 an allocation past the card's VRAM succeeds and spills into slow system memory, so keep further away from
 * its end. Windows' driver may hold that much back already. */
static uint64_t usual_margin_bytes(const backend *b, uint64_t free_bytes) {
    uint64_t held_back_bytes = b->vram_bytes - MIN(free_bytes, b->vram_bytes);
    return host_is_wsl() ? MAX(MARGIN_BYTES, WSL_MARGIN_BYTES - MIN(held_back_bytes, WSL_MARGIN_BYTES)) : MARGIN_BYTES;
}

/* Windows lets about half of its RAM be pinned, and WSL2 has less RAM than Windows. Linux has no limit, and starves. */
static uint64_t pinnable_bytes(void) {
    uint64_t ram_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * PAGE_BYTES;
    if (host_is_wsl()) return ram_bytes / 100 * WSL_PINNABLE_PERCENT;
    return ram_bytes - MIN(ram_bytes / 5, UNPINNED_BYTES);
}

static void measure_vram(engine *e, plan_budget *budget) {
    uint64_t free_bytes;
    e->backend->measure_memory(e->backend, &free_bytes, &budget->cuda_vram_bytes);
    free_bytes += budget->cuda_vram_bytes;
    uint64_t margin_bytes = usual_margin_bytes(e->backend, free_bytes);
    if (is_given(e->config.margin_bytes)) margin_bytes = e->config.margin_bytes.value;
    budget->vram_bytes = free_bytes - MIN(margin_bytes, free_bytes);
    snprintf(e->budget_origin, sizeof e->budget_origin, "%s free, less a margin of %s", size_format(free_bytes).text,
             size_format(margin_bytes).text);

    choice asked = e->config.vram_bytes;
    if (is_given(asked) && asked.value > budget->vram_bytes) {
        log_line("notice: --vram allows %s, but the card has only %s", size_format(asked.value).text, e->budget_origin);
    } else if (is_given(asked)) {
        budget->vram_bytes = asked.value;
        snprintf(e->budget_origin, sizeof e->budget_origin, "--vram");
    }
}

/* The facts are those of the default settings. */
static bool check_kernels(engine *e, const model_facts *facts, error *err) {
    const plan_settings *s = &e->config.settings;
    op_needs needs = facts->needs;
    if (is_given(s->key_format)) needs.key_format = (uint32_t)s->key_format.value;
    if (is_given(s->value_format)) needs.value_format = (uint32_t)s->value_format.value;
    if (s->embeddings.value == EMBEDDINGS_IN_VRAM) needs.op_mask |= OP_BIT(look_up);
    uint32_t fast_paths = *e->backend->fast_paths;
    if (!backend_check_kernels(e->backend, &needs, facts->format_mask, err)) return false;
    if (*e->backend->fast_paths != fast_paths) e->given_up = "a fast kernel";
    return true;
}

static bool open_gpu(engine *e, const model_facts *facts, plan_budget *budget, error *err) {
    bool is_absent;
    uint64_t before_bytes = host_anonymous_bytes();
    if (!(e->backend = backend_open_cuda(&is_absent, err))) {
        if (!is_absent) return error_prefix(err, "the GPU failed (-ngl 0 runs on the CPU)");
        log_line("notice: using the CPU, since %s", err->message);
        return open_cpu(e, err);
    }
    /* Before measuring, since CUDA takes memory for each kernel when it first runs. */
    if (!choose_stepping(e, err)) return false;
    if (!check_kernels(e, facts, err)) return false;
    if (!rehearse_products(e, facts, err)) return false;
    if (!check_mailbox(e, err)) return false;
    budget->pinnable_bytes = pinnable_bytes();
    budget->is_gpu = true;
    budget->cuda_ram_bytes = MAX(host_anonymous_bytes(), before_bytes) - before_bytes;
    measure_vram(e, budget);
    /* A measure that failed would look like a full card. */
    return e->backend->finish(e->backend, QUEUE_MAIN, err);
}

bool open_device(engine *e, const model_facts *facts, plan_budget *budget, error *err) {
    const engine_config *config = &e->config;
    error why;
    *budget = (plan_budget){.ram_bytes = host_available_bytes(&why) + host_anonymous_bytes()};
    if (is_given(config->settings.device_layers) && !config->settings.device_layers.value) return open_cpu(e, err);
    if (!config->only_plans || !is_given(config->vram_bytes)) return open_gpu(e, facts, budget, err);

    *budget = (plan_budget){true,
                            config->vram_bytes.value,
                            budget->ram_bytes,
                            ASSUMED_CUDA_VRAM_BYTES,
                            ASSUMED_CUDA_RAM_BYTES,
                            pinnable_bytes()};
    snprintf(e->budget_origin, sizeof e->budget_origin, "--vram");
    return true;
}

bool engine_is_lost(const engine *e) {
    return e->backend->is_gpu && e->backend->is_lost(e->backend);
}
