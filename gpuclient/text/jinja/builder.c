/* Appends texts, with their origins, to a builder in the arena or to the render's output. */
#include "text/jinja/watch.h"

#include <string.h>
#include <utf8proc.h>

static void grow(machine *m, builder *b, size_t more) {
    size_t capacity = b->size + MAX(b->size / 2, more) + 32;
    origin *origins = machine_alloc(m, capacity * (sizeof(origin) + 1));
    char *data = (char *)(origins + capacity);
    if (b->data) {
        memcpy(data, b->data, b->size);
        memcpy(origins, b->origins, b->size * sizeof(origin));
    }
    *b = (builder){.data = data, .origins = origins, .size = b->size, .capacity = capacity};
}

static void add_to_output(machine *m, jinja_output *out, text t) {
    size_t start = out->text.size;
    machine_count_output(m, 2 * t.size);
    buffer_append(&out->text, t.data, t.size);
    buffer_append(&out->is_data, t.data, t.size); /* only to make room */
    if (out->text.failed || out->is_data.failed) machine_fail(m, "out of memory");
    char *is_data = out->is_data.data + start;
    for (size_t at = 0; at < t.size; at++) is_data[at] = (char)(text_origin(t, at) != ORIGIN_TEMPLATE);
    watcher_credit(m, t);
}

void builder_add(machine *m, builder *b, text t) {
    if (!t.size) return;
    if (b->sink) {
        add_to_output(m, b->sink, t);
        b->size += t.size;
        return;
    }
    if (!b->data || t.size > b->capacity - b->size) grow(m, b, t.size);
    memcpy(b->data + b->size, t.data, t.size);
    origin *origins = b->origins + b->size;
    if (t.origins) {
        memcpy(origins, t.origins, t.size * sizeof(origin));
    } else {
        for (size_t at = 0; at < t.size; at++) origins[at] = t.origin;
    }
    b->size += t.size;
}

void builder_add_string(machine *m, builder *b, const char *string, origin from) {
    builder_add(m, b, text_of(slice_of(string), from));
}

void builder_add_code(machine *m, builder *b, int32_t code, origin from) {
    uint8_t bytes[4];
    size_t size = (size_t)utf8proc_encode_char(code, bytes);
    builder_add(m, b, text_of((slice){(const char *)bytes, size}, from));
}

text builder_text(const builder *b) {
    return (text){.data = b->size ? b->data : "", .size = b->size, .origins = b->origins};
}
