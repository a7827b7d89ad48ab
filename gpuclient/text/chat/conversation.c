/* Reading and building the JSON of messages. */
#include "text/chat/conversation.h"
#include "base/meter.h"

#include <string.h>

json_t *json_of_text(slice bytes) {
    buffer valid = {0};
    utf8_stream stream = {0};
    utf8_stream_write(&stream, bytes, &valid);
    utf8_stream_flush(&stream, &valid);
    json_t *string = valid.failed ? NULL : json_stringn(valid.size ? valid.data : "", valid.size);
    buffer_free(&valid);
    return string;
}

/* Feeds jansson. The text ends early once the meter is spent, since some of its allocations cannot be refused. */
static size_t read_text(void *to, size_t most_bytes, void *owner) {
    slice *rest = owner;
    size_t size = meter_is_spent() ? 0 : MIN(most_bytes, rest->size);
    memcpy(to, rest->data, size);
    *rest = (slice){rest->data + size, rest->size - size};
    return size;
}

json_t *json_of_source(slice source, size_t flags, json_error_t *fault) {
    return json_load_callback(read_text, &source, flags, fault);
}

slice conversation_text(const json_t *message, const char *key) {
    const json_t *text = json_object_get(message, key);
    return json_is_string(text) ? (slice){json_string_value(text), json_string_length(text)} : slice_of("");
}

bool conversation_has_role(const json_t *message, const char *role) {
    return slice_is(conversation_text(message, "role"), role);
}

bool conversation_set(json_t *object, const char *key, json_t *member, error *err) {
    if (json_object_set_new(object, key, member) == 0) return true;
    return error_of_memory(err);
}

bool conversation_append(json_t *array, json_t *item, error *err) {
    if (json_array_append_new(array, item) == 0) return true;
    return error_of_memory(err);
}

bool conversation_set_text(json_t *object, const char *key, buffer *text, error *err) {
    json_t *member = text->failed ? NULL : json_stringn(text->size ? text->data : "", text->size);
    buffer_free(text);
    return conversation_set(object, key, member, err);
}

void conversation_join(buffer *text, const char *separator, slice more) {
    if (text->size && more.size) buffer_printf(text, "%s", separator);
    buffer_append(text, more.data, more.size);
}
