/* A prompt ubatch. The host reads the routes back and groups the tokens by expert. Those that are cached or that the
 * span holds run first, while the chosen absent ones stream in: to be held, or through the two halves of the landing
 * ring in turn. The daemon runs some or all of those meanwhile, where that is faster or asked for. */
#include "experts/internal.h"

#include <string.h>

static void add_jobs(prefill_layer *p, uint32_t expert, const uint8_t *weights, uint32_t group) {
    p->first_rows[expert] = p->row_count;
    for (uint32_t left = p->use_counts[expert], rows; left; left -= rows, p->row_count += rows) {
        rows = MIN(left, MOST_JOB_ROWS);
        p->host.jobs[p->job_count++] = (expert_job){weights, p->row_count, rows};
        p->host.group_job_counts[group]++;
    }
}

static void place_present(experts *x, const op_batch *batch, const experts_call *call, held_layer *held,
                          prefill_layer *p) {
    uint32_t expert_count = x->catalog->expert_count, use_count = batch->token_count * call->top_k;
    const uint32_t *ids = x->pinned.prefill_ids;
    const uint8_t **cached = x->pinned.tables.cached + (size_t)call->layer * expert_count;
    for (uint32_t use = 0; use < use_count; use++) {
        p->use_counts[ids[use]]++;
        held->is_chosen[ids[use]] = true;
        note_use(x, call->layer, ids[use], x->span.tokens_after + batch->token_count - 1 - use / call->top_k);
    }
    memset(p->host.group_job_counts, 0, (expert_count + 1) * sizeof(uint32_t));
    for (uint32_t e = 0; e < expert_count; e++) {
        const uint8_t *weights = cached[e] ? cached[e] : held->weights[e];
        if (weights) add_jobs(p, e, weights, 0);
        if (!weights && p->use_counts[e]) p->absent[p->absent_count++] = e;
    }
}

static void choose_destinations(experts *x, held_layer *held, prefill_layer *p) {
    const slot_pool *slots = &x->pools[x->pool_of[held->layer]];
    for (uint32_t i = 0; i < p->absent_count; i++) {
        uint8_t *place = hold_expert(x, held, p->absent[i]);
        p->destinations[i] = place ? place : slot_address(slots, slots->ring_slots[i % (2 * p->group_size)]);
    }
}

static void place_rows(const experts *x, const op_batch *batch, const experts_call *call, prefill_layer *p) {
    uint32_t use_count = batch->token_count * call->top_k;
    const uint32_t *ids = x->pinned.prefill_ids;
    for (uint32_t i = 0; i < p->absent_count; i++) add_jobs(p, p->absent[i], p->destinations[i], 1 + i / p->group_size);
    p->first_computed_row = p->row_count;
    for (uint32_t i = 0; i < p->computed_count; p->row_count += p->use_counts[p->computed[i++]])
        p->first_rows[p->computed[i]] = p->row_count;
    uint32_t placed[MOST_EXPERTS] = {0};
    for (uint32_t use = 0; use < use_count; use++) {
        size_t row = p->first_rows[ids[use]] + placed[ids[use]]++;
        p->host.row_tokens[row] = use / call->top_k;
        p->host.use_outputs[use] = call->rows + row * x->catalog->width;
    }
}

static void run_group(const experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p,
                      uint32_t group) {
    expert_ffn_args args = ffn_args(x, batch, call);
    args.jobs = p->device.jobs;
    for (uint32_t earlier = 0; earlier < group; earlier++) args.jobs += p->host.group_job_counts[earlier];
    args.job_count = &p->device.group_job_counts[group];
    args.most_jobs = p->host.group_job_counts[group];
    args.row_tokens = p->device.row_tokens;
    if (args.most_jobs) batch->ops->expert_ffn(batch, &args);
}

/* Group g runs while group g + 1 arrives, in the half of the ring that group g - 1 has left. */
static bool stream_groups(experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p,
                          error *err) {
    backend *b = x->backend;
    uint32_t staged = 0, group_count = p->absent_count ? DIVIDE_UP(p->absent_count, p->group_size) : 0;
    for (uint32_t group = 0; group <= group_count; group++) {
        b->order(b, QUEUE_MAIN, QUEUE_COPY);
        b->order(b, QUEUE_COPY, QUEUE_MAIN);
        run_group(x, batch, call, p, group);
        for (uint32_t i = group * p->group_size; i < MIN((group + 1) * p->group_size, p->absent_count); i++) {
            if (!queue_expert_copy(x, QUEUE_COPY, call->layer, p->absent[i], p->destinations[i], &staged, err))
                return false;
        }
    }
    x->stats.prefill_link_bytes += p->absent_count * x->catalog->layers[call->layer].layout.bytes;
    return copy_ahead(x, err);
}

static bool run_beside_daemon(experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p,
                              error *err) {
    if (p->absent_count) {
        return begin_rows(x, batch, call, p, p->first_computed_row, err) && stream_groups(x, batch, call, p, err) &&
               end_rows(x, call, p, p->first_computed_row, err);
    }
    if (!x->backend->finish(x->backend, QUEUE_MAIN, err)) return false; /* the tables may be rewritten */
    run_group(x, batch, call, p, 0);
    return compute_absent(x, batch, call, p, err);
}

static bool run_layer(experts *x, const op_batch *batch, const experts_call *call, error *err) {
    backend *b = x->backend;
    uint32_t use_count = batch->token_count * call->top_k;
    route_tokens(batch, call, call->ids);
    b->copy(b, QUEUE_MAIN, x->pinned.prefill_ids, call->ids, use_count * sizeof(uint32_t));
    if (!b->finish(b, QUEUE_MAIN, err)) return false;

    prefill_layer p = {
        .host = lay_out_prefill_tables(x->pinned.prefill_tables, use_count, x->catalog->expert_count),
        .device = lay_out_prefill_tables(call->prefill_tables, use_count, x->catalog->expert_count),
        .group_size = MAX(x->pools[x->pool_of[call->layer]].size.landing_slots / 2, 1),
    };
    held_layer *held = enter_layer(x, call->layer);
    place_present(x, batch, call, held, &p);
    choose_computed(x, batch, held, &p);
    choose_destinations(x, held, &p);
    place_rows(x, batch, call, &p);
    b->copy(b, QUEUE_MAIN, call->prefill_tables, x->pinned.prefill_tables, p.host.bytes);
    if (!p.computed_count) return stream_groups(x, batch, call, &p, err);

    x->stats.prefill_computed += p.row_count - p.first_computed_row;
    if (!run_beside_daemon(x, batch, call, &p, err)) return false;
    b->order(b, QUEUE_MAIN, QUEUE_COPY);
    return true;
}

void run_prefill_layer(experts *x, const op_batch *batch, const experts_call *call) {
    if (!x->has_failed) x->has_failed = !run_layer(x, batch, call, &x->failure);
}
