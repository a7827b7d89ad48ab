/* The daemon runs a prompt ubatch's absent experts. It returns a row for each use, which keeps every bit; or over a
 * network, for a ubatch longer than a decode step, one weighted sum for each token, which rounds differently and is a
 * fraction of the traffic. */
#include "experts/internal.h"

#include <stdlib.h>
#include <string.h>

static void copy_rows(const experts *x, float *to, const float *from, size_t count) {
    x->backend->copy(x->backend, QUEUE_COPY, to, from, count * x->catalog->width * sizeof(float));
}

uint32_t most_request_rows(const experts *x) {
    return MIN(request_row_count(&x->config), WIRE_MOST_USES);
}

/* A ubatch whose inputs fit a request sends them all. Otherwise each use takes its own, so that a request can hold an
 * expert's uses from all over the ubatch. */
bool begin_rows(experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p, uint32_t first_row,
                error *err) {
    size_t width = x->catalog->width;
    uint32_t count = MIN(p->row_count - first_row, most_request_rows(x));
    bool is_short = batch->token_count <= most_request_rows(x);
    if (is_short && first_row == p->first_computed_row)
        copy_rows(x, x->pinned.request_inputs, call->in.values, batch->token_count);
    wire_compute request = {call->layer, x->config.acts[call->layer], is_short ? batch->token_count : count, count};
    const uint32_t *expert = p->computed;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t token = p->host.row_tokens[first_row + i];
        while (first_row + i >= p->first_rows[*expert] + p->use_counts[*expert]) expert++;
        request.uses[i] = (wire_use){*expert, is_short ? token : i};
        if (!is_short) copy_rows(x, x->pinned.request_inputs + i * width, call->in.values + token * width, 1);
    }
    slice inputs = {(const char *)x->pinned.request_inputs, request.token_count * width * sizeof(float)};
    return x->backend->finish(x->backend, QUEUE_COPY, err) &&
           remote_begin_compute(fleet_requests(x->daemons, call->layer), &request, &inputs, 1, err);
}

bool end_rows(experts *x, const experts_call *call, const prefill_layer *p, uint32_t first_row, error *err) {
    if (!remote_end_compute(fleet_requests(x->daemons, call->layer), x->pinned.reply_rows, err)) return false;
    copy_rows(x, call->rows + (size_t)first_row * x->catalog->width, x->pinned.reply_rows,
              MIN(p->row_count - first_row, most_request_rows(x)));
    return true;
}

static bool compute_rows(experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p,
                         error *err) {
    for (uint32_t row = p->first_computed_row; row < p->row_count; row += most_request_rows(x)) {
        if (!begin_rows(x, batch, call, p, row, err) || !end_rows(x, call, p, row, err)) return false;
    }
    return true;
}

static int by_expert(const void *a, const void *b) {
    const wire_weighted_use *left = a, *right = b;
    return left->expert != right->expert ? (int)left->expert - (int)right->expert
                                         : (int)left->token - (int)right->token;
}

typedef struct {
    wire_weighted_use *uses;
    uint32_t use_count, token_count;
    float *sums; /* on the device, where the next request's go */
} summing;

/* Moves the input of a token with absent experts forward, and makes the merge take its sum once, in place of them. */
static void add_token(experts *x, const experts_call *call, const prefill_layer *p, summing *u, uint32_t token,
                      const float *input) {
    size_t width = x->catalog->width;
    const uint8_t **cached = x->pinned.tables.cached + (size_t)call->layer * x->catalog->expert_count;
    uint32_t first_use = u->use_count;
    for (uint32_t use = token * call->top_k; use < (token + 1) * call->top_k; use++) {
        if (cached[x->pinned.prefill_ids[use]]) continue;
        float *weight = &x->pinned.prefill_weights[use];
        u->uses[u->use_count++] = (wire_weighted_use){x->pinned.prefill_ids[use], u->token_count, *weight};
        *weight = u->use_count == first_use + 1 ? 1 : 0;
        p->host.use_outputs[use] = u->sums + u->token_count * width;
    }
    if (u->use_count > first_use)
        memmove(x->pinned.request_inputs + u->token_count++ * width, input, width * sizeof(float));
}

static bool sum_tokens(experts *x, const experts_call *call, const prefill_layer *p, summing *u, uint32_t first,
                       uint32_t count, error *err) {
    remote *daemon = fleet_requests(x->daemons, call->layer);
    size_t width = x->catalog->width;
    copy_rows(x, x->pinned.request_inputs, call->in.values + first * width, count);
    if (!x->backend->finish(x->backend, QUEUE_COPY, err)) return false;
    u->use_count = u->token_count = 0;
    for (uint32_t i = 0; i < count; i++) add_token(x, call, p, u, first + i, x->pinned.request_inputs + i * width);
    if (!u->use_count) return true;

    qsort(u->uses, u->use_count, sizeof *u->uses, by_expert);
    if (!remote_begin_sums(daemon, call->layer, x->config.acts[call->layer], u->uses, u->use_count,
                           x->pinned.request_inputs, u->token_count, err) ||
        !remote_end_sums(daemon, x->pinned.reply_rows, err)) {
        return false;
    }
    copy_rows(x, u->sums, x->pinned.reply_rows, u->token_count);
    u->sums += u->token_count * width;
    return true;
}

static bool compute_sums(experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p,
                         error *err) {
    backend *b = x->backend;
    size_t use_count = (size_t)batch->token_count * call->top_k;
    uint32_t most = MIN(request_row_count(&x->config), wire_most_sum_tokens(x->catalog));
    summing u = {x->pinned.summed_uses, .sums = call->rows + (size_t)p->first_computed_row * x->catalog->width};
    b->copy(b, QUEUE_COPY, x->pinned.prefill_weights, call->weights, use_count * sizeof(float));
    for (uint32_t first = 0; first < batch->token_count; first += most) {
        if (!sum_tokens(x, call, p, &u, first, MIN(batch->token_count - first, most), err)) return false;
    }
    b->copy(b, QUEUE_COPY, call->weights, x->pinned.prefill_weights, use_count * sizeof(float));
    b->copy(b, QUEUE_COPY, p->device.use_outputs, p->host.use_outputs, use_count * sizeof(float *));
    return true;
}

bool compute_absent(experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p, error *err) {
    bool sums = batch->token_count > MOST_STEP_TOKENS && !fleet_is_local(x->daemons, call->layer);
    fetcher_give_way(x->fetcher, true);
    bool ok = sums ? compute_sums(x, batch, call, p, err) : compute_rows(x, batch, call, p, err);
    fetcher_give_way(x->fetcher, false);
    return ok;
}
