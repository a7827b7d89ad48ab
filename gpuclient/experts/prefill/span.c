/* A span takes all its ubatches through one layer before the next, so an absent expert that has been copied for one
 * ubatch is held for the others. The room for that is borrowed from the cache. Layers fill it from its two ends in
 * turn: the next layer's experts may arrive at one end, on QUEUE_FILL, while this layer runs from the other. An expert
 * that finds no room goes through the landing ring, for each ubatch.
 *
 * A paused span keeps all that it has borrowed. Steps then change the rest of the cache, so which experts are absent
 * may differ from one ubatch of a layer to the next. */
#include "experts/prefill/internal.h"

#include <stdlib.h>

/* Copying ahead cannot wait for the router. So it needs a span that is long for the number of experts, and a running
 * layer that has chosen nearly all of its absent experts. */
enum { AHEAD_USES_PER_EXPERT = 32, AHEAD_CHOSEN_EIGHTHS = 7 };

prefill *prefill_create(const prefill_parts *parts, error *err) {
    prefill *p = alloc_zeroed(sizeof *p, err);
    if (p) p->parts = *parts;
    return p;
}

void prefill_destroy(prefill *p) {
    if (!p) return;
    slots_reclaim(p->parts.slots);
    free(p);
}

static const catalog *catalog_of(const prefill *p) {
    return p->parts.config->catalog;
}

static uint64_t expert_bytes(const prefill *p, uint32_t layer) {
    return catalog_of(p)->layers[layer].layout.bytes;
}

static uint32_t count_absent(const prefill *p, uint32_t layer) {
    const uint8_t *const *cached = slots_cached(p->parts.slots, layer);
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < catalog_of(p)->expert_count; expert++) count += !cached[expert];
    return count;
}

/* ---- Beginning and ending. */

/* Room that is borrowed in vain is dear over a network, since the cache refills slowly. The first layer with experts
 * stands for all. */
bool prefill_gains_from_span(const prefill *p, uint32_t ubatch_count) {
    if (p->parts.paths.absent != ABSENT_CHEAPER) return p->parts.paths.absent != ABSENT_COMPUTED;
    const experts_config *config = p->parts.config;
    const catalog *c = config->catalog;
    uint32_t layer = c->layers[0].has_experts ? 0 : c->layers[0].next_expert_layer;
    uint32_t absent_count = count_absent(p, layer);
    miss_work work = {.row_count = config->ubatch_tokens * config->top_k * absent_count / c->expert_count};
    work.expert_count = MIN(absent_count, work.row_count);
    work.moved_rows = 2 * MIN(config->ubatch_tokens, work.row_count);
    work.copy_count = (double)work.expert_count / ubatch_count;
    return costs_computing_gain_ns(&p->parts.costs[layer], work) <= 0;
}

static uint64_t wanted_room(const prefill *p, uint32_t token_count) {
    const experts_config *config = p->parts.config;
    if (!p->span.may_run_ahead && token_count <= config->ubatch_tokens) return 0;
    uint64_t most_bytes = 0, use_count = (uint64_t)token_count * config->top_k;
    for (uint32_t layer = 0; layer < config->catalog->body_layer_count; layer++) {
        uint64_t absent_count = count_absent(p, layer);
        most_bytes = MAX(most_bytes, MIN(absent_count, use_count) * expert_bytes(p, layer));
    }
    return most_bytes * (p->span.may_run_ahead ? 2 : 1);
}

static uint8_t *workspace_of(const span_state *span) {
    return span->room + span->room_bytes;
}

static void borrow_room(prefill *p, uint32_t token_count, uint64_t workspace_bytes) {
    span_state *span = &p->span;
    uint64_t use_count = (uint64_t)token_count * p->parts.config->top_k;
    bool is_long = use_count >= (uint64_t)AHEAD_USES_PER_EXPERT * catalog_of(p)->expert_count;
    span->may_run_ahead = p->parts.paths.copies_ahead && is_long;
    uint64_t most_bytes = slots_lendable_bytes(p->parts.slots) - workspace_bytes;
    for (;;) { /* each loan makes more experts absent, which may need more room */
        span->room = slots_lend(p->parts.slots, workspace_bytes + span->room_bytes);
        uint64_t wanted_bytes = wanted_room(p, token_count);
        uint64_t bytes = MIN(wanted_bytes, most_bytes);
        if (bytes <= span->room_bytes) return;
        span->room_bytes = bytes;
    }
}

void *prefill_begin_span(prefill *p, uint32_t token_count, uint64_t workspace_bytes) {
    p->span = (span_state){.held = {{.layer = NO_HELD_LAYER}, {.layer = NO_HELD_LAYER}}};
    if (p->has_paused_span) {
        p->span.room = workspace_of(&p->paused_span);
    } else {
        borrow_room(p, token_count, workspace_bytes);
    }
    slots_age(p->parts.slots, token_count);
    return workspace_of(&p->span);
}

bool prefill_begin_ubatch(prefill *p, uint32_t tokens_after) {
    p->span.tokens_after = tokens_after;
    return !p->has_failed;
}

bool prefill_finish(prefill *p, error *err) {
    backend *b = p->parts.backend;
    bool ok = b->finish(b, QUEUE_FILL, err) && b->finish(b, QUEUE_COPY, err) && b->finish(b, QUEUE_MAIN, err);
    if (!p->has_paused_span) slots_reclaim(p->parts.slots);
    if (p->has_failed) *err = p->failure;
    return ok && !p->has_failed;
}

void prefill_pause_span(prefill *p) {
    p->paused_span = p->span;
    p->has_paused_span = true;
}

void *prefill_resume_span(prefill *p) {
    p->span = p->paused_span;
    p->has_paused_span = false;
    return workspace_of(&p->span);
}

/* ---- Holding experts. */

uint32_t span_ubatches_left(const prefill *p) {
    return 1 + DIVIDE_UP(p->span.tokens_after, p->parts.config->ubatch_tokens);
}

held_layer *span_enter_layer(prefill *p, uint32_t layer) {
    span_state *span = &p->span;
    if (span->held[span->running_end].layer == layer) return &span->held[span->running_end];
    span->running_end = !span->running_end;
    held_layer *running = &span->held[span->running_end];
    if (running->layer != layer) *running = (held_layer){.layer = layer};
    if (running->count) p->parts.backend->order(p->parts.backend, QUEUE_MAIN, QUEUE_FILL); /* they came ahead */
    span->held[!span->running_end] = (held_layer){.layer = catalog_of(p)->layers[layer].next_expert_layer};
    return running;
}

static uint64_t held_bytes(const prefill *p, const held_layer *held) {
    return held->count ? held->count * expert_bytes(p, held->layer) : 0;
}

uint8_t *span_hold_expert(prefill *p, held_layer *held, uint32_t expert) {
    const span_state *span = &p->span;
    uint64_t bytes = expert_bytes(p, held->layer), before_bytes = held_bytes(p, held);
    if (held_bytes(p, &span->held[0]) + held_bytes(p, &span->held[1]) + bytes > span->room_bytes) return NULL;
    uint64_t offset = held == &span->held[0] ? before_bytes : span->room_bytes - before_bytes - bytes;
    held->weights[expert] = span->room + offset;
    held->count++;
    return held->weights[expert];
}

static bool has_chosen_nearly_all(const prefill *p, const held_layer *running) {
    const uint8_t *const *cached = slots_cached(p->parts.slots, running->layer);
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < catalog_of(p)->expert_count; expert++)
        count += running->is_chosen[expert] && !cached[expert];
    return 8 * count >= AHEAD_CHOSEN_EIGHTHS * count_absent(p, running->layer);
}

/* Each ubatch queues only its share of the next layer, so that what a later ubatch needs at once waits behind little.
 */
static uint32_t count_share_ahead(const prefill *p, const held_layer *running, const held_layer *next) {
    uint64_t room_bytes = p->span.room_bytes;
    uint64_t taken_bytes = count_absent(p, running->layer) * expert_bytes(p, running->layer);
    uint64_t fitting_count = (room_bytes - MIN(taken_bytes, room_bytes)) / expert_bytes(p, next->layer);
    uint32_t wanted_count = (uint32_t)MIN(fitting_count, count_absent(p, next->layer));
    uint32_t left_count = wanted_count - MIN(next->count, wanted_count);
    return DIVIDE_UP(left_count, span_ubatches_left(p));
}

bool span_copy_ahead(prefill *p, error *err) {
    const prefill_parts *parts = &p->parts;
    span_state *span = &p->span;
    held_layer *running = &span->held[span->running_end], *next = &span->held[!span->running_end];
    bool has_next = next->layer < catalog_of(p)->layer_count;
    if (!span->may_run_ahead || !has_next || !has_chosen_nearly_all(p, running)) return true;

    const uint8_t *const *cached = slots_cached(parts->slots, next->layer);
    uint32_t end_count = next->count + count_share_ahead(p, running, next);
    upload_run run = {.on = QUEUE_FILL};
    for (uint32_t expert = 0; expert < catalog_of(p)->expert_count && next->count < end_count; expert++) {
        if (!host_experts_address(parts->host_experts, next->layer, expert)) break;
        if (cached[expert] || next->weights[expert]) continue;
        uint8_t *to = span_hold_expert(p, next, expert);
        if (!to) break;
        if (!host_experts_upload(parts->host_experts, &run, next->layer, expert, to, err)) return false;
        parts->stats->prefill_link_bytes += expert_bytes(p, next->layer);
        parts->stats->prefill_ahead_bytes += expert_bytes(p, next->layer);
    }
    return true;
}
