/* GLM-4.5 to 4.7, and 4.5-Air, which lacks the norms on q and k: a few dense layers, and then a shared expert beside
 * a biased sigmoid router. */
#include "model/blocks/blocks.h"

static void load_layer(loader *l, void *weights, uint32_t index) {
    plain_model *w = weights;
    attention_style attention = {.has_head_norms = find_tensor(l, "attn_q_norm.weight") != NULL};
    experts_style ffn = {.width_key = "expert_feed_forward_length",
                         .rule = {.gating = GATING_SIGMOID},
                         .has_choice_bias = true,
                         .weighs_by_keys = true};
    w->layers[index] = load_plain_layer(l, attention, "post_attention_norm.weight", ffn);
}

const architecture glm4moe_architecture = {
    .names = {"glm4moe"},
    .weights_bytes = sizeof(plain_model),
    .load_model = load_plain_ends,
    .load_layer = load_layer,
    .run_layer = run_plain_layer,
};
