/* The daemon runs a ubatch's absent experts. It returns a row for each use, which keeps every bit; or over a network,
 * for a ubatch longer than a decode step, one weighted sum for each token, which rounds differently and is a fraction
 * of the traffic. */
#include "experts/prefill/internal.h"

#include <stdlib.h>
#include <string.h>

static size_t row_width(const prefill *p) {
    return p->parts.config->catalog->width;
}

static void copy_rows(const prefill *p, float *to, const float *from, size_t count) {
    p->parts.backend->copy(p->parts.backend, QUEUE_COPY, to, from, count * row_width(p) * sizeof(float));
}

/* ---- A row for each use. */

uint32_t most_request_rows(const prefill *p) {
    return MIN(request_row_count(p->parts.config), WIRE_MOST_USES);
}

static uint32_t rows_in_request(const prefill *p, const ubatch_layer *u, uint32_t first_row) {
    return MIN(u->row_count - first_row, most_request_rows(p));
}

/* A ubatch whose inputs fit a request sends them all. Otherwise each use takes its own, so that a request can hold an
 * expert's uses from all over the ubatch. */
bool begin_computing_rows(prefill *p, const ubatch_layer *u, uint32_t first_row, error *err) {
    backend *b = p->parts.backend;
    const float *values = u->call->in.values;
    float *inputs = source_inputs(p->parts.source);
    uint32_t count = rows_in_request(p, u, first_row), token_count = u->batch->token_count;
    bool sends_all = token_count <= most_request_rows(p);
    if (sends_all && first_row == u->first_computed_row) copy_rows(p, inputs, values, token_count);

    wire_compute request = {
        .layer = u->call->layer, .token_count = sends_all ? token_count : count, .use_count = count};
    const uint32_t *expert = u->computed;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t row = first_row + i, token = u->host.row_tokens[row];
        while (row >= u->first_rows[*expert] + u->use_counts[*expert]) expert++;
        request.uses[i] = (wire_use){.expert = *expert, .token = sends_all ? token : i};
        if (!sends_all) copy_rows(p, inputs + i * row_width(p), values + token * row_width(p), 1);
    }
    return b->finish(b, QUEUE_COPY, err) && source_begin_compute(p->parts.source, &request, err);
}

bool end_computing_rows(prefill *p, const ubatch_layer *u, uint32_t first_row, error *err) {
    if (!source_end_compute(p->parts.source, err)) return false;
    float *to = u->call->rows + first_row * row_width(p);
    copy_rows(p, to, source_outputs(p->parts.source), rows_in_request(p, u, first_row));
    return true;
}

static bool compute_rows(prefill *p, const ubatch_layer *u, error *err) {
    for (uint32_t row = u->first_computed_row; row < u->row_count; row += most_request_rows(p)) {
        if (!begin_computing_rows(p, u, row, err) || !end_computing_rows(p, u, row, err)) return false;
    }
    return true;
}

/* ---- A sum for each token. */

typedef struct {
    wire_weighted_use *uses;
    uint32_t use_count, token_count;
    float *sums; /* where the results go on the device */
} sums_request;

static int by_expert(const void *a, const void *b) {
    const wire_weighted_use *left = a, *right = b;
    if (left->expert != right->expert) return (int)left->expert - (int)right->expert;
    return (int)left->token - (int)right->token;
}

/* Adds a token that has absent experts to the request, and moves its input forward to join the others'. The merge then
 * takes the token's sum once, with weight 1, in place of those experts' outputs. */
static void add_token(prefill *p, const ubatch_layer *u, sums_request *request, uint32_t token, const float *input) {
    const prefill_memory *memory = &p->parts.memory;
    const uint8_t *const *cached = slots_cached(p->parts.slots, u->call->layer);
    size_t offset = request->token_count * row_width(p);
    bool is_added = false;
    for (uint32_t use = token * u->call->top_k; use < (token + 1) * u->call->top_k; use++) {
        if (cached[memory->ids[use]]) continue;
        request->uses[request->use_count++] = (wire_weighted_use){
            .expert = memory->ids[use],
            .token = request->token_count,
            .weight = memory->weights[use],
        };
        memory->weights[use] = is_added ? 0 : 1;
        u->host.use_outputs[use] = request->sums + offset;
        is_added = true;
    }
    if (!is_added) return;
    memmove(source_inputs(p->parts.source) + offset, input, row_width(p) * sizeof(float));
    request->token_count++;
}

static bool sum_tokens(prefill *p, const ubatch_layer *u, sums_request *request, uint32_t first, uint32_t count,
                       error *err) {
    backend *b = p->parts.backend;
    source *daemons = p->parts.source;
    float *inputs = source_inputs(daemons);
    copy_rows(p, inputs, u->call->in.values + first * row_width(p), count);
    if (!b->finish(b, QUEUE_COPY, err)) return false;
    for (uint32_t i = 0; i < count; i++) add_token(p, u, request, first + i, inputs + i * row_width(p));
    if (!request->use_count) return true;

    qsort(request->uses, request->use_count, sizeof *request->uses, by_expert);
    if (!source_compute_sums(daemons, u->call->layer, request->uses, request->use_count, request->token_count, err))
        return false;
    copy_rows(p, request->sums, source_outputs(daemons), request->token_count);
    return true;
}

static bool compute_sums(prefill *p, const ubatch_layer *u, error *err) {
    backend *b = p->parts.backend;
    const prefill_memory *memory = &p->parts.memory;
    uint32_t token_count = u->batch->token_count;
    uint32_t most_tokens = MIN(request_row_count(p->parts.config), wire_most_sum_tokens(u->call->catalog));
    size_t use_count = (size_t)token_count * u->call->top_k;
    float *sums = u->call->rows + u->first_computed_row * row_width(p);

    b->copy(b, QUEUE_COPY, memory->weights, u->call->weights, use_count * sizeof(float));
    for (uint32_t first = 0; first < token_count; first += most_tokens) {
        sums_request request = {.uses = memory->summed_uses, .sums = sums};
        if (!sum_tokens(p, u, &request, first, MIN(token_count - first, most_tokens), err)) return false;
        sums += request.token_count * row_width(p);
    }
    b->copy(b, QUEUE_COPY, u->call->weights, memory->weights, use_count * sizeof(float));
    b->copy(b, QUEUE_COPY, u->device.use_outputs, u->host.use_outputs, use_count * sizeof(float *));
    return true;
}

bool compute_all_rows(prefill *p, const ubatch_layer *u, error *err) {
    bool takes_sums = u->batch->token_count > MOST_STEP_TOKENS && !source_is_local(p->parts.source, u->call->layer);
    return takes_sums ? compute_sums(p, u, err) : compute_rows(p, u, err);
}
