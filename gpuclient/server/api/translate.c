/* Builds a conversation in the form of chat completions, for the APIs that have another. */
#include "server/api/generation.h"
#include "text/chat/chat.h"

json_t *add_message(generation *g, const char *role) {
    append_item(g->exchange, g->messages, json_pack("{ss}", "role", role));
    return json_array_get(g->messages, json_array_size(g->messages) - 1);
}

void add_tool_result(generation *g, json_t *call_id, json_t *content) {
    json_t *message = add_message(g, "tool");
    if (call_id) set_member(g->exchange, message, "tool_call_id", json_incref(call_id));
    add_message_parts(g->exchange, message, content);
}

void add_function(generation *g, json_t *name, json_t *description, json_t *parameters) {
    if (!g->tools) g->tools = json_array();
    append_item(g->exchange, g->tools,
                json_pack("{ss s{sO sO* sO*}}", "type", "function", "function", "name", name, "description",
                          description, "parameters", parameters));
}

void drop_redefined_functions(generation *g) {
    if (!g->tools || g->exchange->refusal) return;
    json_t *by_name = json_object();
    json_t *tool;
    for (size_t i = 0; i < json_array_size(g->tools); i++) {
        tool = json_array_get(g->tools, i);
        const json_t *name = json_object_get(json_object_get(tool, "function"), "name");
        set_member(g->exchange, by_name, json_string_value(name), json_incref(tool));
    }
    json_array_clear(g->tools);
    const char *key;
    json_object_foreach(by_name, key, tool) append_item(g->exchange, g->tools, json_incref(tool));
    json_decref(by_name);
}

static json_t *list_in(exchange *x, json_t *message, const char *key) {
    if (!json_object_get(message, key)) set_member(x, message, key, json_array());
    return json_object_get(message, key);
}

static json_t *print_scalar(const json_t *scalar) {
    buffer text = {0};
    json_t *printed = jinja_print_json(scalar, &text, &(error){0}) ? text_json(&text) : NULL;
    buffer_free(&text);
    return printed;
}

void add_message_parts(exchange *x, json_t *message, json_t *content) {
    json_t *parts = list_in(x, message, "content");
    if (json_is_string(content)) append_item(x, parts, json_pack("{sO}", "text", content));
    if (json_is_object(content)) append_item(x, parts, json_incref(content));
    if (json_is_number(content) || json_is_boolean(content)) append_item(x, parts, print_scalar(content));
    if (json_is_array(content) && json_array_extend(parts, content)) refuse_for_memory(x);
}

void add_message_reasoning(exchange *x, json_t *message, json_t *text) {
    if (text) append_item(x, list_in(x, message, "reasoning_content"), json_incref(text));
}

void join_reasoning(generation *g) {
    for (size_t i = 0; i < json_array_size(g->messages); i++) {
        json_t *message = json_array_get(g->messages, i);
        json_t *texts = json_object_get(message, "reasoning_content");
        buffer joined = {0};
        for (size_t k = 0; k < json_array_size(texts); k++) {
            if (k) buffer_printf(&joined, "\n");
            buffer_append(&joined, json_string_value(json_array_get(texts, k)),
                          json_string_length(json_array_get(texts, k)));
        }
        if (texts) set_member(g->exchange, message, "reasoning_content", text_json(&joined));
        buffer_free(&joined);
    }
}

void add_message_call(exchange *x, json_t *message, json_t *id, json_t *name, json_t *arguments) {
    append_item(x, list_in(x, message, "tool_calls"),
                json_pack("{sO* ss s{sO sO*}}", "id", id, "type", "function", "function", "name", name, "arguments",
                          arguments));
}

void name_messages(generation *g, size_t first, json_t *name) {
    for (size_t i = first; i < json_array_size(g->messages); i++)
        set_member(g->exchange, json_array_get(g->messages, i), CHAT_PLACE_KEY, json_incref(name));
    json_decref(name);
}

void close_last_turn(generation *g) {
    set_member(g->exchange, g->variables, "add_generation_prompt", json_true());
}
