#include "base/base.h"
#include "base/meter.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *alloc_array(size_t count, size_t item_bytes, error *err) {
    void *memory = calloc(MAX(count, 1), MAX(item_bytes, 1));
    if (memory) return memory;
    error_set(err, "out of memory for %zu items of %zu bytes", count, item_bytes);
    error_add_limits_of(err, ENOMEM);
    return NULL;
}

void *alloc_zeroed(size_t bytes, error *err) {
    return alloc_array(1, bytes, err);
}

void *arena_take(arena *a, uint64_t count, uint64_t item_bytes) {
    uintptr_t address = (a->base ? (uintptr_t)a->base : PAGE_BYTES) + a->used_bytes;
    a->used_bytes += ROUND_UP(count * item_bytes, 256);
    a->peak_bytes = MAX(a->peak_bytes, a->used_bytes);
    return (void *)address;
}

slice slice_of(const char *string) {
    return (slice){string, strlen(string)};
}

bool slice_is(slice s, const char *string) {
    return s.size == strlen(string) && (s.size == 0 || memcmp(s.data, string, s.size) == 0);
}

static bool buffer_reserve(buffer *b, size_t more) {
    if (b->failed) return false;
    if (more < b->capacity - b->size) return true;
    size_t capacity = 2 * (b->size + more) + 32;
    char *data = more < SIZE_MAX / 4 && meter_take(capacity - b->capacity) ? realloc(b->data, capacity) : NULL;
    b->failed = !data;
    if (!data) return false;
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

    char piece[16384];
    size_t total = 0, size;
    do {
        size = fread(piece, 1, sizeof piece, file);
        buffer_append(b, piece, size);
        total += size;
    } while (size == sizeof piece && total <= limit_bytes);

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

size_text size_format(uint64_t bytes) {
    size_text out;
    if (bytes >= 10 * GIB) {
        snprintf(out.text, sizeof out.text, "%.1f GiB", (double)bytes / GIB);
    } else if (bytes >= MIB) {
        snprintf(out.text, sizeof out.text, "%.1f MiB", (double)bytes / MIB);
    } else if (bytes >= KIB) {
        snprintf(out.text, sizeof out.text, "%.1f KiB", (double)bytes / KIB);
    } else {
        snprintf(out.text, sizeof out.text, "%u B", (unsigned)bytes);
    }
    return out;
}
