/* What all answers of a model share: its dialect, and its tokens indexed for constraints. */
#include "text/reply/format.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_marker(const reply_format *f, uint32_t token) {
    for (size_t i = 0; i < f->markers.count; i++) {
        if (f->markers.ids[i] == token) return true;
    }
    return false;
}

/* Notes the special tokens in `marker`. */
static void add_marker(reply_format *f, const char *marker) {
    if (!marker) return;
    token_list tokens = {0};
    error unspellable; /* then the model cannot write the marker either */
    tokenizer_encode(f->tokenizer, slice_of(marker), ENCODE_SPECIALS, &tokens, &unspellable);
    for (size_t i = 0; i < tokens.count; i++) {
        uint32_t token = tokens.ids[i];
        if (tokenizer_is_special(f->tokenizer, token) && !is_marker(f, token)) token_list_append(&f->markers, token);
    }
    f->markers.failed |= tokens.failed;
    token_list_free(&tokens);
}

static void add_markers(reply_format *f) {
    const dialect *d = &f->dialect;
    const call_syntax *s = &d->calls;
    const char *markers[] = {d->thought_open, d->thought_close, s->group_open, s->group_close, s->call_open,
                             s->body_close,   s->call_close,    s->alias,      s->name_open,   s->name_close,
                             s->id_open,      s->quote,         s->key_open,   s->key_close,   s->value_open,
                             s->value_close,  s->json_open};
    for (size_t i = 0; i < COUNT_OF(markers); i++) add_marker(f, markers[i]);
    for (size_t i = 0; i < MOST_STRAY_MARKERS; i++) add_marker(f, d->stray_markers[i]);
}

static uint32_t find_call_token(const reply_format *f) {
    const call_syntax *calls = &f->dialect.calls;
    const char *const openers[] = {calls->group_open, calls->call_open, calls->alias};
    for (size_t i = 0; i < COUNT_OF(openers); i++) {
        if (!openers[i]) continue;
        char spelling[MOST_NAME_BYTES];
        snprintf(spelling, sizeof spelling, "%.*s", SLICE_ARGS(marker_text(openers[i])));
        return tokenizer_find_special(f->tokenizer, spelling);
    }
    return NO_TOKEN;
}

void format_decode(const reply_format *f, uint32_t token, buffer *out) {
    if (is_marker(f, token)) {
        slice spelling = tokenizer_spelling(f->tokenizer, token);
        buffer_append(out, spelling.data, spelling.size);
    } else {
        tokenizer_decode(f->tokenizer, token, out);
    }
}

static bool index_tokens(reply_format *f, error *err) {
    uint32_t *ends = alloc_array(f->vocabulary, sizeof *ends, err);
    if (!ends) return false;
    buffer text = {0};
    for (uint32_t token = 0; token < f->vocabulary; token++) {
        if (!tokenizer_is_end(f->tokenizer, token)) format_decode(f, token, &text);
        ends[token] = (uint32_t)text.size;
    }
    if (text.failed || f->markers.failed || text.size > UINT32_MAX) {
        error_set(err, "out of memory for the vocabulary");
    } else {
        f->index = token_index_create(text.data, ends, f->vocabulary, err);
    }
    buffer_free(&text);
    free(ends);
    return f->index;
}

reply_format *reply_format_create(const tokenizer *t, const chat *c, uint32_t vocabulary, error *err) {
    reply_format *f = alloc_zeroed(sizeof *f, err);
    if (!f) return NULL;
    f->tokenizer = t;
    f->vocabulary = vocabulary;
    f->dialect = dialect_recognise(c, t, &f->tool_fault);
    add_markers(f);
    f->call_token = find_call_token(f);
    f->has_logged_fault = alloc_zeroed(sizeof *f->has_logged_fault, err);
    if (f->has_logged_fault && index_tokens(f, err)) return f;
    reply_format_destroy(f);
    return NULL;
}

void reply_format_destroy(reply_format *f) {
    if (!f) return;
    token_index_destroy(f->index);
    token_list_free(&f->markers);
    free(f->has_logged_fault);
    free(f);
}

uint64_t reply_format_heap_bytes(const gguf *g) {
    const uint64_t padding_tokens = 4096; /* a row of logits may be longer than the vocabulary */
    const gguf_value *tokens = gguf_find_key(g, "tokenizer.ggml.tokens");
    if (!tokens || tokens->type != GGUF_STRING) return 0;
    uint64_t text_bytes = 0;
    const uint8_t *cursor = tokens->data;
    for (uint64_t i = 0; i < tokens->count; i++) text_bytes += gguf_next_string(&cursor).size;
    return sizeof(reply_format) + PAGE_BYTES + token_index_heap_bytes(tokens->count + padding_tokens, text_bytes);
}

const char *reply_format_name(const reply_format *f) {
    return f->dialect.name;
}

const char *reply_format_tool_fault(const reply_format *f) {
    return f->tool_fault;
}

/* Banning the token does not stop a model that can open a call with an alias, or with no marker at all. */
bool reply_format_can_ban_calls(const reply_format *f) {
    return f->call_token < f->vocabulary && !f->dialect.calls.alias;
}
