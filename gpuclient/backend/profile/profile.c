/* An op table that calls the back end's own, and adds each op's time and bytes to its category. */
#include "backend/profile/profile.h"

#include "ops/runs.h"

#include <stdlib.h>

struct profile {
    ops table; /* first, so that a batch's or the back end's `ops` leads here */
    backend *b, plain;
    profile_totals *on_device, *on_host;
    bool is_running, is_capturing, owes_small_ops;
};

static profile *profile_of(const ops *table) {
    return (profile *)table;
}

static void note(profile *p, uint32_t *halt, profile_sample sample) {
    op_batch batch = {.ops = p->plain.ops, .context = p->b->context, .token_count = 1, .halt = halt};
    if (p->is_running || p->is_capturing) p->b->profile_sample(p->b, &batch, p->on_device, &sample);
}

/* Outside a graph, the device may have stood idle while the host worked. Within one, small ops that follow one another
 * are timed together, so that they still run as one kernel. */
static void begin_category(profile *p, profile_category next) {
    if (!p->is_capturing) note(p, NULL, (profile_sample){.to = TIME_GAPS});
    if (p->owes_small_ops && next != TIME_SMALL) note(p, NULL, (profile_sample){.to = TIME_SMALL});
    p->owes_small_ops = p->is_capturing && next == TIME_SMALL;
}

static profile_sample cost_of_multiply(const op_batch *batch, const multiply_args *a) {
    (void)batch;
    profile_sample sample = {.to = TIME_DENSE};
    for (const product *p = a->products; p < a->products + a->count; p++) {
        sample.bytes += p->weights.rows * block_format_bytes(p->weights.format, p->weights.columns);
    }
    return sample;
}

static profile_sample cost_of_attention(const op_batch *batch, const attention_args *a) {
    const attention_layer *l = a->layer;
    uint32_t width = l->kv_head_count * l->head_width;
    uint64_t key_bytes = block_format_bytes(l->kv.key_format, width) + block_format_bytes(l->kv.value_format, width);
    return (profile_sample){.to = TIME_ATTENTION,
                            .key_bytes = (uint32_t)key_bytes,
                            .window = l->window,
                            .token_count = batch->token_count,
                            .choice = l->choice,
                            .positions = batch->positions};
}

static profile_sample cost_of_multiply_heads(const op_batch *batch, const multiply_heads_args *a) {
    return cost_of_multiply(batch, &(multiply_args){.products = &(product){.weights = a->weights}, .count = 1});
}

static profile_sample cost_of_latent_attention(const op_batch *batch, const latent_attention_args *a) {
    const attention_layer *l = a->layer;
    return (profile_sample){.to = TIME_ATTENTION,
                            .key_bytes = (uint32_t)block_format_bytes(l->kv.key_format, latent_row_width(l)),
                            .token_count = batch->token_count,
                            .positions = batch->positions};
}

static profile_sample cost_of_choose_blocks(const op_batch *batch, const choose_blocks_args *a) {
    uint64_t key_bytes = block_format_bytes(FORMAT_F16, a->layer->heads.head_width) / a->out.block_tokens;
    return (profile_sample){.to = TIME_ATTENTION,
                            .key_bytes = (uint32_t)key_bytes,
                            .token_count = batch->token_count,
                            .positions = batch->positions};
}

/* The state is read and written. */
static profile_sample cost_of_deltanet(const op_batch *batch, const deltanet_args *a) {
    uint64_t state_bytes = sizeof(float) * a->layer->value_head_count * a->layer->head_width * a->layer->head_width;
    return (profile_sample){.to = TIME_ATTENTION, .bytes = 2 * state_bytes * batch->token_count};
}

static profile_sample cost_of_expert_ffn(const op_batch *batch, const expert_ffn_args *a) {
    (void)batch;
    return (profile_sample){.to = TIME_HITS, .bytes = a->layout->bytes, .times = a->job_count};
}

static profile_sample cost_of_await_reply(const op_batch *batch, const await_reply_args *a) {
    (void)batch, (void)a;
    return (profile_sample){.to = TIME_DAEMON};
}

static profile_sample cost_of_copy_experts(const op_batch *batch, const copy_experts_args *a) {
    (void)batch, (void)a;
    return (profile_sample){.to = TIME_COPIES};
}

static profile_sample cost_of_a_small_op(const op_batch *batch, const void *args) {
    (void)batch, (void)args;
    return (profile_sample){.to = TIME_SMALL};
}

// clang-format off
#define COST_OF(args) _Generic(args,                                                                                   \
    const multiply_args *: cost_of_multiply,                                                                           \
    const attention_args *: cost_of_attention,                                                                         \
    const multiply_heads_args *: cost_of_multiply_heads,                                                               \
    const latent_attention_args *: cost_of_latent_attention,                                                           \
    const choose_blocks_args *: cost_of_choose_blocks,                                                                 \
    const deltanet_args *: cost_of_deltanet,                                                                           \
    const expert_ffn_args *: cost_of_expert_ffn,                                                                       \
    const await_reply_args *: cost_of_await_reply,                                                                     \
    const copy_experts_args *: cost_of_copy_experts,                                                                   \
    default: cost_of_a_small_op)
// clang-format on

#define DEFINE_PROFILED(name)                                                                                          \
    static OP_SIGNATURE(profiled_##name, name) {                                                                       \
        profile *p = profile_of(batch->ops);                                                                           \
        profile_sample cost = COST_OF(a)(batch, a);                                                                    \
        begin_category(p, cost.to);                                                                                    \
        p->plain.ops->name(batch, a);                                                                                  \
        if (!p->owes_small_ops) note(p, batch->halt, cost);                                                            \
    }
EACH_OP(DEFINE_PROFILED)

/* Copies beside the arithmetic cost only the wait for them, which `order` counts. */
static void copy_experts(const op_batch *batch, const copy_experts_args *a) {
    const backend *plain = &profile_of(batch->ops)->plain;
    if (plain->is_gpu && a->on != QUEUE_MAIN) {
        plain->ops->copy_experts(batch, a);
    } else {
        profiled_copy_experts(batch, a);
    }
}

/* The copies and the products that would share the jobs' launches run apart, so that each has its own time. */
static void expert_ffn(const op_batch *batch, const expert_ffn_args *a) {
    copy_experts_args copies = {
        .on = QUEUE_MAIN, .state = a->copying, .list = COPIES_DEMANDED, .bytes = a->layout->bytes, .layer = UINT32_MAX};
    if (a->copying) profiled_copy_experts(batch, &copies);
    expert_ffn_args jobs = *a;
    jobs.copying = NULL;
    jobs.beside = NULL;
    profiled_expert_ffn(batch, &jobs);
    if (a->beside) profiled_multiply(batch, a->beside);
}

static void order(backend *b, queue later, queue earlier) {
    profile *p = profile_of(b->ops);
    if (later == QUEUE_MAIN) begin_category(p, TIME_COPIES);
    p->plain.order(b, later, earlier);
    if (later == QUEUE_MAIN) note(p, NULL, (profile_sample){.to = TIME_COPIES});
}

static void begin_capture(backend *b) {
    profile *p = profile_of(b->ops);
    p->plain.begin_capture(b);
    p->is_capturing = true;
    note(p, NULL, (profile_sample){.to = TIME_GAPS});
}

static backend_graph *end_capture(backend *b, error *err) {
    profile *p = profile_of(b->ops);
    begin_category(p, TIME_GAPS);
    p->is_capturing = false;
    return p->plain.end_capture(b, err);
}

profile *profile_create(backend *b, error *err) {
    profile *p = alloc_zeroed(sizeof *p, err);
    if (!p) return NULL;
    p->on_device = b->allocate(b, sizeof(profile_totals), err);
    if (p->on_device) p->on_host = b->allocate_pinned(b, sizeof(profile_totals), err);
    if (!p->on_host) {
        free(p);
        return NULL;
    }
    p->b = b;
    p->plain = *b;
#define TABLE_ENTRY(name) .name = profiled_##name,
    p->table = (ops){EACH_OP(TABLE_ENTRY)};
    p->table.copy_experts = copy_experts;
    p->table.expert_ffn = expert_ffn;
    b->ops = &p->table;
    if (!b->is_gpu) return p;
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
    begin_category(p, TIME_GAPS);
    *p->on_host = (profile_totals){0};
    p->b->copy(p->b, QUEUE_MAIN, p->on_device->buckets, p->on_host->buckets, sizeof p->on_host->buckets);
    return p->b->finish(p->b, QUEUE_MAIN, err);
}

bool profile_stop(profile *p, profile_totals *out, error *err) {
    begin_category(p, TIME_GAPS);
    p->is_running = false;
    p->b->copy(p->b, QUEUE_MAIN, p->on_host, p->on_device, sizeof(profile_totals));
    if (!p->b->finish(p->b, QUEUE_MAIN, err)) return false;
    *out = *p->on_host;
    return true;
}
