/* A tokenizer's tables, and the steps of encoding. Private to this module. */
#pragma once

#include "base/meter.h"
#include "text/tokenizer/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define KEY(name) "tokenizer.ggml." name
#define METASPACE "\xe2\x96\x81"

enum { TYPE_NORMAL = 1, TYPE_UNKNOWN, TYPE_CONTROL, TYPE_USER_DEFINED, TYPE_UNUSED, TYPE_BYTE };

/* A token's id and a merge's rank fit in ID_BITS, so a rank is exact as a float. */
enum { ID_BITS = 24, MOST_ENTRIES = (1 << ID_BITS) - 1, MOST_SPECIAL_BYTES = 255, MOST_PATTERNS = 3 };

/* How one family of vocabularies reads text. A word is one match of its pre-tokenizer: merges stay inside it. */
typedef struct {
    const char *model, *pre;             /* tokenizer.ggml.model and .pre; a NULL `pre` matches any */
    const char *patterns[MOST_PATTERNS]; /* the pre-tokenizer: each splits what the one before gave */
    bool is_byte_level; /* as GPT-2, a code point for each byte; otherwise characters, with METASPACE for a space */
    bool uses_scores;   /* SentencePiece: tokens have scores, and there is no list of merges */
    /* Which words skip merging when they are a token already. */
    enum { IGNORE_NEVER, IGNORE_FOR_NEWLINES, IGNORE_ALWAYS } ignores_merges;
    enum { BOS_OFF_BY_DEFAULT, BOS_ON_BY_DEFAULT, BOS_ALWAYS } bos;
} scheme;

/* A merge is filed under the token that it makes, so a pair costs one hash, of text that is already adjacent. */
typedef struct {
    uint32_t left_bytes;
    uint32_t next; /* 1 + the rank of an earlier merge with the same result, or 0 */
} merge_rule;

struct tokenizer {
    vocabulary_facts facts;
    const scheme *scheme;
    pcre2_code *patterns[MOST_PATTERNS];
    bool adds_space;

    const uint8_t **spellings; /* for gguf_next_string */
    uint8_t *types;
    uint32_t *index; /* a hash table by spelling. An entry is 0, or 8 bits of the hash above 1 + the id */
    size_t index_mask;
    uint32_t byte_tokens[256]; /* or NO_TOKEN */

    const gguf_value *scores;
    merge_rule *merges;    /* by rank */
    uint32_t *last_merges; /* for each token, 1 + the rank of the last merge that makes it, or 0 */

    /* The first bytes, last bytes and sizes of special tokens. They rule out most offsets of a text without a hash. */
    bool special_starts[256], special_ends[256], special_sizes[MOST_SPECIAL_BYTES + 1];
};

static inline bool type_is_special(uint8_t type) {
    return type >= TYPE_UNKNOWN && type <= TYPE_USER_DEFINED;
}

/* NO_TOKEN when absent. */
uint32_t vocabulary_find(const tokenizer *t, slice spelling);
/* The byte that "<0xHH>" stands for, or -1. */
int vocabulary_byte_of(slice spelling);
bool vocabulary_read_facts(tokenizer *t, const gguf *g, error *err);

/* Sets the scheme and compiles its patterns. */
bool scheme_select(tokenizer *t, const gguf *g, error *err);
/* Appends `text` in the vocabulary's alphabet. scheme_unspell does the reverse. */
void scheme_spell(const scheme *s, slice text, buffer *out);
void scheme_unspell(const scheme *s, slice spelling, buffer *out);
/* The size of the valid character that starts `text`, or 0. */
size_t character_bytes(const char *text, size_t size);

/* Memory that one call reuses from word to word. Start from all zeros. */
typedef struct {
    buffer spelt;
    struct symbol *symbols;
    struct pair *heap;
    size_t capacity, heap_count;
} merger;

bool merger_encode(merger *m, const tokenizer *t, slice word, token_list *out, error *err);
void merger_free(merger *m);

/* Turns tokenizer.ggml.model and .pre, as the file has them, into the names that llama.cpp's converter writes. */
void mend_scheme_names(const gguf *g, slice *model, slice *pre);
