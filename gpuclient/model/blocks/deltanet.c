#include "model/blocks/blocks.h"

#include "model/internal.h"

static uint64_t history_floats(const deltanet_layer *d) {
    return (uint64_t)deltanet_history_rows(d) * deltanet_channels(d);
}

static uint64_t pending_floats(const deltanet_layer *d) {
    return (uint64_t)d->value_head_count * d->spare_tokens * pending_update_floats(d);
}

static uint64_t state_floats(const deltanet_layer *d) {
    return (uint64_t)d->value_head_count * d->head_width * d->head_width;
}

static deltanet_layer read_shape(loader *l) {
    deltanet_layer d = {.epsilon = l->epsilon, .spare_tokens = spare_tokens(l)};
    d.key_head_count = key_count(l, "ssm.group_count", REQUIRED, 1, MOST_STATE_HEADS);
    d.value_head_count = key_count(l, "ssm.time_step_rank", REQUIRED, 1, MOST_STATE_HEADS);
    d.head_width = key_count(l, "ssm.state_size", REQUIRED, 32, MOST_STATE_WIDTH);
    d.conv_taps = key_count(l, "ssm.conv_kernel", REQUIRED, 2, MOST_CONV_TAPS);
    uint32_t value_width = d.value_head_count * d.head_width;
    key_count(l, "ssm.inner_size", value_width, value_width, value_width);
    if (d.head_width % 32 || d.value_head_count % d.key_head_count) {
        loader_fail(l, "ssm.state_size must be a multiple of 32, and ssm.time_step_rank a multiple of ssm.group_count");
    }
    return d;
}

bool is_recurrent_layer(loader *l) {
    uint32_t interval = key_count(l, "full_attention_interval", 4, 1, MOST_LAYERS);
    return key_count(l, "attention.recurrent_layers", (l->layer + 1) % interval != 0, 0, 1);
}

deltanet_block load_deltanet(loader *l) {
    deltanet_block b = {.layer = read_shape(l)};
    deltanet_layer *d = &b.layer;
    uint32_t width = stream_width(l), value_width = d->value_head_count * d->head_width;
    load_pair(l, "attn_qkv_gate", width,
              (matrix_part){.name = "attn_qkv", .rows = deltanet_channels(d), .loaded = &b.qkv},
              (matrix_part){.name = "attn_gate", .rows = value_width, .loaded = &b.gate});
    load_pair(l, "ssm_beta_alpha", width,
              (matrix_part){.name = "ssm_beta", .rows = d->value_head_count, .loaded = &b.beta},
              (matrix_part){.name = "ssm_alpha", .rows = d->value_head_count, .loaded = &b.alpha});
    b.out = load_linear(l, "ssm_out", value_width, width);
    d->conv = load_floats(l, "ssm_conv1d.weight", d->conv_taps, deltanet_channels(d), 1);
    d->decay_rate = load_vector(l, "ssm_a", d->value_head_count);
    d->decay_bias = load_vector(l, "ssm_dt.bias", d->value_head_count);
    d->norm = load_vector(l, "ssm_norm.weight", d->head_width);
    d->history = take_recurrent_part(l, history_floats(d) * sizeof(float));
    d->state = take_recurrent_part(l, state_floats(d) * sizeof(float));
    if (d->spare_tokens) {
        d->pending = take_recurrent_part(l, pending_floats(d) * sizeof(float));
        d->learnt_counts = take_recurrent_part(l, d->value_head_count * sizeof(uint32_t));
    }
    return b;
}

void run_deltanet(pass *p, const deltanet_block *block, activation in, destination to) {
    product_list products = {0};
    deltanet_inputs inputs;
    inputs.qkv = add_product(p, &products, &block->qkv);
    inputs.gate = add_product(p, &products, &block->gate);
    inputs.alpha = add_product(p, &products, &block->alpha);
    inputs.beta = add_product(p, &products, &block->beta);
    multiply(p, &products, in);

    deltanet_layer d = block->layer;
    d.history += p->sequence * history_floats(&d);
    d.state += p->sequence * state_floats(&d);
    if (d.spare_tokens) {
        d.pending += p->sequence * pending_floats(&d);
        d.learnt_counts += (size_t)p->sequence * d.value_head_count;
    }
    activation heads = take_activation(p, block->out.weights.columns);
    RUN_OP(p, deltanet, .out = heads, .layer = &d, .in = inputs);
    apply(p, &block->out, heads, to);
}
