#include "model/blocks/blocks.h"

#include "model/internal.h"
#include "ops/layer_rules.h"

static uint64_t history_floats(const ngram_layer *n) {
    return (uint64_t)ngram_history_rows(n) * n->stream_count * n->width;
}

ngram_block load_ngrams(loader *l, const stream_set *streams, ngram_shape table) {
    ngram_block b = {.layer = {.stream_count = streams->count,
                               .width = stream_width(l),
                               .tap_spacing = table.longest_ngram,
                               .spare_tokens = spare_tokens(l),
                               .epsilon = l->epsilon}};
    ngram_layer *n = &b.layer;
    uint32_t channels = n->stream_count * n->width;
    n->conv_taps = key_count(l, "ple.conv_kernel", REQUIRED, 2, MOST_CONV_TAPS);
    b.key = load_linear(l, "ple_key", table.width, channels);
    b.value = load_linear(l, "ple_value", table.width, n->width);
    b.query_norm = load_streams_norm(l, streams, "ple_norm_query.weight", 1);
    n->key_norm = load_streams_norm(l, streams, "ple_norm_key.weight", 1);
    n->conv_norm = load_streams_norm(l, streams, "ple_norm_conv.weight", 1);
    n->conv = load_floats(l, "ple_conv1d.weight", n->conv_taps, channels, 1);
    n->history = take_recurrent_part(l, history_floats(n) * sizeof(float));
    return b;
}

void run_ngrams(pass *p, const stream_set *streams, stream_update update, const ngram_block *block) {
    end_block(p);
    activation queries = normed_streams(p, streams, update, block->query_norm);
    activation rows = take_activation(p, block->key.weights.columns);
    RUN_OP(p, norm, .out = rows, .in = p->extra_rows);
    product_list products = {0};
    ngram_inputs inputs = {.queries = queries.values};
    inputs.keys = add_product(p, &products, &block->key);
    inputs.values = add_product(p, &products, &block->value);
    multiply(p, &products, rows);

    ngram_layer layer = block->layer;
    layer.history += p->sequence * history_floats(&layer);
    RUN_OP(p, add_ngrams, .streams = p->streams, .layer = &layer, .in = inputs);
}
