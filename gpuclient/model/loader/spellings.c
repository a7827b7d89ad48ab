/* Where Ollama's files name a tensor otherwise than llama.cpp's, or hold more than the text model. */
#include "model/internal.h"

#include <string.h>

static const struct {
    const char *usual, *other;
} spellings[] = {
    {"attn_output.weight", "attn_out.weight"},
    {"attn_output.bias", "attn_out.bias"},
    {"attn_sinks.weight", "attn_sinks"},
    {"ssm_dt.bias", "ssm_dt"},
    {"ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"},
};

/* The encoders of images and audio, their projectors, and a draft head that was never converted. */
static const char *const ignored_prefixes[] = {"v.", "a.", "mm.", "model.vision_tower.", "mtp."};

const char *other_spelling(const char *name) {
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        if (strcmp(name, spellings[i].usual) == 0) return spellings[i].other;
    }
    return NULL;
}

bool model_ignores_tensor(const gguf_tensor *t) {
    for (size_t i = 0; i < COUNT_OF(ignored_prefixes); i++) {
        size_t size = strlen(ignored_prefixes[i]);
        if (t->name.size > size && memcmp(t->name.data, ignored_prefixes[i], size) == 0) return true;
    }
    return false;
}
