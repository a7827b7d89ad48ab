/* A span takes all its ubatches through one layer before the next, so an absent expert that has been copied for one
 * ubatch is held for the others. The room for that is borrowed from the cache. Layers fill it from its two ends in
 * turn: the next layer's experts may arrive at one end, on QUEUE_FILL, while this layer runs from the other. What finds
 * no room goes through the landing ring, for each ubatch.
 *
 * A paused span keeps all that it has borrowed. Steps then change the rest of the cache, so which experts are absent
 * may differ from one ubatch of a layer to the next. */
#include "experts/internal.h"

/* Copying ahead cannot wait for the router. So it takes a span that is long for the number of experts, and a layer
 * before that has chosen nearly all of its absent ones. */
enum { AHEAD_USES_PER_EXPERT = 32, AHEAD_CHOSEN_EIGHTHS = 7 };

static uint64_t expert_bytes(const experts *x, uint32_t layer) {
    return x->catalog->layers[layer].layout.bytes;
}

static const uint8_t **cached_in(const experts *x, uint32_t layer) {
    return x->pinned.tables.cached + (size_t)layer * x->catalog->expert_count;
}

static uint32_t count_absent(const experts *x, uint32_t layer) {
    uint32_t count = 0;
    for (uint32_t e = 0; e < x->catalog->expert_count; e++) count += !cached_in(x, layer)[e];
    return count;
}

/* MOST_LAYERS when there is none. */
static uint32_t expert_layer_from(const experts *x, uint32_t layer) {
    while (layer < x->catalog->layer_count && !x->catalog->layers[layer].has_experts) layer++;
    return layer < x->catalog->layer_count ? layer : MOST_LAYERS;
}

bool experts_copy_in_prefill(const experts_config *config) {
    return !config->reads_in_place && config->miss != MISS_COMPUTE;
}

/* Room that is borrowed in vain is dear over a network, since the cache refills slowly. */
bool experts_gain_from_span(const experts *x, uint32_t ubatch_count) {
    if (x->config.miss == MISS_COPY || x->host_experts.data) return true;
    uint32_t layer = expert_layer_from(x, 0), ubatch_tokens = x->config.ubatch_tokens;
    uint32_t absent_count = count_absent(x, layer);
    uint32_t use_count = ubatch_tokens * x->config.top_k * absent_count / x->catalog->expert_count;
    uint32_t expert_count = MIN(absent_count, use_count);
    return !is_computing_a_ubatch_faster(x, layer, ubatch_tokens, expert_count, (double)expert_count / ubatch_count,
                                         use_count);
}

static uint64_t wanted_room(const experts *x, uint32_t token_count) {
    uint64_t most_bytes = 0, use_count = (uint64_t)token_count * x->config.top_k;
    if (!x->span.may_run_ahead && token_count <= x->config.ubatch_tokens) return 0;
    for (uint32_t layer = expert_layer_from(x, 0); layer < MOST_LAYERS; layer = expert_layer_from(x, layer + 1)) {
        uint64_t absent_count = count_absent(x, layer);
        most_bytes = MAX(most_bytes, MIN(absent_count, use_count) * expert_bytes(x, layer));
    }
    return most_bytes * (x->span.may_run_ahead ? 2 : 1);
}

static uint8_t *workspace_of(const span_state *span) {
    return span->room + span->room_bytes;
}

static void borrow_room(experts *x, uint32_t token_count, uint64_t workspace_bytes) {
    span_state *span = &x->span;
    uint64_t use_count = (uint64_t)token_count * x->config.top_k;
    span->may_run_ahead = x->backend->is_gpu && x->stats.pinned_bytes && experts_copy_in_prefill(&x->config) &&
                          use_count >= (uint64_t)AHEAD_USES_PER_EXPERT * x->catalog->expert_count;
    uint64_t most_bytes = experts_measure(&x->config).cache_bytes + x->config.spare_bytes - workspace_bytes;
    for (;;) { /* what is lent makes more experts absent */
        span->room = lend_arena_end(x, workspace_bytes + span->room_bytes);
        uint64_t bytes = wanted_room(x, token_count);
        if (MIN(bytes, most_bytes) <= span->room_bytes) break;
        span->room_bytes = MIN(bytes, most_bytes);
    }
}

void *experts_begin_span(experts *x, uint32_t token_count, uint64_t workspace_bytes, error *err) {
    if (!finish_fills(x, err)) return NULL;
    x->span = (span_state){.held = {{.layer = MOST_LAYERS}, {.layer = MOST_LAYERS}}};
    if (x->has_paused_span) {
        x->span.room = workspace_of(&x->paused_span);
    } else {
        borrow_room(x, token_count, workspace_bytes);
    }
    age_counts(x, token_count);
    return workspace_of(&x->span);
}

bool experts_pause_span(experts *x, error *err) {
    x->paused_span = x->span;
    x->has_paused_span = true;
    return experts_end_prefill(x, err);
}

void *experts_resume_span(experts *x, error *err) {
    x->span = x->paused_span;
    x->has_paused_span = false;
    return finish_fills(x, err) ? workspace_of(&x->span) : NULL;
}

bool experts_begin_ubatch(experts *x, uint32_t tokens_after) {
    x->span.tokens_after = tokens_after;
    return !x->has_failed;
}

uint32_t ubatches_left(const experts *x) {
    return 1 + DIVIDE_UP(x->span.tokens_after, x->config.ubatch_tokens);
}

held_layer *enter_layer(experts *x, uint32_t layer) {
    span_state *span = &x->span;
    if (span->held[span->end].layer == layer) return &span->held[span->end];
    span->end = !span->end;
    held_layer *now = &span->held[span->end];
    if (now->layer != layer) *now = (held_layer){.layer = layer};
    if (now->count) x->backend->order(x->backend, QUEUE_MAIN, QUEUE_FILL);
    span->held[!span->end] = (held_layer){.layer = expert_layer_from(x, layer + 1)};
    return now;
}

static uint64_t held_bytes(const experts *x, const held_layer *held) {
    return held->count ? held->count * expert_bytes(x, held->layer) : 0;
}

uint8_t *hold_expert(experts *x, held_layer *held, uint32_t expert) {
    const span_state *span = &x->span;
    uint64_t bytes = expert_bytes(x, held->layer), before_bytes = held_bytes(x, held);
    if (held_bytes(x, &span->held[0]) + held_bytes(x, &span->held[1]) + bytes > span->room_bytes) return NULL;
    held->count++;
    uint64_t offset = held == span->held ? before_bytes : span->room_bytes - before_bytes - bytes;
    return held->weights[expert] = span->room + offset;
}

static bool has_chosen_nearly_all(const experts *x, const held_layer *now) {
    uint32_t count = 0;
    for (uint32_t e = 0; e < x->catalog->expert_count; e++) count += now->is_chosen[e] && !cached_in(x, now->layer)[e];
    return 8 * count >= AHEAD_CHOSEN_EIGHTHS * count_absent(x, now->layer);
}

/* Each ubatch queues its share, so that what a later ubatch needs at once waits behind little. */
bool copy_ahead(experts *x, error *err) {
    span_state *span = &x->span;
    held_layer *now = &span->held[span->end], *next = &span->held[!span->end];
    if (!span->may_run_ahead || next->layer == MOST_LAYERS || !has_chosen_nearly_all(x, now)) return true;
    uint64_t taken_bytes = count_absent(x, now->layer) * expert_bytes(x, now->layer);
    uint64_t fitting_count = (span->room_bytes - MIN(taken_bytes, span->room_bytes)) / expert_bytes(x, next->layer);
    uint32_t wanted_count = (uint32_t)MIN(fitting_count, count_absent(x, next->layer));
    uint32_t left = wanted_count - MIN(next->count, wanted_count);
    uint32_t share = DIVIDE_UP(left, ubatches_left(x)), staged = 0;
    for (uint32_t e = 0; share && e < x->catalog->expert_count && is_pinned(x, next->layer, e); e++) {
        if (cached_in(x, next->layer)[e] || next->weights[e]) continue;
        uint8_t *place = hold_expert(x, next, e);
        if (!place) break;
        if (!queue_expert_copy(x, QUEUE_FILL, next->layer, e, place, &staged, err)) return false;
        x->stats.prefill_link_bytes += expert_bytes(x, next->layer);
        x->stats.prefill_ahead_bytes += expert_bytes(x, next->layer);
        share--;
    }
    return true;
}

bool experts_end_prefill(experts *x, error *err) {
    backend *b = x->backend;
    bool ok = b->finish(b, QUEUE_FILL, err) && b->finish(b, QUEUE_COPY, err) && b->finish(b, QUEUE_MAIN, err);
    if (!x->has_paused_span) reclaim_workspace(x);
    if (x->has_failed) return error_set(err, "%s", x->failure.message);
    return ok && start_fills(x, false, err);
}
