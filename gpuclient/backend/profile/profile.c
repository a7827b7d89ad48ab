/* An op table that calls the back end's own, and charges each op's time and bytes to a part of the step. */
#include "backend/profile/profile.h"

#include <stdlib.h>

struct profile {
    ops table; /* first, so that a step's or the back end's `ops` leads here */
    backend *b, plain;
    profile_totals *on_device, *on_host;
    bool is_running, is_capturing, owes_small_ops;
};

static profile *profile_of(const ops *table) {
    return (profile *)table;
}

static void note(profile *p, uint32_t *halt, profile_sample c) {
    op_batch batch = {p->plain.ops, p->b->context, 1, .halt = halt};
    if (p->is_running || p->is_capturing) p->b->profile_sample(p->b, &batch, p->on_device, &c);
}

/* Outside a graph, the device may have stood idle while the host worked. Within one, small ops that follow one another
 * are charged together, so that they still run as one kernel. */
static void begin_part(profile *p, profile_category next) {
    if (!p->is_capturing) note(p, NULL, (profile_sample){TIME_GAPS});
    if (p->owes_small_ops && next != TIME_SMALL) note(p, NULL, (profile_sample){TIME_SMALL});
    p->owes_small_ops = p->is_capturing && next == TIME_SMALL;
}

#define PROFILED(op, cost, parameters, ...)                                                                            \
    static void profiled_##op parameters {                                                                             \
        profile *p = profile_of(batch->ops);                                                                           \
        profile_sample c = cost;                                                                                       \
        begin_part(p, c.to);                                                                                           \
        p->plain.ops->op(batch, __VA_ARGS__);                                                                          \
        if (!p->owes_small_ops) note(p, batch->halt, c);                                                               \
    }
#define SMALL(op, parameters, ...) PROFILED(op, (profile_sample){TIME_SMALL}, parameters, __VA_ARGS__)

static profile_sample cost_of_products(const product *products, uint32_t count) {
    profile_sample c = {TIME_DENSE};
    for (const product *p = products; p < products + count; p++)
        c.bytes += p->weights.rows * block_format_bytes(p->weights.format, p->weights.columns);
    return c;
}

static profile_sample cost_of_attention(const op_batch *batch, const attention_layer *l) {
    uint32_t width = l->kv_head_count * l->head_width;
    uint64_t key_bytes = block_format_bytes(l->kv.key_format, width) + block_format_bytes(l->kv.value_format, width);
    return (profile_sample){TIME_ATTENTION,  0, NULL, (uint32_t)key_bytes, l->window, batch->token_count, l->choice,
                            batch->positions};
}

static profile_sample cost_of_index(const op_batch *batch, const block_choice *choice, const index_layer *l) {
    uint64_t key_bytes = block_format_bytes(FORMAT_F16, l->heads.head_width) / choice->block_tokens;
    return (profile_sample){
        TIME_ATTENTION, 0, NULL, (uint32_t)key_bytes, 0, batch->token_count, .positions = batch->positions};
}

/* The state is read and written. */
static profile_sample cost_of_deltanet(const op_batch *batch, const deltanet_layer *l) {
    return (profile_sample){TIME_ATTENTION, 2 * sizeof(float) * batch->token_count * l->value_head_count *
                                                l->head_width * l->head_width};
}

// clang-format off
PROFILED(multiply, cost_of_products(products, count),
        (const op_batch *batch, const product *products, uint32_t count, activation in), products, count, in)
PROFILED(attention, cost_of_attention(batch, l),
        (const op_batch *batch, activation out, const attention_layer *l, float *q, const float *k, const float *v),
        out, l, q, k, v)
PROFILED(choose_blocks, cost_of_index(batch, out, l),
        (const op_batch *batch, const block_choice *out, const index_layer *l, float *q, const float *k), out, l, q, k)
PROFILED(deltanet, cost_of_deltanet(batch, l),
        (const op_batch *batch, activation out, const deltanet_layer *l, const deltanet_inputs *in), out, l, in)
PROFILED(expert_ffn, ((profile_sample){TIME_HITS, a->layout->bytes, a->job_count}), (const op_batch *batch, const expert_ffn_args *a), a)
PROFILED(await_reply, (profile_sample){TIME_DAEMON},
        (const op_batch *batch, const dispatch_state *state, const mailbox *box, uint32_t layer), state, box, layer)
PROFILED(copy_experts, (profile_sample){TIME_COPIES},
        (const op_batch *batch, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes, uint32_t layer),
        on, state, list, bytes, layer)

SMALL(look_up, (const op_batch *batch, float *out, const matrix *m, const uint32_t *ids, float scale), out, m, ids, scale)
SMALL(norm, (const op_batch *batch, activation out, const float *in, const float *weight, float e), out, in, weight, e)
SMALL(add_norm, (const op_batch *batch, const add_norm_args *a), a)
SMALL(gate, (const op_batch *batch, activation out, act_fn kind, const float *gate, const float *up, uint32_t stride),
      out, kind, gate, up, stride)
SMALL(norm_streams, (const op_batch *batch, activation out, const streams_args *a), out, a)
SMALL(mix_streams, (const op_batch *batch, activation out, const float *in, const float *gates, uint32_t n), out, in, gates, n)
SMALL(add_ngrams, (const op_batch *batch, float *streams, const ngram_layer *l, const ngram_inputs *in), streams, l, in)
SMALL(route, (const op_batch *batch, const route_args *a), a)
SMALL(dispatch, (const op_batch *batch, const dispatch_args *a), a)
SMALL(predict, (const op_batch *batch, const dispatch_args *a), a)
SMALL(merge, (const op_batch *batch, const merge_args *a), a)
SMALL(soft_cap, (const op_batch *batch, float *logits, uint32_t vocabulary, float cap), logits, vocabulary, cap)
SMALL(select, (const op_batch *batch, candidate *out, const float *logits, uint32_t vocabulary, const adjustment_list *lists),
      out, logits, vocabulary, lists)
// clang-format on

/* Copies beside the arithmetic cost only the wait for them, which `order` charges. */
static void copy_experts(const op_batch *batch, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes,
                         uint32_t layer) {
    const backend *plain = &profile_of(batch->ops)->plain;
    bool is_beside = plain->is_gpu && on != QUEUE_MAIN;
    (is_beside ? plain->ops->copy_experts : profiled_copy_experts)(batch, on, state, list, bytes, layer);
}

static void order(backend *b, queue later, queue earlier) {
    profile *p = profile_of(b->ops);
    if (later == QUEUE_MAIN) begin_part(p, TIME_COPIES);
    p->plain.order(b, later, earlier);
    if (later == QUEUE_MAIN) note(p, NULL, (profile_sample){TIME_COPIES});
}

static void begin_capture(backend *b) {
    profile *p = profile_of(b->ops);
    p->plain.begin_capture(b);
    p->is_capturing = true;
    note(p, NULL, (profile_sample){TIME_GAPS});
}

static backend_graph *end_capture(backend *b, error *err) {
    profile *p = profile_of(b->ops);
    begin_part(p, TIME_GAPS);
    p->is_capturing = false;
    return p->plain.end_capture(b, err);
}

profile *profile_create(backend *b, error *err) {
    profile *p = alloc_zeroed(sizeof *p, err);
    if (!p || !(p->on_device = b->allocate(b, sizeof(profile_totals), err)) ||
        !(p->on_host = b->allocate_pinned(b, sizeof(profile_totals), err))) {
        free(p);
        return NULL;
    }
    p->b = b;
    p->plain = *b;
    p->table = *b->ops;
    // clang-format off
#define WRAP(op) p->table.op = profiled_##op
    WRAP(multiply); WRAP(attention); WRAP(choose_blocks); WRAP(deltanet); WRAP(expert_ffn); WRAP(look_up); WRAP(norm);
    WRAP(add_norm); WRAP(gate); WRAP(norm_streams); WRAP(mix_streams); WRAP(add_ngrams); WRAP(route); WRAP(dispatch);
    WRAP(predict); WRAP(merge); WRAP(soft_cap); WRAP(select);
    // clang-format on
    p->table.copy_experts = copy_experts;
    b->ops = &p->table;
    if (!b->is_gpu) return p;
    WRAP(await_reply);
    b->order = order;
    b->begin_capture = begin_capture;
    b->end_capture = end_capture;
    return p;
}

void profile_destroy(profile *p) {
    free(p);
}

/* The first sample only sets the clock. */
bool profile_start(profile *p, error *err) {
    p->is_running = true;
    begin_part(p, TIME_GAPS);
    *p->on_host = (profile_totals){0};
    p->b->copy(p->b, QUEUE_MAIN, p->on_device->buckets, p->on_host->buckets, sizeof p->on_host->buckets);
    return p->b->finish(p->b, QUEUE_MAIN, err);
}

bool profile_stop(profile *p, profile_totals *out, error *err) {
    begin_part(p, TIME_GAPS);
    p->is_running = false;
    p->b->copy(p->b, QUEUE_MAIN, p->on_host, p->on_device, sizeof(profile_totals));
    if (!p->b->finish(p->b, QUEUE_MAIN, err)) return false;
    *out = *p->on_host;
    return true;
}
