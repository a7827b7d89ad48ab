/* Reads and checks a file's tokens and merges, and indexes them without copying their text. */
#include "text/tokenizer/vocabulary.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static size_t index_size(uint64_t token_count) {
    size_t size = 16;
    while (size < 2 * token_count) size *= 2;
    return size;
}

static uint64_t key_count(const gguf *g, const char *name) {
    const gguf_value *v = gguf_find_key(g, name);
    return v ? MIN(v->count, MOST_ENTRIES) : 0;
}

uint64_t tokenizer_heap_bytes(const gguf *g) {
    uint64_t tokens = key_count(g, KEY("tokens"));
    if (!tokens) return 0;
    uint64_t fixed = 256 * KIB; /* the struct, the compiled patterns and the allocator's rounding */
    return fixed + tokens * (sizeof(uint8_t *) + sizeof(uint8_t) + sizeof(uint32_t)) +
           index_size(tokens) * sizeof(uint32_t) + key_count(g, KEY("merges")) * sizeof(merge_rule) +
           2 * key_count(g, KEY("suppress_tokens")) * sizeof(uint32_t);
}

slice tokenizer_spelling(const tokenizer *t, uint32_t token) {
    if (token >= t->facts.token_count) return slice_of("");
    const uint8_t *cursor = t->spellings[token];
    return gguf_next_string(&cursor);
}

/* The index's entry that holds `spelling`, or the empty one where it belongs. `tag` gets the entry's bits of hash. */
static uint32_t *find_entry(const tokenizer *t, slice spelling, uint32_t *tag) {
    uint64_t hash = XXH3_64bits(spelling.data, spelling.size);
    *tag = (uint32_t)(hash >> 32) & ~(uint32_t)MOST_ENTRIES;
    for (;; hash++) {
        uint32_t *entry = &t->index[hash & t->index_mask];
        if (!*entry) return entry;
        if ((*entry ^ *tag) >> ID_BITS) continue;
        slice held = tokenizer_spelling(t, (*entry & MOST_ENTRIES) - 1);
        if (held.size == spelling.size && memcmp(held.data, spelling.data, held.size) == 0) return entry;
    }
}

uint32_t vocabulary_find(const tokenizer *t, slice spelling) {
    uint32_t tag;
    uint32_t entry = *find_entry(t, spelling, &tag);
    return entry ? (entry & MOST_ENTRIES) - 1 : NO_TOKEN;
}

int vocabulary_byte_of(slice spelling) {
    const char *s = spelling.data;
    if (spelling.size != 6 || memcmp(s, "<0x", 3) != 0 || s[5] != '>') return -1;
    return isxdigit((uint8_t)s[3]) && isxdigit((uint8_t)s[4]) ? (int)strtol(s + 3, NULL, 16) : -1;
}

static const gguf_value *find_strings(const gguf *g, const char *name, error *err) {
    const gguf_value *v = gguf_find_key(g, name);
    if (v && v->is_array && (v->type == GGUF_STRING || !v->count) && v->count <= MOST_ENTRIES) return v;
    error_set(err, "%s is missing, or not an array of up to %d strings", name, MOST_ENTRIES);
    return NULL;
}

static bool check_one_each(const tokenizer *t, const gguf_value *v, error *err) {
    if (v->count == t->facts.token_count) return true;
    return error_set(err, "%.*s has %" PRIu64 " entries for %u tokens", SLICE_ARGS(v->name), v->count,
                     t->facts.token_count);
}

static bool index_token(tokenizer *t, uint32_t id, error *err) {
    slice spelling = tokenizer_spelling(t, id);
    /* Ollama's converter leaves byte tokens unmarked. */
    if (t->types[id] == TYPE_NORMAL && !t->scheme->is_byte_level && vocabulary_byte_of(spelling) >= 0)
        t->types[id] = TYPE_BYTE;
    if (t->types[id] == TYPE_BYTE) {
        int byte = vocabulary_byte_of(spelling);
        if (byte < 0) return error_set(err, "byte token %u is '%.*s', not <0xHH>", id, SLICE_ARGS(spelling));
        t->byte_tokens[byte] = id;
    }
    if (!spelling.size) return true;

    uint32_t tag;
    uint32_t *entry = find_entry(t, spelling, &tag);
    if (*entry)
        return error_set(err, "tokens %u and %u are both '%.*s'", (*entry & MOST_ENTRIES) - 1, id,
                         SLICE_ARGS(spelling));
    *entry = tag | (id + 1);

    if (!type_is_special(t->types[id])) return true;
    if (spelling.size > MOST_SPECIAL_BYTES)
        return error_set(err, "special token %u is longer than %d bytes", id, MOST_SPECIAL_BYTES);
    t->special_starts[(uint8_t)spelling.data[0]] = true;
    t->special_ends[(uint8_t)spelling.data[spelling.size - 1]] = true;
    t->special_sizes[spelling.size] = true;
    return true;
}

static bool read_tokens(tokenizer *t, const gguf *g, error *err) {
    const gguf_value *tokens = find_strings(g, KEY("tokens"), err);
    const gguf_value *types = gguf_find_key(g, KEY("token_type"));
    if (!tokens) return false;
    if (!tokens->count) return error_set(err, KEY("tokens") " is empty");
    uint32_t count = (uint32_t)tokens->count;
    t->facts.token_count = count;
    if (types && !check_one_each(t, types, err)) return false;

    t->index_mask = index_size(count) - 1;
    t->index = alloc_array(t->index_mask + 1, sizeof *t->index, err);
    t->spellings = alloc_array(count, sizeof *t->spellings, err);
    t->types = alloc_array(count, sizeof *t->types, err);
    if (!t->index || !t->spellings || !t->types) return false;
    for (size_t byte = 0; byte < COUNT_OF(t->byte_tokens); byte++) t->byte_tokens[byte] = NO_TOKEN;

    const uint8_t *cursor = tokens->data;
    for (uint32_t id = 0; id < count; id++) {
        int64_t type = TYPE_NORMAL;
        if (types && (!gguf_integer(types, id, &type) || type < TYPE_NORMAL || type > TYPE_BYTE))
            return error_set(err, KEY("token_type") " of token %u is not an integer from 1 to 6", id);
        t->types[id] = (uint8_t)type;
        t->spellings[id] = cursor;
        gguf_next_string(&cursor);
        if (!index_token(t, id, err)) return error_prefix(err, KEY("tokens"));
    }
    return true;
}

static bool read_scores(tokenizer *t, const gguf *g, error *err) {
    t->scores = gguf_find_key(g, KEY("scores"));
    if (!t->scores) return error_set(err, KEY("scores") " is missing");
    if (!check_one_each(t, t->scores, err)) return false;
    for (uint32_t id = 0; id < t->facts.token_count; id++) {
        double score;
        if (!gguf_real(t->scores, id, &score) || isnan(score))
            return error_set(err, KEY("scores") " of token %u is not a number", id);
    }
    return true;
}

static bool index_merge(tokenizer *t, uint32_t rank, slice merge, buffer *joined, error *err) {
    const char *space = merge.size > 2 ? memchr(merge.data + 1, ' ', merge.size - 2) : NULL;
    if (!space) return error_set(err, KEY("merges") " entry %u, '%.*s', is not a pair", rank, SLICE_ARGS(merge));
    size_t left_bytes = (size_t)(space - merge.data);
    joined->size = 0;
    buffer_append(joined, merge.data, left_bytes);
    buffer_append(joined, space + 1, merge.size - left_bytes - 1);
    if (joined->failed) return error_set(err, "out of memory reading " KEY("merges"));

    uint32_t token = vocabulary_find(t, (slice){joined->data, joined->size});
    if (token == NO_TOKEN)
        return error_set(err, KEY("merges") " entry %u, '%.*s', makes no token", rank, SLICE_ARGS(merge));
    t->merges[rank] = (merge_rule){.left_bytes = (uint32_t)left_bytes, .next = t->last_merges[token]};
    t->last_merges[token] = rank + 1;
    return true;
}

static bool read_merges(tokenizer *t, const gguf *g, error *err) {
    const gguf_value *merges = find_strings(g, KEY("merges"), err);
    if (!merges) return false;
    t->merges = alloc_array(merges->count, sizeof *t->merges, err);
    t->last_merges = alloc_array(t->facts.token_count, sizeof *t->last_merges, err);

    bool ok = t->merges && t->last_merges;
    buffer joined = {0};
    const uint8_t *cursor = merges->data;
    for (uint32_t rank = 0; ok && rank < merges->count; rank++)
        ok = index_merge(t, rank, gguf_next_string(&cursor), &joined, err);
    buffer_free(&joined);
    return ok;
}

static bool read_vocabulary(tokenizer *t, const gguf *g, error *err) {
    if (!scheme_select(t, g, err) || !read_tokens(t, g, err)) return false;
    bool ok = t->scheme->uses_scores ? read_scores(t, g, err) : read_merges(t, g, err);
    return ok && vocabulary_read_facts(t, g, err);
}

tokenizer *tokenizer_create(const gguf *g, error *err) {
    tokenizer *t = alloc_zeroed(sizeof *t, err);
    if (t && read_vocabulary(t, g, err)) return t;
    tokenizer_destroy(t);
    return NULL;
}

void tokenizer_destroy(tokenizer *t) {
    if (!t) return;
    for (int i = 0; i < MOST_PATTERNS; i++) pcre2_code_free(t->patterns[i]);
    token_list_free(&t->facts.ends);
    token_list_free(&t->facts.suppressed);
    free(t->spellings);
    free(t->types);
    free(t->index);
    free(t->merges);
    free(t->last_merges);
    free(t);
}
