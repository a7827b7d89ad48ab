#include "trace/trace.h"

#include "catalog/catalog.h"

#include <stdlib.h>
#include <string.h>

#define MOST_TRACE_BYTES GIB

static const char blanks[] = " \t\r";

typedef struct {
    char *rest, *line;
    uint32_t line_number;
} reader;

static bool next_line(reader *r) {
    while (r->rest) {
        r->line = strsep(&r->rest, "\n");
        r->line_number++;
        if (r->line[strspn(r->line, blanks)]) return true;
    }
    return false;
}

/* The line must hold exactly `count` numbers, each from `least` to `most`. */
static bool read_numbers(char *line, uint32_t *out, size_t count, int64_t least, int64_t most, error *err) {
    size_t found = 0;
    char *rest;
    for (char *word = strtok_r(line, blanks, &rest); word; word = strtok_r(NULL, blanks, &rest)) {
        int64_t number;
        if (!parse_integer(word, least, most, &number)) {
            return error_set(err, "'%.40s' is not a whole number from %" PRId64 " to %" PRId64, word, least, most);
        }
        if (found < count) out[found] = (uint32_t)number;
        found++;
    }
    return found == count || error_set(err, "it has %zu numbers, and needs %zu", found, count);
}

static bool read_shape(trace *t, reader *r, size_t file_bytes, error *err) {
    uint32_t shape[4] = {0};
    if (!next_line(r)) return error_set(err, "the file is empty");
    if (!read_numbers(r->line, shape, COUNT_OF(shape), 1, INT32_MAX, err)) {
        return error_prefix(err, "expected TOKENS LAYERS EXPERTS TOP_K");
    }
    *t = (trace){.token_count = shape[0], .layer_count = shape[1], .expert_count = shape[2], .top_k = shape[3]};
    if (t->layer_count > MOST_LAYERS || t->expert_count > MOST_EXPERTS || t->top_k > t->expert_count) {
        return error_set(err, "the limits are %d layers, %d experts, and a TOP_K of all of them", MOST_LAYERS,
                         MOST_EXPERTS);
    }
    uint64_t use_count = (uint64_t)t->token_count * t->layer_count * t->top_k;
    if (use_count > file_bytes) return error_set(err, "the file is too short for %u tokens", t->token_count);
    t->items = alloc_array(use_count, sizeof *t->items, err);
    return t->items != NULL;
}

static bool read_tokens(trace *t, reader *r, error *err) {
    size_t use_count = (size_t)t->layer_count * t->top_k;
    for (uint32_t token = 0; token < t->token_count; token++) {
        uint32_t *items = t->items + token * use_count;
        if (!next_line(r)) return error_set(err, "the file ends after %u of %u tokens", token, t->token_count);
        if (!read_numbers(r->line, items, use_count, 0, t->expert_count - 1, err)) return false;
        for (uint32_t use = 0; use < use_count; use++) items[use] = items[use] * t->layer_count + use / t->top_k;
    }
    return !next_line(r) || error_set(err, "there are more tokens than the %u of the first line", t->token_count);
}

static bool parse_trace(trace *t, buffer *text, const char *path, error *err) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    reader r = {.rest = text->data};
    if (text->size) {
        if (strlen(text->data) != text->size) return error_set(err, "%s: not UTF-8 text", path);
        if (strncmp(r.rest, byte_order_mark, strlen(byte_order_mark)) == 0) r.rest += strlen(byte_order_mark);
    }
    if (read_shape(t, &r, text->size, err) && read_tokens(t, &r, err)) return true;
    return error_prefix(err, "%s: line %u", path, MAX(r.line_number, 1));
}

bool trace_read(trace *t, const char *path, error *err) {
    *t = (trace){0};
    buffer text = {0};
    bool ok = buffer_read_file(&text, path, MOST_TRACE_BYTES, err) && parse_trace(t, &text, path, err);
    buffer_free(&text);
    return ok;
}

void trace_free(trace *t) {
    free(t->items);
    *t = (trace){0};
}
