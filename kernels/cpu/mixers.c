/* Attention and DeltaNet, cut into tasks by head, and the choice of blocks, by token. */
#include "cpu/kernels.h"

typedef struct {
    const op_batch *batch;
    const vector_kernels *kernels;
    const attention_layer *layer;
    float *out, *q;
    const float *k, *v;
    uint32_t heads_together;
} attention_work;

static void prepare_task(const void *argument, uint32_t token) {
    const attention_work *w = argument;
    ref_prepare_attention(w->batch, w->layer, token, w->q, w->k, w->v);
}

static void attend_task(const void *argument, uint32_t index) {
    const attention_work *w = argument;
    const attention_layer *l = w->layer;
    uint32_t token = index % w->batch->token_count, head = index / w->batch->token_count * w->heads_together;
    size_t at = ((size_t)token * l->head_count + head) * l->head_width;
    w->kernels->attend(l, w->out + at, w->q + at * (l->is_gated ? 2 : 1), w->heads_together,
                       head / (l->head_count / l->kv_head_count), token, w->batch->positions[token]);
}

/* As many as can share one reading of the keys, while every thread still has a task. */
static uint32_t heads_together(const op_batch *batch, const attention_layer *l, uint32_t thread_count) {
    uint32_t group = l->head_count / l->kv_head_count, count = MIN(group, MOST_HEADS_TOGETHER);
    while (count > 1 && (group % count || batch->token_count * (l->head_count / count) < thread_count)) count--;
    return count;
}

void vector_attention(const op_batch *batch, activation out, const attention_layer *l, float *q, const float *k,
                      const float *v) {
    const cpu_context *c = batch->context;
    attention_work work = {batch, c->kernels, l, out.values,
                           q,     k,          v, heads_together(batch, l, thread_pool_size(c->workers))};
    thread_pool_run(c->workers, prepare_task, &work, batch->token_count);
    thread_pool_run(c->workers, attend_task, &work, batch->token_count * (l->head_count / work.heads_together));
    cpu_pack(batch, out);
}

typedef struct {
    const op_batch *batch;
    block_scorer *score;
    const block_choice *out;
    const index_layer *layer;
    float *q;
} choice_work;

static void list_task(const void *argument, uint32_t token) {
    const choice_work *w = argument;
    ref_list_blocks(w->batch, w->out, w->layer, token, w->q, w->score);
}

void vector_choose_blocks(const op_batch *batch, const block_choice *out, const index_layer *l, float *q,
                          const float *k) {
    const cpu_context *c = batch->context;
    ref_pool_keys(batch, out->block_tokens, l, k);
    thread_pool_run(c->workers, list_task, &(choice_work){batch, c->kernels->score_block, out, l, q},
                    batch->token_count);
}

typedef struct {
    const op_batch *batch;
    const vector_kernels *kernels;
    const deltanet_layer *layer;
    const deltanet_inputs *in;
    float *out;
} deltanet_work;

static void convolve_task(const void *argument, uint32_t head) {
    const deltanet_work *w = argument;
    w->kernels->convolve(w->batch, w->layer, w->in->qkv, head);
}

static void recur_task(const void *argument, uint32_t head) {
    const deltanet_work *w = argument;
    w->kernels->recur(w->batch, w->layer, w->in, w->out, head);
}

void vector_deltanet(const op_batch *batch, activation out, const deltanet_layer *l, const deltanet_inputs *in) {
    const cpu_context *c = batch->context;
    deltanet_work work = {batch, c->kernels, l, in, out.values};
    thread_pool_run(c->workers, convolve_task, &work, 2 * l->key_head_count + l->value_head_count);
    thread_pool_run(c->workers, recur_task, &work, l->value_head_count);
    cpu_pack(batch, out);
}
