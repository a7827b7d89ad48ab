/* Llama, Mixtral and their kin; Granite, which adds four scales; and Qwen3, which norms each head of q and k. */
#include "model/blocks/blocks.h"

typedef struct {
    float residual_scale, attention_scale;
    plain_layer layers[MOST_LAYERS];
} llama;

static float granite_scale(loader *l, const char *key, float usual) {
    return architecture_is(l, "granite") || architecture_is(l, "granitemoe") ? key_real(l, key, usual) : usual;
}

static void load_model(loader *l, void *weights) {
    llama *w = weights;
    w->residual_scale = granite_scale(l, "residual_scale", 1);
    w->attention_scale = granite_scale(l, "attention.scale", 0);
    load_ends(l, granite_scale(l, "embedding_scale", 1), 1 / granite_scale(l, "logit_scale", 1), 0);
}

static void load_layer(loader *l, void *weights, uint32_t index) {
    llama *w = weights;
    bool is_qwen = architecture_is(l, "qwen3") || architecture_is(l, "qwen3moe");
    attention_style style = {
        .scale = w->attention_scale, .has_head_norms = is_qwen, .rope_pairs_are_adjacent = !is_qwen};
    experts_style ffn = {.width_key = is_qwen ? "expert_feed_forward_length" : "feed_forward_length"};
    w->layers[index] = load_plain_layer(l, style, "ffn_norm.weight", ffn);
}

static void run_layer(pass *p, const void *weights) {
    const llama *w = weights;
    const plain_layer *layer = &w->layers[p->layer];
    destination stream = {.out = p->stream, .residual_scale = w->residual_scale};
    run_attention(p, &layer->attention, begin_block(p, layer->attention_norm), stream);
    run_feed_forward(p, &layer->ffn, begin_block(p, layer->ffn_norm), stream);
}

const architecture llama_architecture = {
    .names = {"llama", "granite", "granitemoe", "qwen3", "qwen3moe"},
    .weights_bytes = sizeof(llama),
    .load_model = load_model,
    .load_layer = load_layer,
    .run_layer = run_layer,
};
