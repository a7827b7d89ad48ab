/* Text to token ids and back, by the vocabulary in a GGUF file. A tokenizer borrows its strings from the file, which
 * must stay open. It never changes once created, so any thread may use it. */
#pragma once

#include "gguf/gguf.h"

#define NO_TOKEN UINT32_MAX

/* Start from all zeros; it grows as needed. After a failed allocation appends do nothing, as with a buffer. */
typedef struct {
    uint32_t *ids;
    size_t count, capacity;
    bool failed;
} token_list;

void token_list_append(token_list *list, uint32_t token);
void token_list_free(token_list *list);

typedef struct tokenizer tokenizer;

/* An error names the key at fault, but not the file. */
tokenizer *tokenizer_create(const gguf *g, error *err);
void tokenizer_destroy(tokenizer *t);
/* A bound on what tokenizer_create keeps allocated, from the header's counts alone. 0 without a vocabulary. */
uint64_t tokenizer_heap_bytes(const gguf *g);

typedef struct {
    uint32_t token_count;
    uint32_t bos, eos; /* or NO_TOKEN */
    bool adds_bos;
    token_list ends;       /* every token that ends a generation */
    token_list suppressed; /* never to be sampled */
} vocabulary_facts;

const vocabulary_facts *tokenizer_facts(const tokenizer *t);
bool tokenizer_is_end(const tokenizer *t, uint32_t token);
/* A special token is a control, unknown or user-defined one: it is never merged from smaller ones. */
bool tokenizer_is_special(const tokenizer *t, uint32_t token);
/* NO_TOKEN when no special token has that spelling. */
uint32_t tokenizer_find_special(const tokenizer *t, const char *spelling);

/* ---- Encoding. Each call appends to `out`. Text is any bytes, up to 1 GiB: invalid UTF-8 is spelt byte by byte. While
 * it runs, a call takes up to 64 bytes for each byte of the text's longest word (Gemma: line; SentencePiece: run),
 * and reports that to the thread's meter. */

enum {
    ENCODE_BOS = 1,     /* start with exactly one BOS, if the vocabulary adds one */
    ENCODE_SPECIALS = 2 /* the text of a control token becomes that token */
};

bool tokenizer_encode(const tokenizer *t, slice text, unsigned flags, token_list *out, error *err);
/* As tokenizer_encode with both flags, but bytes whose `is_data` is not 0 stay plain text: no control or user-defined
 * token covers one, unless that token is all white space. */
bool tokenizer_encode_marked(const tokenizer *t, slice text, const uint8_t *is_data, token_list *out, error *err);

/* ---- Decoding. */

/* Appends a token's bytes, which may end inside a character. Control, unknown and unused tokens, and ids past the
 * vocabulary, have none. */
void tokenizer_decode(const tokenizer *t, uint32_t token, buffer *out);
/* A token as the file spells it. Empty for an id past the vocabulary, such as NO_TOKEN. */
slice tokenizer_spelling(const tokenizer *t, uint32_t token);

/* Turns a stream of bytes into valid UTF-8: it holds the start of a split character, and puts U+FFFD for a broken one.
 * Start from all zeros. */
typedef struct {
    uint8_t held[4];
    uint32_t held_count;
} utf8_stream;

void utf8_stream_write(utf8_stream *s, slice bytes, buffer *out);
/* Ends the stream. An unfinished character becomes U+FFFD. */
void utf8_stream_flush(utf8_stream *s, buffer *out);
