/* One ubatch in one layer. The host reads the routes back and groups the tokens by expert. Experts that are cached or
 * that the span holds run first, while the chosen absent ones stream in: to be held, or through the two halves of the
 * landing ring in turn. The daemon runs some or all of the absent meanwhile, where that is faster or asked for. */
#include "experts/prefill/internal.h"

#include "experts/layer_ops.h"
#include "experts/use_history.h"

#include <string.h>

static uint32_t count_uses(const op_batch *batch, const experts_call *call) {
    return batch->token_count * call->top_k;
}

static prefill_tables tables_at(void *base, const op_batch *batch, const experts_call *call) {
    return lay_out_prefill_tables(base, count_uses(batch, call), call->catalog->expert_count);
}

/* ---- Placing the experts and their rows. */

static void note_routes(prefill *p, ubatch_layer *u) {
    uint32_t layer = u->call->layer;
    for (uint32_t use = 0; use < count_uses(u->batch, u->call); use++) {
        uint32_t expert = p->parts.memory.ids[use], token = use / u->call->top_k;
        uint32_t tokens_ago = p->span.tokens_after + u->batch->token_count - 1 - token;
        u->use_counts[expert]++;
        u->held->is_chosen[expert] = true;
        use_history_count(p->parts.config->history, layer, expert, false);
        slots_note_use(p->parts.slots, (expert_id){layer, expert}, tokens_ago);
    }
}

static void add_jobs(ubatch_layer *u, uint32_t expert, const uint8_t *weights, uint32_t group) {
    u->first_rows[expert] = u->row_count;
    uint32_t end_row = u->row_count + u->use_counts[expert];
    while (u->row_count < end_row) {
        uint32_t rows = MIN(end_row - u->row_count, MOST_JOB_ROWS);
        u->host.jobs[u->job_count++] = (expert_job){.weights = weights, .first_row = u->row_count, .row_count = rows};
        u->host.group_job_counts[group]++;
        u->row_count += rows;
    }
}

/* Lists the other chosen experts as absent. */
static void place_present(const prefill *p, ubatch_layer *u) {
    uint32_t expert_count = u->call->catalog->expert_count;
    const uint8_t *const *cached = slots_cached(p->parts.slots, u->call->layer);
    memset(u->host.group_job_counts, 0, (expert_count + 1) * sizeof(uint32_t));
    for (uint32_t expert = 0; expert < expert_count; expert++) {
        const uint8_t *weights = cached[expert] ? cached[expert] : u->held->weights[expert];
        if (weights) {
            add_jobs(u, expert, weights, 0);
        } else if (u->use_counts[expert]) {
            u->absent[u->absent_count++] = expert;
        }
    }
}

static void place_absent(prefill *p, ubatch_layer *u) {
    for (uint32_t i = 0; i < u->absent_count; i++) {
        uint8_t *to = span_hold_expert(p, u->held, u->absent[i]);
        if (!to) to = slots_landing(p->parts.slots, u->call->layer, i % (2 * u->group_size));
        u->destinations[i] = to;
        add_jobs(u, u->absent[i], to, 1 + i / u->group_size);
    }
}

static void place_computed(ubatch_layer *u) {
    u->first_computed_row = u->row_count;
    for (uint32_t i = 0; i < u->computed_count; i++) {
        u->first_rows[u->computed[i]] = u->row_count;
        u->row_count += u->use_counts[u->computed[i]];
    }
}

static void assign_rows(const prefill *p, ubatch_layer *u) {
    uint32_t assigned[MOST_EXPERTS] = {0};
    for (uint32_t use = 0; use < count_uses(u->batch, u->call); use++) {
        uint32_t expert = p->parts.memory.ids[use];
        size_t row = u->first_rows[expert] + assigned[expert];
        assigned[expert]++;
        u->host.row_tokens[row] = use / u->call->top_k;
        u->host.use_outputs[use] = u->call->rows + row * u->call->catalog->width;
    }
}

/* ---- Running them. */

static void run_group(const prefill *p, const ubatch_layer *u, uint32_t group) {
    job_list list = {
        .jobs = u->device.jobs,
        .count = &u->device.group_job_counts[group],
        .most_count = u->host.group_job_counts[group],
        .row_tokens = u->device.row_tokens,
    };
    for (uint32_t earlier = 0; earlier < group; earlier++) list.jobs += u->host.group_job_counts[earlier];
    if (list.most_count) run_jobs(u->batch, u->call, p->parts.config->acts[u->call->layer], list);
}

/* Group g runs while group g + 1 arrives, in the half of the ring that group g - 1 has left. */
static bool stream_groups(prefill *p, const ubatch_layer *u, error *err) {
    backend *b = p->parts.backend;
    uint32_t layer = u->call->layer, group_count = DIVIDE_UP(u->absent_count, u->group_size);
    upload_run run = {.on = QUEUE_COPY};
    for (uint32_t group = 0; group <= group_count; group++) {
        b->order(b, QUEUE_MAIN, QUEUE_COPY);
        b->order(b, QUEUE_COPY, QUEUE_MAIN);
        run_group(p, u, group);
        for (uint32_t i = group * u->group_size; i < MIN((group + 1) * u->group_size, u->absent_count); i++) {
            if (!host_experts_upload(p->parts.host_experts, &run, layer, u->absent[i], u->destinations[i], err))
                return false;
        }
    }
    p->parts.stats->prefill_link_bytes += u->absent_count * u->call->catalog->layers[layer].layout.bytes;
    return span_copy_ahead(p, err);
}

static bool run_beside_daemon(prefill *p, const ubatch_layer *u, error *err) {
    backend *b = p->parts.backend;
    if (u->absent_count) {
        if (!begin_computing_rows(p, u, u->first_computed_row, err)) return false;
        if (!stream_groups(p, u, err)) return false;
        return end_computing_rows(p, u, u->first_computed_row, err);
    }
    if (!b->finish(b, QUEUE_MAIN, err)) return false; /* the host's tables may be rewritten */
    run_group(p, u, 0);
    return compute_all_rows(p, u, err);
}

static bool run_layer(prefill *p, const op_batch *batch, const experts_call *call, error *err) {
    backend *b = p->parts.backend;
    const prefill_memory *memory = &p->parts.memory;
    route_tokens(batch, call, call->ids);
    b->copy(b, QUEUE_MAIN, memory->ids, call->ids, count_uses(batch, call) * sizeof(uint32_t));
    if (!b->finish(b, QUEUE_MAIN, err)) return false;

    ubatch_layer u = {
        .batch = batch,
        .call = call,
        .held = span_enter_layer(p, call->layer),
        .host = tables_at(memory->tables, batch, call),
        .device = tables_at(call->prefill_tables, batch, call),
        .group_size = MAX(slots_landing_count(p->parts.slots, call->layer) / 2, 1),
    };
    note_routes(p, &u);
    place_present(p, &u);
    choose_computed(p, &u);
    place_absent(p, &u);
    place_computed(&u);
    assign_rows(p, &u);
    b->copy(b, QUEUE_MAIN, call->prefill_tables, memory->tables, u.host.bytes);
    if (!u.computed_count) return stream_groups(p, &u, err);

    p->parts.stats->prefill_computed += u.row_count - u.first_computed_row;
    if (!run_beside_daemon(p, &u, err)) return false;
    b->order(b, QUEUE_MAIN, QUEUE_COPY);
    return true;
}

void prefill_run_layer(prefill *p, const op_batch *batch, const experts_call *call) {
    if (p->has_failed) return;
    p->has_failed = !run_layer(p, batch, call, &p->failure);
}

void prefill_merge_layer(const prefill *p, const op_batch *batch, const experts_call *call, merge_args merge) {
    if (p->has_failed) return; /* the outputs' addresses may be unset */
    merge_outputs(batch, call, tables_at(call->prefill_tables, batch, call).use_outputs, merge);
}
