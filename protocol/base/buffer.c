/* Slices and growing buffers. */
#include "base/base.h"
#include "base/meter.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

slice slice_of(const char *string) {
    return (slice){string, strlen(string)};
}

bool slice_is(slice s, const char *string) {
    return s.size == strlen(string) && (s.size == 0 || memcmp(s.data, string, s.size) == 0);
}

/* Makes room for `more` bytes and a terminator. */
static bool buffer_reserve(buffer *b, size_t more) {
    if (b->failed) return false;
    if (more < b->capacity - b->size) return true;
    size_t capacity = 2 * (b->size + more) + 32;
    bool may_grow = more < SIZE_MAX / 4 && meter_take(capacity - b->capacity);
    char *data = may_grow ? realloc(b->data, capacity) : NULL;
    if (!data) {
        b->failed = true;
        return false;
    }
    b->data = data;
    b->capacity = capacity;
    return true;
}

void buffer_append(buffer *b, const void *bytes, size_t size) {
    if (!buffer_reserve(b, size)) return;
    if (size) memcpy(b->data + b->size, bytes, size);
    b->size += size;
    b->data[b->size] = 0;
}

void buffer_printf(buffer *b, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (size < 0) {
        b->failed = true;
        return;
    }
    buffer_append(b, text, (size_t)size);
    free(text);
}

bool buffer_read_file(buffer *b, const char *path, size_t limit_bytes, error *err) {
    const char *name = path ? path : "standard input";
    FILE *file = path ? fopen(path, "rbe") : stdin;
    if (!file) return error_from_errno(err, "%s", name);

    char chunk[16384];
    size_t total = 0, size;
    do {
        size = fread(chunk, 1, sizeof chunk, file);
        buffer_append(b, chunk, size);
        total += size;
    } while (size == sizeof chunk && total <= limit_bytes);

    bool ok = !ferror(file) || error_from_errno(err, "%s", name);
    if (path) fclose(file);
    if (ok && total > limit_bytes) return error_set(err, "%s is longer than %s", name, size_format(limit_bytes).text);
    if (ok && b->failed) return error_set(err, "out of memory reading %s", name);
    return ok;
}

void buffer_free(buffer *b) {
    meter_give_back(b->capacity);
    free(b->data);
    *b = (buffer){0};
}
