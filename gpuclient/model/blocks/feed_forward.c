#include "model/blocks/blocks.h"

#include "model/internal.h"
#include "ref/ref.h"

#include <stdio.h>

ffn_block load_ffn(loader *l, const char *suffix, const char *width_key) {
    char gate[32], up[32], down[32];
    snprintf(gate, sizeof gate, "ffn_gate%s", suffix);
    snprintf(up, sizeof up, "ffn_up%s", suffix);
    snprintf(down, sizeof down, "ffn_down%s", suffix);
    uint32_t ffn_width = key_count(l, width_key, REQUIRED, 32, MOST_WIDTH);
    ffn_block b;
    b.gate = load_linear(l, gate, stream_width(l), ffn_width);
    b.up = load_linear(l, up, stream_width(l), ffn_width);
    b.down = load_linear(l, down, ffn_width, stream_width(l));
    return b;
}

static activation gated(pass *p, const ffn_block *block, const product gate_and_up[2]) {
    activation inner = take_activation(p, block->down.weights.columns);
    p->batch.ops->gate(&p->batch, inner, p->m->facts.kind, gate_and_up[0].out, gate_and_up[1].out, inner.width);
    return inner;
}

void run_ffn(pass *p, const ffn_block *block, activation in, destination to) {
    product gate_and_up[] = {product_of(p, &block->gate), product_of(p, &block->up)};
    p->batch.ops->multiply(&p->batch, gate_and_up, COUNT_OF(gate_and_up), in);
    apply(p, &block->down, gated(p, block, gate_and_up), to);
}

router_block load_router(loader *l, const char *width_key) {
    const catalog *c = l->m->catalog;
    const catalog_layer *layer = &c->layers[l->layer];
    key_count(l, width_key, layer->layout.ffn_width, layer->layout.ffn_width, layer->layout.ffn_width);
    for (int part = 0; part < EXPERT_PARTS; part++) {
        error cause;
        if (!ref_check_format(layer->tensors[part], &cause)) loader_fail(l, "%s", cause.message);
        l->m->facts.format_mask |= (uint64_t)1 << layer->tensors[part]->format;
        skip_tensor(l, layer->tensors[part]);
    }
    for (int part = 0; part < SCALED_PARTS; part++) skip_tensor(l, layer->scales[part]);
    router_block b = {load_linear(l, "ffn_gate_inp", c->width, c->expert_count)};
    if (find_tensor(l, "ffn_down_exps.scale")) b.expert_scales = load_vector(l, "ffn_down_exps.scale", c->expert_count);
    return b;
}

bool wants_predictions(const pass *p) {
    const catalog *c = p->m->catalog;
    return p->layer + 1 < c->layer_count && c->layers[p->layer + 1].has_experts &&
           experts_wants_predictions(p->input->experts, &p->batch);
}

experts_call begin_experts(pass *p, const router_block *block, activation in, const float *logits,
                           const float *next_logits) {
    experts_call call = {p->layer, p->m->facts.top_k, p->m->catalog, in, logits, block->expert_scales, next_logits};
    experts_begin(p->input->experts, &p->batch, &p->workspace, &call);
    return call;
}

void end_experts(pass *p, const experts_call *call, destination to, const float *shared, const float *shared_gate) {
    merge_args merge = {
        .out = to.out, .residual_scale = to.residual_scale, .shared = shared, .shared_gate = shared_gate};
    experts_merge(p->input->experts, &p->batch, call, merge);
}

feed_forward_block load_feed_forward(loader *l, const char *expert_width_key) {
    if (!has_experts(l)) return (feed_forward_block){load_ffn(l, "", "feed_forward_length")};
    feed_forward_block b = {.routed = load_router(l, expert_width_key)};
    if (!find_tensor(l, "ffn_gate_shexp.weight")) return b;
    b.dense = load_ffn(l, "_shexp", "expert_shared_feed_forward_length");
    if (find_tensor(l, "ffn_gate_inp_shexp.weight"))
        b.shared_gate = load_linear(l, "ffn_gate_inp_shexp", stream_width(l), 1);
    return b;
}

/* Lists the product unless the matrix is absent, and returns where its result will be. */
static float *add_product(pass *p, product *products, uint32_t *count, const linear *weights) {
    if (!weights->weights.rows) return NULL;
    products[*count] = product_of(p, weights);
    return products[(*count)++].out;
}

void run_feed_forward(pass *p, const feed_forward_block *block, const feed_forward_block *next, activation in,
                      destination to) {
    if (!block->routed.router.weights.rows) {
        run_ffn(p, &block->dense, in, to);
        return;
    }
    product products[MOST_PRODUCTS];
    uint32_t count = 0;
    bool has_shared =
        add_product(p, products, &count, &block->dense.gate) && add_product(p, products, &count, &block->dense.up);
    const float *shared_gate = add_product(p, products, &count, &block->shared_gate);
    const float *logits = add_product(p, products, &count, &block->routed.router);
    const float *next_logits = wants_predictions(p) ? add_product(p, products, &count, &next->routed.router) : NULL;
    p->batch.ops->multiply(&p->batch, products, count, in);

    /* Just before the router, with which it shares a kernel on a GPU. */
    activation inner = has_shared ? gated(p, &block->dense, products) : (activation){0};
    experts_call call = begin_experts(p, &block->routed, in, logits, next_logits);
    float *shared = has_shared ? take_rows(p, in.width) : NULL;
    if (has_shared) apply(p, &block->dense.down, inner, (destination){shared}); /* while misses are served */
    end_experts(p, &call, to, shared, shared_gate);
}
