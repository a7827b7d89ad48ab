#include "ops/scratch.h"

/* Most ops need no scratch, and so look at none of their arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

static op_needs *need(const op_batch *batch, uint32_t op_bit, uint32_t kernel_count, uint64_t scratch_bytes) {
    op_needs *needs = batch->context;
    needs->op_mask |= op_bit;
    needs->kernel_count += kernel_count;
    needs->scratch_bytes = MAX(needs->scratch_bytes, scratch_bytes);
    return needs;
}

static void multiply(const op_batch *batch, const product *products, uint32_t count, activation in) {
    need(batch, OP_BIT(multiply), 1, 0);
    for (uint32_t i = 0; i < count && multiplies_in_tiles(batch); i++) {
        need(batch, OP_BIT(multiply), 0, product_scratch_for(batch, &products[i].weights).bytes);
    }
}

static void attention(const op_batch *batch, activation out, const attention_layer *layer, float *q, const float *k,
                      const float *v) {
    op_needs *needs = need(batch, OP_BIT(attention), 3, attention_scratch_for(batch, layer).bytes);
    needs->head_widths |= WIDTH_BIT(layer->head_width);
    if (layer->choice.most_blocks) needs->sparse_head_widths |= WIDTH_BIT(layer->head_width);
    needs->key_format = layer->kv.key_format;
    needs->value_format = layer->kv.value_format;
}

static void deltanet(const op_batch *batch, activation out, const deltanet_layer *layer, const deltanet_inputs *in) {
    op_needs *needs = need(batch, OP_BIT(deltanet), 2, deltanet_scratch_for(batch, layer).bytes);
    needs->state_widths |= WIDTH_BIT(layer->head_width);
}

static void choose_blocks(const op_batch *batch, const block_choice *out, const index_layer *layer, float *q,
                          const float *k) {
    op_needs *needs = need(batch, OP_BIT(choose_blocks), 4, block_scores_bytes(batch, layer));
    needs->index_widths |= WIDTH_BIT(layer->heads.head_width);
}

static void select_best(const op_batch *batch, candidate *out, const float *logits, uint32_t vocabulary,
                        const adjustment_list *lists) {
    for (uint32_t count = vocabulary; count > SELECT_CHUNK; count = select_survivors(count))
        need(batch, OP_BIT(select), 1, 0);
    need(batch, OP_BIT(select), 1, select_scratch_bytes(batch, vocabulary));
}

static void look_up(const op_batch *batch, float *out, const matrix *table, const uint32_t *tokens, float scale) {
    need(batch, OP_BIT(look_up), 1, 0);
}

static void norm(const op_batch *batch, activation out, const float *in, const float *weight, float epsilon) {
    need(batch, OP_BIT(norm), 1, 0);
}

static void add_norm(const op_batch *batch, const add_norm_args *args) {
    need(batch, OP_BIT(add_norm), 1, 0);
}

static void gate(const op_batch *batch, activation out, act_fn kind, const float *gates, const float *up,
                 uint32_t up_stride) {
    need(batch, OP_BIT(gate), 1, 0);
}

static void norm_streams(const op_batch *batch, activation out, const streams_args *args) {
    need(batch, OP_BIT(norm_streams), 1, 0);
}

static void mix_streams(const op_batch *batch, activation out, const float *streams, const float *gates,
                        uint32_t count) {
    need(batch, OP_BIT(mix_streams), 1, 0);
}

static void add_ngrams(const op_batch *batch, float *streams, const ngram_layer *layer, const ngram_inputs *in) {
    need(batch, OP_BIT(add_ngrams), 2, 0);
}

static void route(const op_batch *batch, const route_args *args) {
    need(batch, OP_BIT(route), 1, 0);
}

static void place_experts(const op_batch *batch, const dispatch_args *args) {
    need(batch, OP_BIT(dispatch) | OP_BIT(predict), 1, 0);
}

static void copy_experts(const op_batch *batch, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes,
                         uint32_t layer) {
    need(batch, OP_BIT(copy_experts), 1, 0);
}

static void expert_ffn(const op_batch *batch, const expert_ffn_args *args) {
    need(batch, OP_BIT(expert_ffn), 2, 0);
}

static void await_reply(const op_batch *batch, const dispatch_state *state, const mailbox *box, uint32_t layer) {
    need(batch, OP_BIT(await_reply), 1, 0);
}

static void merge(const op_batch *batch, const merge_args *args) {
    need(batch, OP_BIT(merge), 1, 0);
}

static void soft_cap(const op_batch *batch, float *logits, uint32_t vocabulary, float cap) {
    need(batch, OP_BIT(soft_cap), 1, 0);
}

const ops sizing_ops = {
    .multiply = multiply,
    .attention = attention,
    .deltanet = deltanet,
    .choose_blocks = choose_blocks,
    .select = select_best,

    .look_up = look_up,
    .norm = norm,
    .add_norm = add_norm,
    .gate = gate,
    .norm_streams = norm_streams,
    .mix_streams = mix_streams,
    .add_ngrams = add_ngrams,
    .route = route,
    .dispatch = place_experts,
    .predict = place_experts,
    .copy_experts = copy_experts,
    .expert_ffn = expert_ffn,
    .await_reply = await_reply,
    .merge = merge,
    .soft_cap = soft_cap,
};
