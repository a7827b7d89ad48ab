/* Byte-pair encoding of one word: keep joining the best adjacent pair. A heap makes that n log n, which matters since a
 * word may be a whole text. A pair that has lost a half to a neighbour stays in the heap, and is skipped
 * when popped. */
#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>

#define NO_SYMBOL UINT32_MAX

/* A run of the spelt word, in a linked list. Its size is 0 once it has joined the symbol before it. */
typedef struct symbol {
    uint32_t start, size, previous, next;
} symbol;

typedef struct pair {
    float cost;
    uint32_t left, size;
} pair;

/* Each join pops one pair and pushes at most two, so the heap never holds more than two for each symbol. */
#define SYMBOL_BYTES (sizeof(symbol) + 2 * sizeof(pair))

static bool goes_before(pair a, pair b) {
    return a.cost < b.cost || (a.cost == b.cost && a.left < b.left);
}

static void push(merger *m, pair p) {
    size_t at = m->heap_count++;
    while (at) {
        size_t parent = (at - 1) / 2;
        if (!goes_before(p, m->heap[parent])) break;
        m->heap[at] = m->heap[parent];
        at = parent;
    }
    m->heap[at] = p;
}

static pair pop(merger *m) {
    pair best = m->heap[0];
    pair last = m->heap[--m->heap_count];
    size_t at = 0;
    while (2 * at + 1 < m->heap_count) {
        size_t child = 2 * at + 1;
        if (child + 1 < m->heap_count && goes_before(m->heap[child + 1], m->heap[child])) child++;
        if (!goes_before(m->heap[child], last)) break;
        m->heap[at] = m->heap[child];
        at = child;
    }
    m->heap[at] = last;
    return best;
}

/* Text that was not cut out as a special token must not become one by merging. */
static uint32_t find_normal(const merger *m, const tokenizer *t, size_t start, size_t size) {
    uint32_t token = vocabulary_find(t, (slice){m->spelt.data + start, size});
    return token != NO_TOKEN && t->types[token] == TYPE_NORMAL ? token : NO_TOKEN;
}

static void offer_pair(merger *m, const tokenizer *t, uint32_t left) {
    if (left == NO_SYMBOL || m->symbols[left].next == NO_SYMBOL) return;
    const symbol *s = &m->symbols[left];
    uint32_t size = s->size + m->symbols[s->next].size;
    uint32_t token = find_normal(m, t, s->start, size);
    if (token == NO_TOKEN) return;

    double score;
    if (gguf_real(t->scores, token, &score)) {
        push(m, (pair){.cost = (float)-score, .left = left, .size = size});
        return;
    }
    uint32_t earliest = 0;
    for (uint32_t at = t->last_merges[token]; at; at = t->merges[at - 1].next) {
        if (t->merges[at - 1].left_bytes == s->size) earliest = at;
    }
    if (earliest) push(m, (pair){.cost = (float)earliest, .left = left, .size = size});
}

static void join_pairs(merger *m, const tokenizer *t) {
    while (m->heap_count) {
        pair p = pop(m);
        symbol *left = &m->symbols[p.left];
        if (!left->size || left->next == NO_SYMBOL) continue;
        symbol *right = &m->symbols[left->next];
        if (left->size + right->size != p.size) continue;

        left->size = p.size;
        left->next = right->next;
        right->size = 0;
        if (left->next != NO_SYMBOL) m->symbols[left->next].previous = p.left;
        offer_pair(m, t, left->previous);
        offer_pair(m, t, p.left);
    }
}

static void release(merger *m) {
    meter_give_back(m->capacity * SYMBOL_BYTES);
    free(m->symbols);
    free(m->heap);
    m->symbols = NULL;
    m->heap = NULL;
    m->capacity = 0;
}

static bool reserve(merger *m, size_t symbol_count, error *err) {
    if (symbol_count <= m->capacity) return true;
    release(m);
    if (!meter_take(symbol_count * SYMBOL_BYTES)) {
        error_set(err, "out of memory for a word of %zu characters", symbol_count);
        return false;
    }
    m->capacity = symbol_count;
    m->symbols = alloc_array(symbol_count, sizeof *m->symbols, err);
    m->heap = alloc_array(2 * symbol_count, sizeof *m->heap, err);
    if (m->symbols && m->heap) return true;
    release(m);
    return false;
}

/* A symbol starts as one character, or as one byte that is not UTF-8. */
static uint32_t first_symbol_bytes(const merger *m, size_t at) {
    size_t size = character_bytes(m->spelt.data + at, m->spelt.size - at);
    return (uint32_t)MAX(size, 1);
}

static size_t count_symbols(const merger *m) {
    size_t count = 0;
    for (size_t at = 0; at < m->spelt.size; at += first_symbol_bytes(m, at)) count++;
    return count;
}

static void start_symbols(merger *m, const tokenizer *t) {
    uint32_t count = 0;
    for (uint32_t at = 0; at < m->spelt.size; count++) {
        uint32_t size = first_symbol_bytes(m, at);
        m->symbols[count] = (symbol){.start = at,
                                     .size = size,
                                     .previous = count ? count - 1 : NO_SYMBOL,
                                     .next = at + size < m->spelt.size ? count + 1 : NO_SYMBOL};
        at += size;
    }
    for (uint32_t i = 0; i < count; i++) offer_pair(m, t, i);
}

static bool emit(const merger *m, const tokenizer *t, const symbol *s, token_list *out, error *err) {
    uint32_t token = find_normal(m, t, s->start, s->size);
    if (token != NO_TOKEN) {
        token_list_append(out, token);
        return true;
    }
    /* refact has no token for a few bytes that valid UTF-8 never holds, and its own tokenizer drops them. */
    if (t->scheme->is_byte_level) return true;
    for (uint32_t i = 0; i < s->size; i++) {
        uint8_t byte = (uint8_t)m->spelt.data[s->start + i];
        if (t->byte_tokens[byte] == NO_TOKEN) return error_set(err, "the vocabulary cannot spell byte 0x%02X", byte);
        token_list_append(out, t->byte_tokens[byte]);
    }
    return true;
}

bool merger_encode(merger *m, const tokenizer *t, slice word, token_list *out, error *err) {
    m->spelt.size = 0;
    if (t->adds_space) scheme_spell(t->scheme, slice_of(" "), &m->spelt);
    scheme_spell(t->scheme, word, &m->spelt);
    if (m->spelt.failed) return error_set(err, "out of memory for a word of %zu bytes", word.size);

    bool tries_whole = t->scheme->ignores_merges == IGNORE_ALWAYS ||
                       (t->scheme->ignores_merges == IGNORE_FOR_NEWLINES && *word.data == '\n');
    uint32_t whole = tries_whole ? find_normal(m, t, 0, m->spelt.size) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        token_list_append(out, whole);
        return true;
    }

    bool surely_fits = word.size < m->capacity;
    if (!surely_fits && !reserve(m, count_symbols(m), err)) return false;
    start_symbols(m, t);
    join_pairs(m, t);
    for (uint32_t at = 0; at != NO_SYMBOL; at = m->symbols[at].next) {
        if (!emit(m, t, &m->symbols[at], out, err)) return false;
    }
    return true;
}

void merger_free(merger *m) {
    buffer_free(&m->spelt);
    release(m);
}
