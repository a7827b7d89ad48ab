/* What a finished step teaches: its routes feed the history and the cache's policy, and its time the prefetch tuner.
 * All of it reads the host's copy of the step's tables. */
#include "experts/decode/internal.h"

#include "experts/use_history.h"

static bool has_run_experts(const decode *d, uint32_t layer) {
    const catalog *c = d->parts.config->catalog;
    return c->layers[layer].has_experts && (layer >= c->body_layer_count) == d->is_drafting;
}

void decode_keep_rows(decode *d, uint32_t kept_rows) {
    const decode_parts *parts = &d->parts;
    const catalog *c = parts->config->catalog;
    uint32_t top_k = parts->config->top_k;
    for (uint32_t layer = 0; layer < c->layer_count; layer++) {
        if (!has_run_experts(d, layer)) continue;
        const uint32_t *ids = layer_routes(d, &parts->memory.host, layer);
        const uint8_t *const *cached = slots_cached(parts->slots, layer);
        for (uint32_t rows = kept_rows; rows; rows >>= 1, ids += top_k) {
            for (uint32_t rank = 0; rows & 1 && rank < top_k; rank++) {
                use_history_count(parts->config->history, layer, ids[rank], !cached[ids[rank]]);
                slots_note_use(parts->slots, (expert_id){layer, ids[rank]}, 0);
            }
        }
    }
}

/* Of all the step's tokens. Returns the misses. */
static uint32_t count_uses(decode *d, uint32_t token_count) {
    const decode_parts *parts = &d->parts;
    const catalog *c = parts->config->catalog;
    uint32_t layer_uses = token_count * parts->config->top_k, use_count = 0, miss_count = 0;
    for (uint32_t layer = 0; layer < c->layer_count; layer++) {
        if (!has_run_experts(d, layer)) continue;
        const uint32_t *ids = layer_routes(d, &parts->memory.host, layer);
        const uint8_t *const *cached = slots_cached(parts->slots, layer);
        for (uint32_t use = 0; use < layer_uses; use++) miss_count += !cached[ids[use]];
        use_count += layer_uses;
    }
    parts->stats->uses += use_count;
    parts->stats->hits += use_count - miss_count;
    return miss_count;
}

/* Of the experts that have slots. */
static uint64_t mean_expert_bytes(const experts_config *config) {
    uint64_t layer_count = 0;
    for (uint32_t pool = 0; pool < config->pool_count; pool++) layer_count += config->pools[pool].layer_count;
    return layer_count ? config->catalog->host_bytes / config->catalog->expert_count / layer_count : 0;
}

static void count_transfers(decode *d) {
    experts_stats *stats = d->parts.stats;
    dispatch_counts now = d->parts.memory.host.dispatch->totals, last = d->accounted_totals;
    uint32_t copied = now.copied - last.copied + now.staged - last.staged, predicted = now.predicted - last.predicted;
    d->accounted_totals = now;
    stats->copied += copied;
    stats->predicted += predicted;
    stats->computed += now.computed - last.computed;
    /* What a draft head finds landed, its own earlier round has copied. */
    if (!d->is_drafting) stats->predictions_used += now.predictions_used - last.predictions_used;
    stats->link_bytes += (copied + predicted) * mean_expert_bytes(d->parts.config); /* the device counts no bytes */
}

static void count_answers(decode *d) {
    experts_stats *stats = d->parts.stats;
    answer_times times = mailbox_take_times(&d->answerer);
    stats->requests += times.count;
    stats->request_ns += times.total_ns;
    stats->blocked_ns += times.blocked_ns;
    stats->resumed_steps += d->has_halted;
}

void decode_account_step(decode *d, uint32_t token_count) {
    const decode_parts *parts = &d->parts;
    slots_clear_changes(parts->slots);
    uint32_t miss_count = count_uses(d, token_count);
    count_transfers(d);
    count_answers(d);
    if (parts->paths.tunes_depth && !d->has_halted && !d->is_drafting) {
        timed_step step = {.elapsed_ns = d->elapsed_ns, .token_count = token_count, .miss_count = miss_count};
        prefetch_note_step(&d->tuner, step);
    }
}

void decode_admit_landed(decode *d) {
    const decode_parts *parts = &d->parts;
    bool may_have_landed = parts->paths.copies || parts->paths.stages || d->is_predicting;
    if (may_have_landed) slots_admit_landed(parts->slots, parts->memory.host.rings);
}
