/* An op table that calls the back end's own, and charges each op's time and bytes to a part of the step. */
#include "backend/profile/profile.h"

#include <stdlib.h>

struct profile {
    ops table; /* first, so that a step's or the back end's `ops` leads here */
    backend *b, plain;
    ledger *on_device, *on_host;
    bool is_running, is_capturing, owes_small_ops;
};

static profile *profile_of(const ops *table) {
    return (profile *)table;
}

static void note(profile *p, uint32_t *halt, charge c) {
    step s = {p->plain.ops, p->b->context, 1, .halt = halt};
    if (p->is_running || p->is_capturing) p->b->charge(p->b, &s, p->on_device, &c);
}

/* Outside a graph, the device may have stood idle while the host worked. Within one, small ops that follow one another
 * are charged together, so that they still run as one kernel. */
static void begin_part(profile *p, step_part next) {
    if (!p->is_capturing) note(p, NULL, (charge){PART_GAPS});
    if (p->owes_small_ops && next != PART_SMALL) note(p, NULL, (charge){PART_SMALL});
    p->owes_small_ops = p->is_capturing && next == PART_SMALL;
}

#define CHARGED(op, cost, parameters, ...)                                                                             \
    static void charged_##op parameters {                                                                              \
        profile *p = profile_of(s->ops);                                                                               \
        charge c = cost;                                                                                               \
        begin_part(p, c.to);                                                                                           \
        p->plain.ops->op(s, __VA_ARGS__);                                                                              \
        if (!p->owes_small_ops) note(p, s->halt, c);                                                                   \
    }
#define SMALL(op, parameters, ...) CHARGED(op, (charge){PART_SMALL}, parameters, __VA_ARGS__)

static charge cost_of_products(const product *products, uint32_t count) {
    charge c = {PART_DENSE};
    for (const product *p = products; p < products + count; p++)
        c.bytes += p->weights.rows * block_format_bytes(p->weights.format, p->weights.columns);
    return c;
}

static charge cost_of_attention(const step *s, const attention_layer *l) {
    uint32_t width = l->kv_head_count * l->head_width;
    uint64_t key_bytes = block_format_bytes(l->kv.key_format, width) + block_format_bytes(l->kv.value_format, width);
    return (charge){PART_ATTENTION, 0, NULL, (uint32_t)key_bytes, l->window, s->token_count, l->choice, s->places};
}

static charge cost_of_index(const step *s, const block_choice *choice, const index_layer *l) {
    uint64_t key_bytes = block_format_bytes(FORMAT_F16, l->heads.head_width) / choice->block_tokens;
    return (charge){PART_ATTENTION, 0, NULL, (uint32_t)key_bytes, 0, s->token_count, .places = s->places};
}

/* The state is read and written. */
static charge cost_of_deltanet(const step *s, const deltanet_layer *l) {
    return (charge){PART_ATTENTION,
                    2 * sizeof(float) * s->token_count * l->value_head_count * l->head_width * l->head_width};
}

// clang-format off
CHARGED(multiply, cost_of_products(products, count),
        (const step *s, const product *products, uint32_t count, activation in), products, count, in)
CHARGED(attention, cost_of_attention(s, l),
        (const step *s, activation out, const attention_layer *l, float *q, const float *k, const float *v),
        out, l, q, k, v)
CHARGED(choose_blocks, cost_of_index(s, out, l),
        (const step *s, const block_choice *out, const index_layer *l, float *q, const float *k), out, l, q, k)
CHARGED(deltanet, cost_of_deltanet(s, l),
        (const step *s, activation out, const deltanet_layer *l, const deltanet_inputs *in), out, l, in)
CHARGED(expert_ffn, ((charge){PART_HITS, a->layout->bytes, a->job_count}), (const step *s, const expert_ffn_args *a), a)
CHARGED(await_reply, (charge){PART_DAEMON},
        (const step *s, const dispatch_state *state, const mailbox *box, uint32_t layer), state, box, layer)
CHARGED(copy_experts, (charge){PART_COPIES},
        (const step *s, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes, uint32_t layer),
        on, state, list, bytes, layer)

SMALL(look_up, (const step *s, float *out, const matrix *m, const uint32_t *ids, float scale), out, m, ids, scale)
SMALL(norm, (const step *s, activation out, const float *in, const float *weight, float e), out, in, weight, e)
SMALL(add_norm, (const step *s, const add_norm_args *a), a)
SMALL(gate, (const step *s, activation out, nonlinearity kind, const float *gate, const float *up, uint32_t stride),
      out, kind, gate, up, stride)
SMALL(norm_streams, (const step *s, activation out, const streams_args *a), out, a)
SMALL(mix_streams, (const step *s, activation out, const float *in, const float *gates, uint32_t n), out, in, gates, n)
SMALL(add_ngrams, (const step *s, float *streams, const ngram_layer *l, const ngram_inputs *in), streams, l, in)
SMALL(route, (const step *s, const route_args *a), a)
SMALL(dispatch, (const step *s, const dispatch_args *a), a)
SMALL(guess, (const step *s, const dispatch_args *a), a)
SMALL(merge, (const step *s, const merge_args *a), a)
SMALL(soft_cap, (const step *s, float *logits, uint32_t vocabulary, float cap), logits, vocabulary, cap)
SMALL(select, (const step *s, candidate *out, const float *logits, uint32_t vocabulary, const adjustment_list *lists),
      out, logits, vocabulary, lists)
// clang-format on

/* Copies beside the arithmetic cost only the wait for them, which `order` charges. */
static void copy_experts(const step *s, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes,
                         uint32_t layer) {
    const backend *plain = &profile_of(s->ops)->plain;
    bool is_beside = plain->is_gpu && on != QUEUE_MAIN;
    (is_beside ? plain->ops->copy_experts : charged_copy_experts)(s, on, state, list, bytes, layer);
}

static void order(backend *b, queue later, queue earlier) {
    profile *p = profile_of(b->ops);
    if (later == QUEUE_MAIN) begin_part(p, PART_COPIES);
    p->plain.order(b, later, earlier);
    if (later == QUEUE_MAIN) note(p, NULL, (charge){PART_COPIES});
}

static void begin_capture(backend *b) {
    profile *p = profile_of(b->ops);
    p->plain.begin_capture(b);
    p->is_capturing = true;
    note(p, NULL, (charge){PART_GAPS});
}

static backend_graph *end_capture(backend *b, error *err) {
    profile *p = profile_of(b->ops);
    begin_part(p, PART_GAPS);
    p->is_capturing = false;
    return p->plain.end_capture(b, err);
}

profile *profile_create(backend *b, error *err) {
    profile *p = alloc_zeroed(sizeof *p, err);
    if (!p || !(p->on_device = b->allocate(b, sizeof(ledger), err)) ||
        !(p->on_host = b->allocate_pinned(b, sizeof(ledger), err))) {
        free(p);
        return NULL;
    }
    p->b = b;
    p->plain = *b;
    p->table = *b->ops;
    // clang-format off
#define WRAP(op) p->table.op = charged_##op
    WRAP(multiply); WRAP(attention); WRAP(choose_blocks); WRAP(deltanet); WRAP(expert_ffn); WRAP(look_up); WRAP(norm);
    WRAP(add_norm); WRAP(gate); WRAP(norm_streams); WRAP(mix_streams); WRAP(add_ngrams); WRAP(route); WRAP(dispatch);
    WRAP(guess); WRAP(merge); WRAP(soft_cap); WRAP(select);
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

/* The first charge only sets the clock. */
bool profile_start(profile *p, error *err) {
    p->is_running = true;
    begin_part(p, PART_GAPS);
    *p->on_host = (ledger){0};
    p->b->copy(p->b, QUEUE_MAIN, p->on_device->accounts, p->on_host->accounts, sizeof p->on_host->accounts);
    return p->b->finish(p->b, QUEUE_MAIN, err);
}

bool profile_stop(profile *p, ledger *out, error *err) {
    begin_part(p, PART_GAPS);
    p->is_running = false;
    p->b->copy(p->b, QUEUE_MAIN, p->on_host, p->on_device, sizeof(ledger));
    if (!p->b->finish(p->b, QUEUE_MAIN, err)) return false;
    *out = *p->on_host;
    return true;
}
