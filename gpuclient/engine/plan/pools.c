/* From settings to bytes: every pool that a load takes, by name and place. */
#include "engine/plan/internal.h"

#include "text/reply/reply.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The driver rounds each of our few allocations up to 2 MiB. */
#define ROUNDING_BYTES (14 * MIB)
#define GRAPH_KERNEL_BYTES (10 * KIB)
#define PROGRAM_BYTES (8 * MIB)

/* The card's page tables lie in VRAM, with an entry of this size for each pinned page. */
enum { PAGE_ENTRY_BYTES = 8 };

void add_pool(plan *p, const char *name, memory_tier where, uint64_t bytes, const char *detail, ...) {
    plan_pool *added = &p->pools[p->pool_count++];
    *added = (plan_pool){name, where, bytes};
    p->totals[where] += bytes;
    va_list arguments;
    va_start(arguments, detail);
    vsnprintf(added->detail, sizeof added->detail, detail, arguments);
    va_end(arguments);
}

uint64_t pool_bytes(const plan *p, const char *name, memory_tier where) {
    for (const plan_pool *found = p->pools; found < p->pools + p->pool_count; found++) {
        if (found->where == where && strcmp(found->name, name) == 0) return found->bytes;
    }
    return 0;
}

static memory_tier device_tier(const plan *p) {
    return p->budget.is_gpu ? TIER_VRAM : TIER_RAM;
}

static model_settings model_settings_for(const plan *p, const catalog *c) {
    const plan_settings *s = &p->settings;
    bool is_gpu = p->budget.is_gpu;
    uint32_t context = (uint32_t)(s->context.value / s->sequences.value);
    return (model_settings){
        .is_gpu = is_gpu,
        .sequence_count = (uint32_t)s->sequences.value,
        .context = context,
        .ubatch_tokens = (uint32_t)MIN(s->ubatch_tokens.value, context),
        .key_format = (uint32_t)s->key_format.value,
        .value_format = (uint32_t)s->value_format.value,
        .host_layers = is_gpu ? c->layer_count - (uint32_t)MIN(s->device_layers.value, c->layer_count) : 0,
        .has_kv_on_host = is_gpu && s->has_kv_on_host.value,
        /* The CPU's device memory is RAM, and there a table that is also the output matrix is held only once. */
        .embeddings = !is_gpu && s->embeddings.value == EMBEDDINGS_IN_RAM ? EMBEDDINGS_IN_VRAM : s->embeddings.value,
        .hashes_rows = s->serves,
    };
}

static void add_embeddings(plan *p, uint64_t bytes) {
    const memory_tier tiers[] = {
        [EMBEDDINGS_IN_FILE] = TIER_FILE, [EMBEDDINGS_IN_RAM] = TIER_RAM, [EMBEDDINGS_IN_VRAM] = device_tier(p)};
    buffer names = {0};
    for (uint32_t i = 0; i < p->facts.table_count; i++) {
        const gguf_tensor *t = p->facts.tables[i];
        slice name = {t->name.data, t->name.size - strlen(".weight")};
        buffer_printf(&names, "%s%.*s (%s)", i ? ", " : "", SLICE_ARGS(name), size_format(t->bytes).text);
        if (i == 0 && bytes < t->bytes + (p->facts.table_count > 1 ? p->facts.tables[1]->bytes : 0)) {
            buffer_printf(&names, " is the output matrix in dense");
        }
    }
    add_pool(p, "embeddings", tiers[p->model.embeddings], bytes, "%s", names.data ? names.data : "");
    buffer_free(&names);
}

static void add_model_pools(plan *p, const catalog *c, const model_sizes *sizes) {
    const model_settings *m = &p->model;
    add_pool(p, "dense", device_tier(p), sizes->dense_bytes, "%u of %u layers, and the output matrix",
             c->layer_count - m->host_layers, c->layer_count);
    if (m->host_layers) add_pool(p, "dense", TIER_RAM, sizes->host_dense_bytes, "%u layers, pinned", m->host_layers);
    add_pool(p, "kv", m->has_kv_on_host ? TIER_RAM : device_tier(p), sizes->kv_bytes,
             "%u x %u tokens, keys in %s, values in %s", m->sequence_count, m->context,
             block_format_find(m->key_format)->name, block_format_find(m->value_format)->name);
    if (sizes->state_bytes) add_pool(p, "state", device_tier(p), sizes->state_bytes, "recurrent layers, for each slot");
    add_embeddings(p, sizes->embedding_bytes);
    if (!p->facts.ngram_table) return;
    add_pool(p, "ngram_table", TIER_FILE, p->facts.ngram_table->bytes, "stays on %s; each token reads a few rows",
             gguf_is_remote(c->file) ? "the daemon's disk" : "disk");
}

/* There is a graph for each batch size and kind of step. */
static uint64_t graph_bytes(const plan *p, const catalog *c) {
    uint32_t sizes = p->model.sequence_count;
    bool may_tune = c->expert_count && p->settings.prefetch.value == PREFETCH_AUTO;
    uint64_t graph_count = sizes + (may_tune ? MIN(sizes, MOST_TOKENS_OF_BOTH_KINDS) : 0);
    uint32_t kernel_count = p->sizes.step_kernels + (c->expert_count ? experts_measure(&p->experts).step_kernels : 0);
    return graph_count * kernel_count * GRAPH_KERNEL_BYTES;
}

static void add_driver_pools(plan *p, const catalog *c) {
    uint64_t host_bytes = p->settings.has_remote_daemon ? 0 : MIN(p->settings.pin_bytes.value, c->host_bytes);
    uint64_t pinned_bytes = host_bytes + p->sizes.host_dense_bytes + p->sizes.pinned_bytes;
    if (p->model.has_kv_on_host) pinned_bytes += p->sizes.kv_bytes;
    if (c->expert_count) pinned_bytes += experts_measure(&p->experts).pinned_bytes;
    uint64_t table_bytes = DIVIDE_UP(pinned_bytes, PAGE_BYTES) * PAGE_ENTRY_BYTES;

    add_pool(p, "cuda_context", TIER_VRAM, p->budget.cuda_vram_bytes, "the driver, kernels and cuBLAS");
    add_pool(p, "overhead", TIER_VRAM, ROUNDING_BYTES + graph_bytes(p, c) + table_bytes,
             "graphs (%s), page tables (%s), rounding", size_format(graph_bytes(p, c)).text,
             size_format(table_bytes).text);
    add_pool(p, "cuda_context", TIER_RAM, p->budget.cuda_ram_bytes + (host_bytes ? experts_ballast_bytes(c) : 0),
             "the driver's and cuBLAS's host side");
}

static void add_overhead(plan *p, const catalog *c) {
    const model_settings *m = &p->model;
    if (m->is_gpu) add_driver_pools(p, c);
    uint64_t sampler_bytes = m->sequence_count * sampler_heap_bytes(p->facts.vocabulary, m->context);
    uint64_t format_bytes = p->settings.serves ? 0 : reply_format_heap_bytes(c->file); /* else among `requests` */
    uint64_t text_bytes = ROUND_UP(gguf_measure_shard(c->file, 0).header_bytes, MIB) + tokenizer_heap_bytes(c->file);
    add_pool(p, "overhead", TIER_RAM,
             PROGRAM_BYTES + text_bytes + format_bytes + sampler_bytes + p->sizes.row_hash_bytes,
             "the program, the tokenizer and the samplers");
}

static bool configure_experts(plan *p, const catalog *c, error *err) {
    const plan_settings *s = &p->settings;
    bool asks_for_slots = !is_automatic(s->cache_experts) || s->miss.value != MISS_AUTO ||
                          s->prefetch.value == PREFETCH_ON || s->pin_bytes.value < c->host_bytes;
    p->experts = (experts_config){
        .catalog = c,
        .top_k = p->facts.top_k,
        .sequence_count = p->model.sequence_count,
        .ubatch_tokens = p->model.ubatch_tokens,
        .miss = s->miss.value,
        .prefetch = s->prefetch.value,
        .reads_in_place = !p->budget.is_gpu && !asks_for_slots,
        .is_remote = s->has_remote_daemon,
        .pin_bytes = s->pin_bytes.value,
    };
    memcpy(p->experts.acts, p->facts.expert_acts, sizeof p->experts.acts);
    return experts_list_pools(&p->experts, err);
}

static void size_cache(plan *p, const catalog *c, uint64_t other_bytes, bool fills_cache) {
    choice *per_layer = &p->settings.cache_experts;
    if (!is_automatic(*per_layer)) {
        experts_size_cache_by_count(&p->experts, (uint32_t)MIN(per_layer->value, c->expert_count));
        return;
    }
    uint64_t left_bytes = p->budget.vram_bytes - MIN(p->totals[TIER_VRAM] + other_bytes, p->budget.vram_bytes);
    experts_size_cache_by_bytes(&p->experts, fills_cache && p->budget.is_gpu ? left_bytes : 0);
    per_layer->value = experts_measure(&p->experts).cache_bytes / (c->host_bytes / c->expert_count);
}

/* Returns what the experts add to the workspace and the staging. */
static experts_sizes add_expert_pools(plan *p, const catalog *c, uint64_t workspace_bytes, bool fills_cache) {
    experts_sizes sizes = experts_measure(&p->experts);
    size_cache(p, c, workspace_bytes + sizes.table_bytes + sizes.landing_bytes, fills_cache);
    sizes = experts_measure(&p->experts);
    p->cache_slots = sizes.cache_slots;
    p->experts.spare_bytes =
        p->sizes.prefill_workspace_bytes - MIN(sizes.cache_bytes, p->sizes.prefill_workspace_bytes);
    if (p->experts.reads_in_place) {
        add_pool(p, "expert_cache", device_tier(p), 0,
                 p->experts.is_remote ? "none: the daemon computes every expert"
                                      : "none: the CPU computes on the daemon's memory");
    } else {
        add_pool(p, "expert_cache", device_tier(p), sizes.cache_bytes, "%u experts, %.0f%% of all", sizes.cache_slots,
                 100.0 * (double)sizes.cache_bytes / (double)c->host_bytes);
        add_pool(p, "expert_landing", device_tier(p), sizes.landing_bytes, "where misses and prefetches arrive");
    }
    add_pool(p, "experts", TIER_DAEMON, c->host_bytes, "%u in each layer, held once for all clients", c->expert_count);
    return sizes;
}

/* RAM is also for the daemon, and for a server's pools. */
static uint64_t bytes_for_span(const plan *p) {
    uint64_t budget_bytes = p->budget.is_gpu ? p->budget.vram_bytes : p->budget.ram_bytes;
    return (budget_bytes - MIN(p->totals[device_tier(p)], budget_bytes)) / (p->budget.is_gpu ? 1 : 4);
}

static void judge(plan *p) {
    uint64_t short_vram = p->totals[TIER_VRAM] - MIN(p->totals[TIER_VRAM], p->budget.vram_bytes);
    uint64_t short_ram = p->totals[TIER_RAM] - MIN(p->totals[TIER_RAM], p->budget.ram_bytes);
    p->fits = !short_vram && !short_ram;
    p->short_tier = short_vram ? TIER_VRAM : TIER_RAM;
    p->shortfall_bytes = short_vram ? short_vram : short_ram;
}

bool list_pools(plan *p, const catalog *c, bool fills_cache, error *err) {
    p->model = model_settings_for(p, c);
    model *m = model_open(c, &p->model, err);
    if (!m) return false;
    model_sizes sizes = p->sizes = model_measure(m);
    model_close(m);
    if (c->expert_count && !configure_experts(p, c, err)) return error_prefix(err, "%s", gguf_shard_path(c->file, 0));

    p->pool_count = 0;
    memset(p->totals, 0, sizeof p->totals);
    add_model_pools(p, c, &sizes);
    add_overhead(p, c);
    experts_sizes more =
        c->expert_count ? add_expert_pools(p, c, sizes.decode_workspace_bytes, fills_cache) : (experts_sizes){0};
    uint64_t own_bytes = c->expert_count ? p->experts.spare_bytes : p->sizes.prefill_workspace_bytes;
    uint64_t borrowed_bytes = p->sizes.prefill_workspace_bytes - own_bytes;
    add_pool(p, "workspace", device_tier(p), sizes.decode_workspace_bytes + more.table_bytes + own_bytes,
             borrowed_bytes ? "activations; pieces of %u tokens also borrow %s of the cache"
                            : "activations, for pieces of %u tokens%.0s",
             p->model.ubatch_tokens, size_format(borrowed_bytes).text);
    add_pool(p, "staging", TIER_RAM, sizes.pinned_bytes + more.pinned_bytes + more.heap_bytes, "buffers for transfers");
    p->span_tokens = p->model.ubatch_tokens;
    if (c->expert_count && fills_cache) add_span_pool(p, c, device_tier(p), bytes_for_span(p));
    if (p->settings.serves) add_serving_pools(p, c);
    judge(p);
    return true;
}
