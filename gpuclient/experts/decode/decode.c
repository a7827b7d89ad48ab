/* A decode step. The device places the experts itself, so a hit needs no word from the host:
 *
 *   QUEUE_MAIN   route, dispatch | hits, the caller's shared expert | copied experts, wait, staged experts, merge
 *   QUEUE_COPY                   | copies of the misses             | copies of the next layer's predictions
 *   the host                     | COMPUTE and staging, by the mailbox
 *
 * Uncaptured, the host waits for the dispatch and answers the mailbox itself, and the device never waits. */
#include "experts/internal.h"

#include <string.h>

uint32_t *experts_halt_flag(const experts *x) {
    return x->device.halt;
}

static bool has_both_kinds(const experts *x, uint32_t token_count) {
    return is_tuning_predictions(x) && token_count <= MOST_TOKENS_OF_BOTH_KINDS;
}

bool experts_begin_capture(experts *x, step_kind kind, uint32_t token_count) {
    x->is_predicting = kind == STEP_PREDICTING;
    return x->is_capturing = x->is_predicting == x->may_predict || has_both_kinds(x, token_count);
}

void experts_end_capture(experts *x) {
    x->is_capturing = false;
}

static uint32_t *layer_routes(const experts *x, const step_tables *t, uint32_t layer) {
    return t->routes + (size_t)layer * x->config.sequence_count * x->config.top_k;
}

static dispatch_args layer_dispatch(const experts *x, uint32_t layer, const uint32_t *ids) {
    size_t first = (size_t)layer * x->catalog->expert_count;
    return (dispatch_args){
        .layer = layer,
        .expert_count = x->catalog->expert_count,
        .top_k = x->config.top_k,
        .width = x->catalog->width,
        .ids = ids,
        .cached = x->device.cached + first,
        .host_addresses = x->device.host_addresses + first,
        .ring = &x->device.rings[x->pool_of[layer]],
        .state = x->device.dispatch,
        .prediction_limit = prediction_limit(&x->config),
        .box = x->pinned.box,
        .request_inputs = x->pinned.request_inputs,
        .reply_rows = x->pinned.reply_rows,
        .staging = x->may_stage ? x->pinned.decode_staging : NULL,
        .staging_slot_bytes = x->catalog->largest_expert_bytes,
    };
}

static void run_jobs(const experts *x, const op_batch *batch, const experts_call *call, uint32_t list) {
    expert_ffn_args args = ffn_args(x, batch, call);
    args.jobs = x->device.dispatch->jobs[list];
    args.job_count = &x->device.dispatch->job_counts[list];
    args.row_tokens = x->device.dispatch->row_tokens;
    batch->ops->expert_ffn(batch, &args);
}

static void run_copies(const experts *x, const op_batch *batch, queue on, uint32_t list, uint32_t from_layer,
                       uint32_t layer) {
    if (on != QUEUE_MAIN) x->backend->order(x->backend, on, QUEUE_MAIN);
    batch->ops->copy_experts(batch, &(copy_experts_args){.on = on,
                                                         .state = x->device.dispatch,
                                                         .list = list,
                                                         .bytes = x->catalog->layers[from_layer].layout.bytes,
                                                         .layer = layer});
}

static bool may_land(const experts *x) {
    return !x->config.reads_in_place && (x->is_predicting || (x->copy_share && x->stats.pinned_bytes));
}

static bool is_host_answering(const experts *x) {
    return x->may_post && !x->is_capturing;
}

void begin_decode_layer(experts *x, const op_batch *batch, const experts_call *call) {
    if (x->resumed_layer || x->has_failed) return;
    uint32_t *ids = layer_routes(x, &x->device, call->layer);
    route_tokens(batch, call, ids);
    if (x->sends_hints && call->next_router.logits) predict_next_layer(batch, call, x->pinned.hint_ids);
    dispatch_args args = layer_dispatch(x, call->layer, ids);
    args.inputs = call->in.values;
    args.rows = call->rows;
    batch->ops->dispatch(batch, &args);

    if (is_host_answering(x) && !x->mailbox_thread) {
        x->has_failed = !x->backend->finish(x->backend, QUEUE_MAIN, &x->failure) ||
                        (has_open_request(x->pinned.box) && !begin_answer(x, &x->failure));
    }
    if (may_land(x)) run_copies(x, batch, QUEUE_COPY, COPIES_DEMANDED, call->layer, call->layer);
    run_jobs(x, batch, call, JOBS_HIT);
}

/* Queued behind this layer's own copies, so predictions take only the time in which the link would idle. */
static void prefetch_next_layer(const experts *x, const op_batch *batch, const experts_call *call) {
    predict_next_layer(batch, call, call->ids);
    dispatch_args args = layer_dispatch(x, call->layer + 1, call->ids);
    batch->ops->predict(batch, &args);
    run_copies(x, batch, QUEUE_COPY, COPIES_PREDICTED, call->layer + 1, call->layer);
}

static void await_answer(experts *x, const op_batch *batch, uint32_t layer) {
    if (x->is_capturing) {
        batch->ops->await_reply(batch,
                                &(await_reply_args){.state = x->device.dispatch, .box = x->pinned.box, .layer = layer});
    } else if (x->mailbox_thread) { /* the rest of a resumed step */
        mailbox_thread_wake(x->mailbox_thread);
        x->has_failed = !x->backend->finish(x->backend, QUEUE_MAIN, &x->failure) ||
                        !mailbox_thread_settle(x->mailbox_thread, &x->failure);
    } else if (has_open_request(x->pinned.box)) {
        x->has_failed = !end_answer(x, &x->failure);
    }
}

void finish_decode_layer(experts *x, const op_batch *batch, const experts_call *call) {
    if (x->has_failed) return;
    if (x->resumed_layer) {
        /* Everything so far has found the flag set and done nothing, which left the halted step's work as it was. */
        if (x->resumed_layer != call->layer + 1) return;
        x->resumed_layer = *x->pinned.tables.halt = 0;
        x->backend->copy(x->backend, QUEUE_MAIN, x->device.halt, x->pinned.tables.halt, sizeof(uint32_t));
    } else {
        if (may_land(x)) x->backend->order(x->backend, QUEUE_MAIN, QUEUE_COPY);
        if (x->is_predicting && call->next_router.logits) prefetch_next_layer(x, batch, call);
        if (may_land(x)) run_jobs(x, batch, call, JOBS_COPIED);
        if (x->may_post) await_answer(x, batch, call->layer);
    }
    if (x->may_stage && !x->has_failed) {
        run_copies(x, batch, QUEUE_MAIN, COPIES_STAGED, call->layer, call->layer);
        run_jobs(x, batch, call, JOBS_STAGED);
    }
}

step_kind experts_begin_step(experts *x, uint32_t token_count) {
    x->step_start_ns = clock_now_ns();
    x->is_predicting = has_both_kinds(x, token_count) ? next_prediction_depth(x) > 0 : x->may_predict;
    const step_tables *host = &x->pinned.tables;
    *host->halt = 0;
    for (uint32_t i = 0; i < x->config.pool_count; i++) {
        const slot_pool *p = &x->pools[i];
        landing_ring *ring = &host->rings[i];
        ring->slot_count = p->size.landing_slots;
        ring->next = 0;
        ring->copy_share = x->copy_share;
        ring->prediction_depth = next_prediction_depth(x);
        ring->degrading_seed = x->config.degrades_predictions ? (uint32_t)random_next(&x->degrading_state) | 1 : 0;
        for (uint32_t at = 0; at < ring->slot_count; at++) {
            ring->owners[at] = NO_EXPERT;
            ring->slots[at] = slot_address(p, p->ring_slots[at]);
        }
    }
    x->backend->copy(x->backend, QUEUE_MAIN, x->device.halt, host->halt,
                     (uint8_t *)host->routes - (uint8_t *)host->halt);
    upload_cached_table(x);
    fetcher_give_way(x->fetcher, false); /* a step of hits alone is no sign that the link will stay quiet */
    if (x->mailbox_thread) mailbox_thread_wake(x->mailbox_thread);
    return x->is_predicting ? STEP_PREDICTING : STEP_PLAIN;
}

/* Returns the misses. */
static uint32_t count_uses(experts *x, uint32_t token_count) {
    const catalog *c = x->catalog;
    uint64_t earlier_misses = x->stats.uses - x->stats.hits;
    age_counts(x, 1);
    for (uint32_t layer = 0; layer < c->layer_count; layer++) {
        const uint32_t *ids = layer_routes(x, &x->pinned.tables, layer);
        for (uint32_t use = 0; c->layers[layer].has_experts && use < token_count * x->config.top_k; use++) {
            x->stats.uses++;
            uint32_t index = layer * c->expert_count + ids[use];
            x->pinned.tables.cached[index] ? x->stats.hits++ : x->uses[index].misses++;
            note_use(x, layer, ids[use], 0);
        }
    }
    return (uint32_t)(x->stats.uses - x->stats.hits - earlier_misses);
}

static void count_transfers(experts *x) {
    dispatch_counts now = x->pinned.tables.dispatch->totals, last = x->last_totals;
    uint32_t copied = now.copied - last.copied + now.staged - last.staged, predicted = now.predicted - last.predicted;
    x->stats.copied += copied;
    x->stats.predicted += predicted;
    x->stats.computed += now.computed - last.computed;
    x->stats.predictions_used += now.predictions_used - last.predictions_used;
    x->last_totals = now;

    /* The device counts experts, so where they come in several sizes this takes their mean. */
    uint64_t layer_count = 0;
    for (uint32_t i = 0; i < x->config.pool_count; i++) layer_count += x->config.pools[i].layer_count;
    if (layer_count)
        x->stats.link_bytes += (copied + predicted) * (x->catalog->host_bytes / x->catalog->expert_count / layer_count);
}

bool experts_end_step(experts *x, uint32_t token_count, bool *must_resume, error *err) {
    backend *b = x->backend;
    const step_tables *host = &x->pinned.tables;
    b->copy(b, QUEUE_MAIN, host->halt, x->device.halt, host->end - (uint8_t *)host->halt);
    b->copy(b, QUEUE_MAIN, &host->dispatch->totals, &x->device.dispatch->totals, sizeof(dispatch_counts));
    if (!b->finish(b, QUEUE_MAIN, err) || (x->mailbox_thread && !mailbox_thread_settle(x->mailbox_thread, err)))
        return false;
    if (x->has_failed) return error_set(err, "%s", x->failure.message);

    x->resumed_layer = *host->halt;
    *must_resume = x->resumed_layer != 0;
    x->stats.resumed_steps += *must_resume;
    if (*must_resume) {
        x->step_start_ns = 0;
        return true;
    }

    uint64_t elapsed_ns = clock_now_ns() - x->step_start_ns;
    uint32_t miss_count = count_uses(x, token_count);
    count_transfers(x);
    if (is_tuning_predictions(x) && x->step_start_ns)
        prefetch_note_step(&x->tuner, (timed_step){elapsed_ns, token_count, miss_count});
    if (may_land(x) || x->may_stage) admit_landed(x);
    if (!b->is_idle(b, QUEUE_FILL)) return true;
    publish_fills(x);
    return start_fills(x, !x->may_stage && x->config.miss != MISS_COPY, err);
}
