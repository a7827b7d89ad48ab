/* Walks the vocabulary in byte order with a matcher for each length of prefix, so that a prefix is matched once, and
 * all tokens under a refused one cost a comparison each. Inside a free string most tokens need no matching at all. */
#include "text/grammar/rules.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

typedef struct {
    uint32_t token;
    uint8_t shared_bytes; /* with the token before it */
    uint8_t plain_count;  /* how many characters it has, if all are whole and plain; or else UINT8_MAX */
} sorted_token;

struct token_index {
    char *text;
    uint32_t *ends, count;
    sorted_token *sorted; /* only the tokens that can ever be allowed */
    uint32_t sorted_count;
};

uint64_t token_index_heap_bytes(uint64_t count, uint64_t text_bytes) {
    return sizeof(token_index) + text_bytes + count * (sizeof(uint32_t) + sizeof(sorted_token)) + 4 * PAGE_BYTES;
}

/* Empty for a token that is never allowed. */
static slice text_of(const token_index *index, uint32_t token) {
    uint32_t start = token ? index->ends[token - 1] : 0;
    uint32_t size = index->ends[token] - start;
    return (slice){index->text + start, size <= INDEX_MOST_TOKEN_BYTES ? size : 0};
}

static int compare_tokens(const void *left, const void *right, void *index) {
    slice a = text_of(index, ((const sorted_token *)left)->token);
    slice b = text_of(index, ((const sorted_token *)right)->token);
    int order = memcmp(a.data, b.data, MIN(a.size, b.size));
    return order ? order : (int)a.size - (int)b.size;
}

static uint8_t count_plain(slice text) {
    uint8_t count = 0;
    for (size_t at = 0; at < text.size; count++) {
        utf8proc_int32_t character;
        utf8proc_ssize_t size =
            utf8proc_iterate((const uint8_t *)text.data + at, (utf8proc_ssize_t)(text.size - at), &character);
        if (size <= 0 || !character_is_plain((uint32_t)character)) return UINT8_MAX;
        at += (size_t)size;
    }
    return count;
}

static void sort_tokens(token_index *index) {
    for (uint32_t token = 0; token < index->count; token++) {
        slice text = text_of(index, token);
        if (text.size)
            index->sorted[index->sorted_count++] =
                (sorted_token){.token = token, .shared_bytes = 0, .plain_count = count_plain(text)};
    }
    qsort_r(index->sorted, index->sorted_count, sizeof *index->sorted, compare_tokens, index);
    for (uint32_t i = 1; i < index->sorted_count; i++) {
        slice before = text_of(index, index->sorted[i - 1].token);
        slice text = text_of(index, index->sorted[i].token);
        uint8_t *shared = &index->sorted[i].shared_bytes;
        while (*shared < MIN(before.size, text.size) && before.data[*shared] == text.data[*shared]) ++*shared;
    }
}

token_index *token_index_create(const char *text, const uint32_t *ends, uint32_t count, error *err) {
    token_index *index = alloc_zeroed(sizeof *index, err);
    if (!index) return NULL;
    size_t text_bytes = count ? ends[count - 1] : 0;
    index->count = count;
    index->text = alloc_zeroed(text_bytes, err);
    index->ends = alloc_array(count, sizeof *ends, err);
    index->sorted = alloc_array(count, sizeof *index->sorted, err);
    if (!index->text || !index->ends || !index->sorted) {
        token_index_destroy(index);
        return NULL;
    }
    if (text_bytes) memcpy(index->text, text, text_bytes);
    if (count) memcpy(index->ends, ends, count * sizeof *ends);
    sort_tokens(index);
    return index;
}

void token_index_destroy(token_index *index) {
    if (!index) return;
    free(index->text);
    free(index->ends);
    free(index->sorted);
    free(index);
}

/* Matches `text` from byte `matched` on, and returns how many of its bytes have matched then. */
static uint32_t match_rest(mask_scratch *scratch, const matcher *m, slice text, uint32_t matched) {
    for (; matched < text.size; matched++) {
        const matcher *from = matched ? &scratch->levels[matched - 1] : m;
        if (!matcher_step(&scratch->levels[matched], from, (uint8_t)text.data[matched])) break;
    }
    return matched;
}

bool token_index_allows(const token_index *index, const matcher *m, uint32_t token, mask_scratch *scratch) {
    slice text = token < index->count ? text_of(index, token) : (slice){0};
    return text.size && match_rest(scratch, m, text, 0) == text.size;
}

void token_index_mask(const token_index *index, const matcher *m, bool *allowed, mask_scratch *scratch) {
    memset(allowed, 0, index->count);
    uint32_t room = matcher_plain_room(m);
    uint32_t matched = 0;
    bool next_byte_fails = false;
    for (const sorted_token *t = index->sorted; t < index->sorted + index->sorted_count; t++) {
        if (next_byte_fails && t->shared_bytes > matched) continue;
        next_byte_fails = false;
        matched = MIN(matched, t->shared_bytes);
        if (t->plain_count > room) {
            slice text = text_of(index, t->token);
            matched = match_rest(scratch, m, text, matched);
            next_byte_fails = matched < text.size;
        }
        allowed[t->token] = !next_byte_fails;
    }
}
