#include "ops/scratch.h"

/* Most ops need no scratch, and so look at none of their arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

static op_needs *need(const step *s, uint32_t op_bit, uint32_t kernel_count, uint64_t scratch_bytes) {
    op_needs *needs = s->context;
    needs->op_mask |= op_bit;
    needs->kernel_count += kernel_count;
    needs->scratch_bytes = MAX(needs->scratch_bytes, scratch_bytes);
    return needs;
}

static void multiply(const step *s, const product *products, uint32_t count, activation in) {
    need(s, OP_BIT(multiply), 1, 0);
    for (uint32_t i = 0; i < count && multiplies_in_tiles(s); i++) {
        need(s, OP_BIT(multiply), 0, product_scratch_for(s, &products[i].weights).bytes);
    }
}

static void attention(const step *s, activation out, const attention_layer *layer, float *q, const float *k,
                      const float *v) {
    op_needs *needs = need(s, OP_BIT(attention), 3, attention_scratch_for(s, layer).bytes);
    needs->head_widths |= WIDTH_BIT(layer->head_width);
    if (layer->choice.most_blocks) needs->sparse_head_widths |= WIDTH_BIT(layer->head_width);
    needs->key_format = layer->kv.key_format;
    needs->value_format = layer->kv.value_format;
}

static void deltanet(const step *s, activation out, const deltanet_layer *layer, const deltanet_inputs *in) {
    op_needs *needs = need(s, OP_BIT(deltanet), 2, deltanet_scratch_for(s, layer).bytes);
    needs->state_widths |= WIDTH_BIT(layer->head_width);
}

static void choose_blocks(const step *s, const block_choice *out, const index_layer *layer, float *q, const float *k) {
    op_needs *needs = need(s, OP_BIT(choose_blocks), 4, block_scores_bytes(s, layer));
    needs->index_widths |= WIDTH_BIT(layer->heads.head_width);
}

static void select_best(const step *s, candidate *out, const float *logits, uint32_t vocabulary,
                        const adjustment_list *lists) {
    for (uint32_t count = vocabulary; count > SELECT_CHUNK; count = select_survivors(count))
        need(s, OP_BIT(select), 1, 0);
    need(s, OP_BIT(select), 1, select_scratch_bytes(s, vocabulary));
}

static void look_up(const step *s, float *out, const matrix *table, const uint32_t *tokens, float scale) {
    need(s, OP_BIT(look_up), 1, 0);
}

static void norm(const step *s, activation out, const float *in, const float *weight, float epsilon) {
    need(s, OP_BIT(norm), 1, 0);
}

static void add_norm(const step *s, const add_norm_args *args) {
    need(s, OP_BIT(add_norm), 1, 0);
}

static void gate(const step *s, activation out, nonlinearity kind, const float *gates, const float *up,
                 uint32_t up_stride) {
    need(s, OP_BIT(gate), 1, 0);
}

static void norm_streams(const step *s, activation out, const streams_args *args) {
    need(s, OP_BIT(norm_streams), 1, 0);
}

static void mix_streams(const step *s, activation out, const float *streams, const float *gates, uint32_t count) {
    need(s, OP_BIT(mix_streams), 1, 0);
}

static void add_ngrams(const step *s, float *streams, const ngram_layer *layer, const ngram_inputs *in) {
    need(s, OP_BIT(add_ngrams), 2, 0);
}

static void route(const step *s, const route_args *args) {
    need(s, OP_BIT(route), 1, 0);
}

static void place_experts(const step *s, const dispatch_args *args) {
    need(s, OP_BIT(dispatch) | OP_BIT(guess), 1, 0);
}

static void copy_experts(const step *s, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes,
                         uint32_t layer) {
    need(s, OP_BIT(copy_experts), 1, 0);
}

static void expert_ffn(const step *s, const expert_ffn_args *args) {
    need(s, OP_BIT(expert_ffn), 2, 0);
}

static void await_reply(const step *s, const dispatch_state *state, const mailbox *box, uint32_t layer) {
    need(s, OP_BIT(await_reply), 1, 0);
}

static void merge(const step *s, const merge_args *args) {
    need(s, OP_BIT(merge), 1, 0);
}

static void soft_cap(const step *s, float *logits, uint32_t vocabulary, float cap) {
    need(s, OP_BIT(soft_cap), 1, 0);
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
    .guess = place_experts,
    .copy_experts = copy_experts,
    .expert_ffn = expert_ffn,
    .await_reply = await_reply,
    .merge = merge,
    .soft_cap = soft_cap,
};
