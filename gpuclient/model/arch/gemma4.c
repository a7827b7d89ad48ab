/* Gemma 4: sliding and global attention, a norm after every branch, and as options routed experts beside the dense
 * block (26B-A4B), or an embedding for each layer and layers that share KV (E2B, E4B). */
#include "model/blocks/blocks.h"

#include <math.h>

static const act_fn gelu = {.kind = ACT_GELU};

typedef struct {
    const float *attention_norm, *after_attention_norm, *ffn_norm, *after_ffn_norm;
    attention_block attention;
    ffn_block ffn;

    bool is_routed;
    const float *router_norm, *experts_norm, *after_dense_norm, *after_experts_norm;

    linear input_gate, input_projection;
    const float *after_input_norm;
    float output_scale;
} gemma4_layer;

typedef struct {
    uint32_t width, layer_count, input_width; /* each layer's own input is input_width wide, or 0 */
    uint32_t first_sharing_layer;
    linear inputs;
    const float *inputs_norm;
    gemma4_layer layers[MOST_LAYERS];
} gemma4;

static void load_model(loader *l, void *weights) {
    gemma4 *w = weights;
    w->width = stream_width(l);
    w->layer_count = layer_count(l);
    w->first_sharing_layer =
        w->layer_count - key_count(l, "attention.shared_kv_layers", 0, 0, MAX(w->layer_count, 2) - 2);
    w->input_width = key_count(l, "embedding_length_per_layer_input", 0, 0, MOST_WIDTH / w->layer_count);
    load_ends(l, sqrtf((float)w->width), 1, key_real(l, "final_logit_softcapping", 0));
    if (!w->input_width) return;
    load_extra_table(l, "per_layer_token_embd.weight", w->layer_count * w->input_width, sqrtf((float)w->input_width));
    w->inputs = load_linear(l, "per_layer_model_proj", w->width, w->layer_count * w->input_width);
    w->inputs_norm = load_vector(l, "per_layer_proj_norm.weight", w->input_width);
}

static attention_style layer_style(loader *l, const gemma4 *w, uint32_t index) {
    attention_style style = {.scale = 1, .has_head_norms = true, .normalises_values = true, .may_lack_values = true};
    bool is_sliding = key_count(l, "attention.sliding_window_pattern", REQUIRED, 0, 1);
    if (is_sliding) {
        style.key_suffix = "_swa";
        style.window = key_count(l, "attention.sliding_window", REQUIRED, 1, MOST_CONTEXT);
        style.ignores_rope_freqs = true;
    }
    if (index < w->first_sharing_layer) return style;
    const gemma4_layer *last_owner = &w->layers[w->first_sharing_layer - 1];
    if (last_owner->attention.layer.window) loader_fail(l, "the last layer with KV of its own must be a global one");
    style.cache_owner = is_sliding ? &last_owner[-1].attention : &last_owner->attention;
    return style;
}

static void load_layer(loader *l, void *weights, uint32_t index) {
    gemma4 *w = weights;
    gemma4_layer *layer = &w->layers[index];
    layer->attention_norm = load_vector(l, "attn_norm.weight", w->width);
    layer->attention = load_attention(l, layer_style(l, w, index));
    layer->after_attention_norm = load_vector(l, "post_attention_norm.weight", w->width);
    layer->ffn_norm = load_vector(l, "ffn_norm.weight", w->width);
    layer->ffn = load_ffn(l, "", ffn_width_key(l, "feed_forward_length"), gelu);
    layer->after_ffn_norm = load_vector(l, "post_ffw_norm.weight", w->width);
    layer->is_routed = has_experts(l);
    if (layer->is_routed) {
        /* Loaded before the router, which would otherwise take this tensor for its scale. */
        layer->router_norm = load_floats(l, "ffn_gate_inp.scale", w->width, 1, 1 / sqrtf((float)w->width));
        load_experts(l, (experts_style){.width_key = "expert_feed_forward_length", .act = gelu});
        layer->experts_norm = load_vector(l, "pre_ffw_norm_2.weight", w->width);
        layer->after_dense_norm = load_vector(l, "post_ffw_norm_1.weight", w->width);
        layer->after_experts_norm = load_vector(l, "post_ffw_norm_2.weight", w->width);
    }
    if (w->input_width) {
        layer->input_gate = load_linear(l, "inp_gate", w->width, w->input_width);
        layer->input_projection = load_linear(l, "proj", w->input_width, w->width);
        layer->after_input_norm = load_vector(l, "post_norm.weight", w->width);
    }
    layer->output_scale = 1;
    if (find_tensor(l, "layer_output_scale.weight")) {
        read_floats(l, "layer_output_scale.weight", &layer->output_scale, 1);
    }
}

/* Mixes a projection of the embedding into each layer's row. Its 1 / sqrt(width) shows only in the norm's epsilon. */
static void mix_layer_inputs(pass *p, const void *weights) {
    const gemma4 *w = weights;
    if (!w->input_width) return;
    activation embedding = begin_block(p, NULL);
    float *projected = take_rows(p, w->inputs.weights.rows);
    apply(p, &w->inputs, embedding, (destination){.out = projected});
    RUN_OP(p, add_norm, .out = p->extra_rows, .base = p->extra_rows, .in = projected, .weight = w->inputs_norm,
           .width = w->input_width, .rows_per_token = w->layer_count, .epsilon = p->epsilon * (float)w->width,
           .scale = (float)M_SQRT1_2);
}

/* out = (base + norm(branch)) * scale */
static void add_normed(pass *p, const gemma4 *w, float *out, const float *base, const float *branch, const float *norm,
                       float scale) {
    RUN_OP(p, add_norm, .out = out, .base = base, .in = branch, .weight = norm, .width = w->width, .rows_per_token = 1,
           .epsilon = p->epsilon, .scale = scale);
}

static const float *router_logits(pass *p, const gemma4 *w, uint32_t layer) {
    product_list products = {0};
    const float *logits = add_product(p, &products, router_of(p, layer));
    multiply(p, &products, normed(p, w->layers[layer].router_norm));
    return logits;
}

static void run_dense_and_experts(pass *p, const gemma4 *w, const gemma4_layer *layer, activation in, float *branch) {
    const float *logits = router_logits(p, w, p->layer);
    uint32_t next = predicted_layer(p);
    const float *next_logits = next == NO_LAYER ? NULL : router_logits(p, w, next);
    experts_call call = begin_experts(p, normed(p, layer->experts_norm), logits, next_logits, NULL);
    run_ffn(p, &layer->ffn, in, (destination){.out = branch}); /* while misses are served */
    add_normed(p, w, branch, NULL, branch, layer->after_dense_norm, 1);

    float *routed = take_rows(p, w->width);
    end_experts(p, &call, (destination){.out = routed}, NULL, NULL);
    add_normed(p, w, branch, branch, routed, layer->after_experts_norm, 1);
}

static void add_layer_input(pass *p, const gemma4 *w, const gemma4_layer *layer) {
    activation in = begin_block(p, NULL), gated = take_activation(p, w->input_width);
    float *gate = take_rows(p, w->input_width), *branch = take_rows(p, w->width);
    apply(p, &layer->input_gate, in, (destination){.out = gate});
    RUN_OP(p, gate, .out = gated, .act = gelu, .gate = gate, .up = p->extra_rows + (size_t)p->layer * w->input_width,
           .up_stride = w->layer_count * w->input_width);
    apply(p, &layer->input_projection, gated, (destination){.out = branch});
    add_normed(p, w, p->stream, p->stream, branch, layer->after_input_norm, layer->output_scale);
}

static void run_layer(pass *p, const void *weights) {
    const gemma4 *w = weights;
    const gemma4_layer *layer = &w->layers[p->layer];
    activation in = begin_block(p, layer->attention_norm);
    float *branch = take_rows(p, w->width);
    run_attention(p, &layer->attention, in, (destination){.out = branch});
    add_normed(p, w, p->stream, p->stream, branch, layer->after_attention_norm, 1);

    in = begin_block(p, layer->ffn_norm);
    branch = take_rows(p, w->width);
    if (layer->is_routed) {
        run_dense_and_experts(p, w, layer, in, branch);
    } else {
        run_ffn(p, &layer->ffn, in, (destination){.out = branch});
    }
    add_normed(p, w, p->stream, p->stream, branch, layer->after_ffn_norm, w->input_width ? 1 : layer->output_scale);
    if (w->input_width) add_layer_input(p, w, layer);
}

const architecture gemma4_architecture = {
    .names = {"gemma4"},
    .weights_bytes = sizeof(gemma4),
    .load_model = load_model,
    .load_layer = load_layer,
    .begin = mix_layer_inputs,
    .run_layer = run_layer,
};
