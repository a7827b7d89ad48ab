/* Flint: attention with sinks, which slides with RoPE or is global without; a few dense layers, and then a shared
 * expert beside a sigmoid router. */
#include "model/blocks/blocks.h"

static void load_layer(loader *l, void *weights, uint32_t index) {
    plain_model *w = weights;
    attention_style attention = {.has_head_norms = true, .has_sinks = true};
    attention.lacks_rope = !key_count(l, "attention.rope_pattern", REQUIRED, 0, 1);
    if (key_count(l, "attention.sliding_window_pattern", REQUIRED, 0, 1)) {
        attention.window = key_count(l, "attention.sliding_window", REQUIRED, 1, MOST_CONTEXT);
    }
    experts_style ffn = {.width_key = "expert_feed_forward_length",
                         .rule = {.gating = GATING_SIGMOID},
                         .has_choice_bias = find_tensor(l, "exp_probs_b.bias") != NULL,
                         .weighs_by_keys = true};
    w->layers[index] = load_plain_layer(l, attention, "ffn_norm.weight", ffn);
}

const architecture flint_architecture = {
    .names = {"flint"},
    .weights_bytes = sizeof(plain_model),
    .load_model = load_plain_ends,
    .load_layer = load_layer,
    .run_layer = run_plain_layer,
};
