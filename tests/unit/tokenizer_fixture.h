/* Small vocabularies for the tests of the tokenizer and of chat. */
#pragma once

#include "text/tokenizer/tokenizer.h"

#include "support/check.h"
#include "support/gguf_writer.h"

enum { NORMAL = 1, CONTROL = 3, USER_DEFINED = 4, BYTE = 6, FIRST_WORD = 256, MOST_WORDS = 512 };

typedef struct {
    const char *spelling;
    int32_t type;
    float score;
} word;

/* Token b is byte b, and `words` follow from FIRST_WORD. `merges` may be NULL. Both lists end with NULL. */
gguf_writer vocabulary_begin(const char *model, const char *pre, const word *words, const char *const *merges);

typedef struct {
    gguf *file;
    tokenizer *t; /* NULL when it was refused */
    error err;
} fixture;

fixture fixture_open(const char *path);
fixture fixture_finish(gguf_writer *w);
void fixture_close(fixture *f);

/* Compares the tokens' spellings, each followed by `|`, and frees the list. */
void check_spellings(const tokenizer *t, token_list *tokens, const char *expected);

/* The path of a real vocabulary. Skips the test when it is absent. */
const char *decompress_vocabulary(const char *name);
/* Always 0 under AddressSanitizer. */
size_t heap_in_use(void);
