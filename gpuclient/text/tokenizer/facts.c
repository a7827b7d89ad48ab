/* The tokens that start a prompt, end a generation, or must never be sampled. */
#include "text/tokenizer/vocabulary.h"

/* Tokens that end a generation. A file names only one as its EOS, and often not the one that ends a turn. */
static const char *const ending_spellings[] = {
    "<|endoftext|>",
    "<|im_end|>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|observation|>",
    "<|user|>",
    "<|return|>",
    "<|call|>",
    "[e~[",
    "[EOS]",
    "[EOT]",
    "<｜end▁of▁sentence｜>",
};

enum { MOST_LISTED_ENDS = 1024 };

static bool read_id(const tokenizer *t, const gguf_value *v, uint64_t index, uint32_t *out, error *err) {
    int64_t id;
    if (!gguf_integer(v, index, &id) || id < 0 || id >= t->facts.token_count)
        return error_set(err, "%.*s is not an id among the %u tokens", SLICE_ARGS(v->name), t->facts.token_count);
    *out = (uint32_t)id;
    return true;
}

/* This and read_switch leave `*out` alone when the key is absent. */
static bool read_named_id(const tokenizer *t, const gguf *g, const char *name, uint32_t *out, error *err) {
    const gguf_value *v = gguf_find_key(g, name);
    return !v || read_id(t, v, 0, out, err);
}

static bool read_switch(const gguf *g, const char *name, bool *out, error *err) {
    const gguf_value *v = gguf_find_key(g, name);
    int64_t number = *out;
    if (v && (!gguf_integer(v, 0, &number) || number < 0 || number > 1))
        return error_set(err, "%s is neither true nor false", name);
    *out = number;
    return true;
}

bool tokenizer_is_special(const tokenizer *t, uint32_t token) {
    return token < t->facts.token_count && type_is_special(t->types[token]);
}

/* "<s>" and "</s>" are ordinary HTML in some vocabularies. */
uint32_t tokenizer_find_special(const tokenizer *t, const char *spelling) {
    uint32_t token = vocabulary_find(t, slice_of(spelling));
    return tokenizer_is_special(t, token) ? token : NO_TOKEN;
}

/* In gpt-oss, <|end|> closes each message of a turn, even if a key names it as the turn's end. */
static bool ends_only_a_message(const tokenizer *t, uint32_t token) {
    return token == tokenizer_find_special(t, "<|end|>") && tokenizer_find_special(t, "<|return|>") != NO_TOKEN;
}

static void add_end(tokenizer *t, uint32_t token) {
    if (token == NO_TOKEN || ends_only_a_message(t, token)) return;
    if (!tokenizer_is_end(t, token)) token_list_append(&t->facts.ends, token);
}

static bool read_ends(tokenizer *t, const gguf *g, error *err) {
    uint32_t turn_end = NO_TOKEN;
    uint32_t message_end = NO_TOKEN;
    uint32_t sentence_end = tokenizer_find_special(t, "</s>");
    t->facts.eos = sentence_end;
    if (!read_named_id(t, g, KEY("eos_token_id"), &t->facts.eos, err) ||
        !read_named_id(t, g, KEY("eot_token_id"), &turn_end, err) ||
        !read_named_id(t, g, KEY("eom_token_id"), &message_end, err))
        return false;
    add_end(t, t->facts.eos);
    add_end(t, turn_end);
    add_end(t, message_end);
    add_end(t, sentence_end);
    const gguf_value *listed = gguf_find_key(g, KEY("eos_token_ids")); /* in Ollama's files */
    for (uint64_t i = 0; listed && i < MIN(listed->count, MOST_LISTED_ENDS); i++) {
        uint32_t token = NO_TOKEN;
        if (!read_id(t, listed, i, &token, err)) return false;
        add_end(t, token);
    }
    for (size_t i = 0; i < COUNT_OF(ending_spellings); i++)
        add_end(t, vocabulary_find(t, slice_of(ending_spellings[i])));
    return true;
}

static bool read_start(tokenizer *t, const gguf *g, error *err) {
    vocabulary_facts *facts = &t->facts;
    facts->bos = tokenizer_find_special(t, "<s>");
    facts->adds_bos = t->scheme->bos != BOS_OFF_BY_DEFAULT;
    t->adds_space = true;
    if (!read_named_id(t, g, KEY("bos_token_id"), &facts->bos, err) ||
        !read_switch(g, KEY("add_bos_token"), &facts->adds_bos, err) ||
        !read_switch(g, KEY("add_space_prefix"), &t->adds_space, err))
        return false;
    facts->adds_bos |= t->scheme->bos == BOS_ALWAYS;
    t->adds_space &= t->scheme->uses_scores;
    if (facts->adds_bos && facts->bos == NO_TOKEN)
        return error_set(err, "prompts start with BOS, but " KEY("bos_token_id") " is missing");
    return true;
}

bool vocabulary_read_facts(tokenizer *t, const gguf *g, error *err) {
    if (!read_start(t, g, err) || !read_ends(t, g, err)) return false;
    const gguf_value *suppressed = gguf_find_key(g, KEY("suppress_tokens"));
    for (uint64_t i = 0; suppressed && i < suppressed->count; i++) {
        uint32_t token = NO_TOKEN;
        if (!read_id(t, suppressed, i, &token, err)) return false;
        token_list_append(&t->facts.suppressed, token);
    }
    if (t->facts.ends.failed || t->facts.suppressed.failed) return error_set(err, "out of memory for the vocabulary");
    return true;
}

const vocabulary_facts *tokenizer_facts(const tokenizer *t) {
    return &t->facts;
}

bool tokenizer_is_end(const tokenizer *t, uint32_t token) {
    for (size_t i = 0; i < t->facts.ends.count; i++) {
        if (t->facts.ends.ids[i] == token) return true;
    }
    return false;
}
