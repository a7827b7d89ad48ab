/* Ollama's files name some tokenizers wrongly, or not at all. */
#include "text/tokenizer/vocabulary.h"

static bool has_token_at(const gguf *g, uint32_t id, const char *spelling) {
    const gguf_value *tokens = gguf_find_key(g, KEY("tokens"));
    if (!tokens || tokens->type != GGUF_STRING || tokens->count <= id) return false;
    const uint8_t *cursor = tokens->data;
    for (uint32_t i = 0; i < id; i++) gguf_next_string(&cursor);
    return slice_is(gguf_next_string(&cursor), spelling);
}

void mend_scheme_names(const gguf *g, slice *model, slice *pre) {
    enum { LLAMA_3_TURN_END = 128009 };
    bool lacks_pre = !pre->size || slice_is(*pre, "default");
    if (slice_is(*model, "llama") && slice_is(*pre, "gemma4")) *model = *pre;
    slice architecture = {0};
    gguf_string(gguf_find_key(g, "general.architecture"), &architecture);
    if (slice_is(architecture, "gptoss")) *pre = slice_of("gpt-4o");
    if (slice_is(architecture, "glm4moelite")) *pre = slice_of("glm4");
    if (lacks_pre && has_token_at(g, LLAMA_3_TURN_END, "<|eot_id|>")) *pre = slice_of("llama-bpe");
}
