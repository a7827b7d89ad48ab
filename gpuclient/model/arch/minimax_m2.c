/* MiniMax M2 to M2.7: one norm over all the heads of q and one over those of k, and a biased sigmoid router. */
#include "model/blocks/blocks.h"

static void load_layer(loader *l, void *weights, uint32_t index) {
    plain_model *w = weights;
    experts_style ffn = {
        .width_key = "feed_forward_length", .rule = {.gating = GATING_SIGMOID}, .has_choice_bias = true};
    w->layers[index] = load_plain_layer(l, (attention_style){.has_whole_norms = true}, "ffn_norm.weight", ffn);
}

const architecture minimax_m2_architecture = {
    .names = {"minimax-m2"},
    .weights_bytes = sizeof(plain_model),
    .load_model = load_plain_ends,
    .load_layer = load_layer,
    .run_layer = run_plain_layer,
};
