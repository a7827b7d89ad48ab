#include "model/blocks/blocks.h"

void load_plain_ends(loader *l, void *weights) {
    (void)weights;
    load_ends(l, 1, 1, 0);
}

plain_layer load_plain_layer(loader *l, attention_style attention, const char *ffn_norm, experts_style ffn) {
    plain_layer layer = {.attention_norm = load_vector(l, "attn_norm.weight", stream_width(l))};
    layer.attention = load_attention(l, attention);
    layer.ffn_norm = load_vector(l, ffn_norm, stream_width(l));
    layer.ffn = load_feed_forward(l, ffn);
    return layer;
}

void run_plain_layer(pass *p, const void *weights) {
    const plain_layer *layer = &((const plain_model *)weights)->layers[p->layer];
    destination stream = {.out = p->stream, .residual_scale = 1};
    run_attention(p, &layer->attention, begin_block(p, layer->attention_norm), stream);
    run_feed_forward(p, &layer->ffn, begin_block(p, layer->ffn_norm), stream);
}
