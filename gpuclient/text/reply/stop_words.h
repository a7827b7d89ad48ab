/* A request's stop words, and the search for them in the answer's content. Private to this module. */
#pragma once

#include "base/base.h"

/* Start from all zeros. */
typedef struct {
    buffer packed; /* for each word, a size_t and that many bytes */
} stop_words;

/* Ignores an empty word. */
bool stop_words_add(stop_words *words, slice word, error *err);
void stop_words_free(stop_words *words);

/* Returns how much of `text` comes before a whole stop word, which it puts in `*found`, or else before the possible
 * start of one. The word that ends first wins, and of those the longest, so the result does not depend on how tokens
 * cut the text. */
size_t stop_words_find(const stop_words *words, slice text, slice *found);
