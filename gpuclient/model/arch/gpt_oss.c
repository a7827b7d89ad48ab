/* gpt-oss: attention with sinks, which slides in every other layer, and experts with biases and a clamped gate. */
#include "model/blocks/blocks.h"

static const experts_style ffn = {.width_key = "expert_feed_forward_length",
                                  .act = {.kind = ACT_OFFSET_SWISH, .alpha = 1.702f, .limit = 7},
                                  .has_biases = true};

static void load_layer(loader *l, void *weights, uint32_t index) {
    plain_model *w = weights;
    bool is_ollamas = architecture_is(l, "gptoss");
    attention_style attention = {.has_sinks = true, .defaults_to_yarn = is_ollamas};
    uint32_t period = key_count(l, "attention.sliding_window_pattern", 2, 1, MOST_LAYERS);
    if ((index + 1) % period) attention.window = key_count(l, "attention.sliding_window", REQUIRED, 1, MOST_CONTEXT);
    float base = key_real(l, "rope.freq_base", 0);
    if (key_real(l, "rope.freq_base_swa", base) != base) {
        loader_fail(l, "a gpt-oss.rope.freq_base_swa that differs from its rope.freq_base is not supported");
    }
    w->layers[index] =
        load_plain_layer(l, attention, is_ollamas ? "ffn_norm.weight" : "post_attention_norm.weight", ffn);
}

const architecture gpt_oss_architecture = {
    .names = {"gpt-oss", "gptoss"},
    .weights_bytes = sizeof(plain_model),
    .load_model = load_plain_ends,
    .load_layer = load_layer,
    .run_layer = run_plain_layer,
};
