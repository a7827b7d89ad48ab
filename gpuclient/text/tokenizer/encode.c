/* Cuts a text at its special tokens, and what lies between into the words that merge.c encodes. */
#include "text/tokenizer/vocabulary.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const tokenizer *t;
    const char *text;
    const uint8_t *is_data; /* or NULL */
    bool parses_specials;
    token_list *out;
    error *err;

    char *valid; /* the text for the patterns to read, with a control character for each invalid byte */
    pcre2_match_data *match;
    pcre2_match_context *limits;
    merger merger;
} encoder;

/* Splits the text by pattern `level`. Both its matches and the gaps between them go on to the next pattern. */
static bool encode_words(encoder *e, size_t from, size_t to, int level) {
    if (from == to) return true;
    if (level == MOST_PATTERNS || !e->t->patterns[level])
        return merger_encode(&e->merger, e->t, (slice){e->text + from, to - from}, e->out, e->err);

    while (from < to) {
        int result = pcre2_match(e->t->patterns[level], (PCRE2_SPTR)e->valid + from, to - from, 0,
                                 PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, e->match, e->limits);
        if (result == PCRE2_ERROR_NOMATCH) break;
        if (result < 0) return error_set(e->err, "splitting the text failed with PCRE2 error %d", result);
        const PCRE2_SIZE *span = pcre2_get_ovector_pointer(e->match);
        size_t start = from + span[0];
        size_t end = from + span[1];
        if (!encode_words(e, from, start, level + 1) || !encode_words(e, start, end, level + 1)) return false;
        from = end;
    }
    return encode_words(e, from, to, level + 1);
}

static uint32_t special_at(const encoder *e, size_t at, size_t size) {
    const tokenizer *t = e->t;
    const uint8_t *bytes = (const uint8_t *)e->text + at;
    if (!t->special_starts[bytes[0]] || !t->special_ends[bytes[size - 1]]) return NO_TOKEN;
    uint32_t token = vocabulary_find(t, (slice){e->text + at, size});
    if (token == NO_TOKEN || !type_is_special(t->types[token])) return NO_TOKEN;
    bool is_user_defined = t->types[token] == TYPE_USER_DEFINED;
    if (!is_user_defined && !e->parses_specials) return NO_TOKEN;

    /* User-defined runs of white space are allowed in data: they are no markup, and the model saw code with them. */
    bool is_blank = is_user_defined, touches_data = false;
    for (size_t i = 0; e->is_data && i < size; i++) {
        is_blank &= isspace(bytes[i]) != 0;
        touches_data |= e->is_data[at + i] != 0;
    }
    return touches_data && !is_blank ? NO_TOKEN : token;
}

/* Longer special tokens win: this cuts out those of the largest size up to `most_bytes`, and recurses on the gaps. */
static bool encode_span(encoder *e, size_t from, size_t to, size_t most_bytes) {
    size_t size = MIN(most_bytes, to - from);
    while (size && !e->t->special_sizes[size]) size--;
    if (!size) return encode_words(e, from, to, 0);

    size_t at = from;
    while (at + size <= to) {
        uint32_t token = special_at(e, at, size);
        if (token == NO_TOKEN) {
            at++;
            continue;
        }
        if (!encode_span(e, from, at, size - 1)) return false;
        token_list_append(e->out, token);
        at += size;
        from = at;
    }
    return encode_span(e, from, to, size - 1);
}

static bool prepare_patterns(encoder *e, size_t size) {
    e->valid = meter_take(size) ? alloc_zeroed(size, e->err) : NULL;
    e->match = pcre2_match_data_create(1, NULL);
    e->limits = pcre2_match_context_create(NULL);
    if (!e->valid || !e->match || !e->limits) return error_set(e->err, "out of memory for a text of %zu bytes", size);
    pcre2_set_match_limit(e->limits, UINT32_MAX); /* the patterns are linear, but a word may be long */

    memset(e->valid, '\1', size);
    for (size_t at = 0; at < size;) {
        size_t bytes = character_bytes(e->text + at, size - at);
        memcpy(e->valid + at, e->text + at, bytes);
        at += MAX(bytes, 1);
    }
    return true;
}

static bool encode(const tokenizer *t, slice text, const uint8_t *is_data, unsigned flags, token_list *out,
                   error *err) {
    if (text.size > GIB) return error_set(err, "the text is longer than 1 GiB");
    encoder e = {.t = t,
                 .text = text.data,
                 .is_data = is_data,
                 .parses_specials = flags & ENCODE_SPECIALS,
                 .out = out,
                 .err = err};
    bool adds_bos = (flags & ENCODE_BOS) && t->facts.adds_bos;
    if (adds_bos) token_list_append(out, t->facts.bos);
    size_t first = out->count;

    bool ok = prepare_patterns(&e, text.size) && encode_span(&e, 0, text.size, MOST_SPECIAL_BYTES);
    bool has_second_bos = adds_bos && first < out->count && out->ids[first] == t->facts.bos;
    if (has_second_bos) {
        out->count--;
        memmove(out->ids + first, out->ids + first + 1, (out->count - first) * sizeof *out->ids);
    }
    if (e.valid) meter_give_back(text.size);
    free(e.valid);
    pcre2_match_data_free(e.match);
    pcre2_match_context_free(e.limits);
    merger_free(&e.merger);
    if (ok && out->failed) return error_set(err, "out of memory for the text's tokens");
    return ok;
}

bool tokenizer_encode(const tokenizer *t, slice text, unsigned flags, token_list *out, error *err) {
    return encode(t, text, NULL, flags, out, err);
}

bool tokenizer_encode_marked(const tokenizer *t, slice text, const uint8_t *is_data, token_list *out, error *err) {
    return encode(t, text, is_data, ENCODE_BOS | ENCODE_SPECIALS, out, err);
}
