/* Clients follow OpenAI's API, and templates the conventions of transformers. This bridges the two. */
#include "chat/conversation.h"

#include <ctype.h>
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

slice conversation_text(const json_t *message, const char *key) {
    const json_t *text = json_object_get(message, key);
    return json_is_string(text) ? (slice){json_string_value(text), json_string_length(text)} : slice_of("");
}

bool conversation_has_role(const json_t *message, const char *role) {
    return slice_is(conversation_text(message, "role"), role);
}

static bool set_member(json_t *object, const char *key, json_t *member, error *err) {
    return json_object_set_new(object, key, member) == 0 || error_set(err, "out of memory");
}

/* Frees `text`. */
static bool set_content(json_t *message, buffer *text, error *err) {
    json_t *content = text->failed ? NULL : json_stringn(text->size ? text->data : "", text->size);
    buffer_free(text);
    return set_member(message, "content", content, err);
}

static void append_paragraph(buffer *text, const char *separator, slice more) {
    if (text->size && more.size) buffer_printf(text, "%s", separator);
    buffer_append(text, more.data, more.size);
}

/* Text that is no JSON object is kept: a client sends back whatever the model wrote, even a call cut short. */
static bool parse_arguments(json_t *call, template_limits limits, error *err) {
    json_t *function = json_object_get(call, "function"), *holder = function ? function : call;
    json_t *source = json_object_get(holder, "arguments");
    if (!json_is_string(source)) return true;
    size_t size = json_string_length(source);
    json_t *parsed = size ? json_loadb(json_string_value(source), size, JSON_ALLOW_NUL, NULL) : json_object();
    if (json_is_object(parsed)) return set_member(holder, "arguments", parsed, err);
    json_decref(parsed);
    return !limits.needs_object_arguments ||
           set_member(holder, "arguments", json_pack("{sO}", "unparsed", source), err);
}

/* Many templates drop a list of parts, or print it as Python would. */
static bool join_parts(json_t *message, const json_t *parts, error *err) {
    buffer text = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        if (!json_is_string(json_object_get(part, "text"))) {
            buffer_free(&text);
            return error_set(err, "content[%zu], of type '%.*s', has no text; only text is supported", i,
                             SLICE_ARGS(conversation_text(part, "type")));
        }
        append_paragraph(&text, "\n", conversation_text(part, "text"));
    }
    return set_content(message, &text, err);
}

/* Claude Code stamps each request with a new value there, which would leave no prefix to reuse. */
static bool settle_billing_header(json_t *message, error *err) {
    static const char header[] = "x-anthropic-billing-header:", field[] = "cch=";
    slice content = conversation_text(message, "content");
    if (strncmp(content.data, header, strlen(header)) != 0) return true;
    const char *value = memmem(content.data, strcspn(content.data, "\n"), field, strlen(field));
    if (!value) return true;
    const char *end = value += strlen(field);
    while (isalnum((uint8_t)*end)) end++;

    buffer text = {0};
    buffer_append(&text, content.data, (size_t)(value - content.data));
    buffer_printf(&text, "00000");
    buffer_append(&text, end, content.size - (size_t)(end - content.data));
    return set_content(message, &text, err);
}

static bool clean_message(json_t *message, template_limits limits, error *err) {
    if (!json_is_string(json_object_get(message, "role"))) return error_set(err, "it is not an object with a role");
    if (conversation_has_role(message, "developer") && !set_member(message, "role", json_string("system"), err))
        return false;

    const json_t *content = json_object_get(message, "content");
    if (!content || json_is_null(content) || json_is_array(content)) {
        if (!join_parts(message, content, err)) return false;
    } else if (!json_is_string(content)) {
        return error_set(err, "its content is neither text nor a list of parts");
    }
    if (conversation_has_role(message, "system") && !settle_billing_header(message, err)) return false;

    const json_t *calls = json_object_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        if (!parse_arguments(json_array_get(calls, i), limits, err)) return false;
    }
    return true;
}

static bool merge_content(json_t *into, const json_t *message, error *err) {
    buffer text = {0};
    append_paragraph(&text, "", conversation_text(into, "content"));
    append_paragraph(&text, "\n\n", conversation_text(message, "content"));
    return set_content(into, &text, err);
}

static bool attach_result(json_t *caller, const json_t *message, error *err) {
    const json_t *calls = json_object_get(caller, "tool_calls");
    json_t *name = json_object_get(message, "name");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        if (json_equal(json_object_get(call, "id"), json_object_get(message, "tool_call_id")))
            name = json_object_get(json_object_get(call, "function"), "name");
    }
    if (!json_is_array(json_object_get(caller, "tool_responses")) &&
        !set_member(caller, "tool_responses", json_array(), err))
        return false;
    json_t *result = json_pack("{s:O*,s:O}", "name", name, "response", json_object_get(message, "content"));
    return json_array_append_new(json_object_get(caller, "tool_responses"), result) == 0 ||
           error_set(err, "out of memory");
}

static bool add_message(json_t *clean, json_t *message, template_limits limits, error *err) {
    if (!clean_message(message, limits, err)) return false;
    json_t *last = json_array_get(clean, json_array_size(clean) - 1);
    if (limits.has_one_system_message && last && conversation_has_role(message, "system")) {
        if (conversation_has_role(last, "system")) return merge_content(last, message, err);
        if (!set_member(message, "role", json_string("user"), err)) return false;
    }
    if (limits.lacks_tool_role && conversation_has_role(message, "tool") && conversation_has_role(last, "assistant"))
        return attach_result(last, message, err);
    return json_array_append(clean, message) == 0 || error_set(err, "out of memory");
}

json_t *conversation_clean(const json_t *messages, template_limits limits, error *err) {
    if (!json_is_array(messages)) {
        error_set(err, "the messages are not an array");
        return NULL;
    }
    json_t *copy = json_deep_copy(messages), *clean = json_array();
    bool ok = (copy && clean) || error_set(err, "out of memory");
    for (size_t i = 0; ok && i < json_array_size(copy); i++)
        ok = add_message(clean, json_array_get(copy, i), limits, err) || error_prefix(err, "messages[%zu]", i);
    json_decref(copy);
    if (ok) return clean;
    json_decref(clean);
    return NULL;
}
