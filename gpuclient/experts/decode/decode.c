/* Around a step's layers: capturing, starting a step, and waiting for its end. */
#include "experts/decode/internal.h"

#include <stdlib.h>

/* Under --prefetch on. */
enum { FIXED_PREDICTION_DEPTH = 4 };

static pass_mode uncaptured_mode(const decode *d) {
    return d->thread ? PASS_THREAD_STEPPED : PASS_HOST_STEPPED;
}

decode *decode_create(const decode_parts *parts, bool uses_graphs, error *err) {
    decode *d = alloc_zeroed(sizeof *d, err);
    if (!d) return NULL;
    const decode_memory *memory = &parts->memory;
    d->parts = *parts;
    d->tuner = prefetch_start(parts->config->top_k);
    d->accounted_totals = memory->host.dispatch->totals;
    d->answerer = (mailbox_host){
        .catalog = parts->config->catalog,
        .box = memory->box,
        .source = parts->source,
        .staging = memory->staging,
        .hint_ids = parts->paths.hints ? memory->hint_ids : NULL,
        .top_k = parts->config->top_k,
        .cached = slots_cached(parts->slots, 0),
    };

    memory->box->reply = memory->box->request;
    *memory->host.halt = 0;
    parts->backend->copy(parts->backend, QUEUE_MAIN, memory->device.halt, memory->host.halt, sizeof(uint32_t));

    if (uses_graphs && parts->paths.uses_mailbox) {
        d->thread = mailbox_thread_create(&d->answerer, err);
        if (!d->thread) {
            free(d);
            return NULL;
        }
    }
    d->mode = uncaptured_mode(d);
    return d;
}

void decode_destroy(decode *d) {
    if (!d) return;
    mailbox_thread_destroy(d->thread);
    free(d);
}

void decode_step_from_host(decode *d) {
    mailbox_thread_destroy(d->thread);
    d->thread = NULL;
    d->mode = PASS_HOST_STEPPED;
}

void decode_set_drafting(decode *d, bool is_drafting) {
    d->is_drafting = is_drafting;
}

/* ---- Predictions. */

uint32_t decode_prediction_depth(const decode *d) {
    if (d->parts.paths.tunes_depth) return d->tuner.depth;
    return d->parts.paths.predicts ? FIXED_PREDICTION_DEPTH : 0;
}

static uint32_t next_prediction_depth(const decode *d) {
    return d->parts.paths.tunes_depth ? prefetch_next_depth(&d->tuner) : decode_prediction_depth(d);
}

static bool has_both_kinds(const decode *d, uint32_t token_count) {
    return d->parts.paths.tunes_depth && token_count <= MOST_TOKENS_OF_BOTH_KINDS;
}

bool decode_wants_predictions(const decode *d) {
    return d->is_predicting || d->parts.paths.hints;
}

/* ---- Capturing. */

bool decode_begin_capture(decode *d, step_kind kind, uint32_t token_count) {
    bool is_predicting = kind == STEP_PREDICTING;
    if (!d->is_drafting && is_predicting != d->parts.paths.predicts && !has_both_kinds(d, token_count)) return false;
    d->is_predicting = is_predicting;
    d->mode = PASS_CAPTURED;
    return true;
}

void decode_end_capture(decode *d) {
    d->mode = uncaptured_mode(d);
}

/* ---- A step. */

void decode_list_step_inputs(const decode *d, small_copies *inputs) {
    const step_tables *host = &d->parts.memory.host, *device = &d->parts.memory.device;
    small_copies_add(inputs, device->halt, host->halt, (uint8_t *)host->routes - (uint8_t *)host->halt);
}

void decode_queue_read_back(const decode *d) {
    const step_tables *host = &d->parts.memory.host, *device = &d->parts.memory.device;
    small_copies list = {0};
    small_copies_add(&list, host->halt, device->halt, host->end - (uint8_t *)host->halt);
    small_copies_add(&list, &host->dispatch->totals, &device->dispatch->totals, sizeof(dispatch_counts));
    d->parts.backend->copy_small(d->parts.backend, &list);
}

static void stage_step_tables(decode *d) {
    const decode_parts *parts = &d->parts;
    const step_tables *host = &parts->memory.host;
    *host->halt = 0;
    for (uint32_t pool = 0; pool < slots_pool_count(parts->slots); pool++) {
        landing_ring *ring = &host->rings[pool];
        slots_list_ring(parts->slots, pool, ring);
        ring->copy_share = parts->paths.copy_share;
        ring->prediction_depth = next_prediction_depth(d);
        if (parts->config->degrades_predictions) ring->degrading_seed = (uint32_t)random_next(&d->degrading_state) | 1;
    }
    slots_stage_changes(parts->slots);
}

step_kind decode_begin_step(decode *d, uint32_t token_count) {
    d->start_ns = clock_now_ns();
    d->has_halted = false;
    d->is_predicting = has_both_kinds(d, token_count) ? next_prediction_depth(d) > 0 : d->parts.paths.predicts;
    if (d->is_drafting) d->is_predicting = false;
    stage_step_tables(d);
    source_expect_requests(d->parts.source); /* a step of hits alone is no sign that the link will stay quiet */
    if (d->thread) mailbox_thread_wake(d->thread);
    return d->is_predicting ? STEP_PREDICTING : STEP_PLAIN;
}

bool decode_await_step(decode *d, bool *must_resume, error *err) {
    backend *b = d->parts.backend;
    const step_tables *host = &d->parts.memory.host;
    if (!b->finish(b, QUEUE_MAIN, err)) return false;
    if (d->thread && !mailbox_thread_settle(d->thread, err)) return false;
    if (d->mode == PASS_FAILED) {
        *err = d->failure;
        return false;
    }

    d->elapsed_ns = clock_now_ns() - d->start_ns;
    *must_resume = *host->halt != 0;
    if (*must_resume) {
        d->mode = PASS_SKIPPING;
        d->halted_layer = *host->halt - 1;
        d->has_halted = true;
    }
    return true;
}
