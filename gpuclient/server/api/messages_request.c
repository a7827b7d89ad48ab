/* Reads a request of Anthropic's messages. */
#include "server/api/generation.h"

#include <string.h>

enum { DEFAULT_MAX_TOKENS = 4096 };

static void read_tool(generation *g, const json_t *tool) {
    exchange *x = g->exchange;
    const char *type = field_word(x, tool, "type");
    if (*type && strcmp(type, "custom") != 0) {
        note_once(x, "a hosted tool is left out", type);
        return;
    }
    add_function(g, field_needed(x, tool, "name", AS_STRING), field(x, tool, "description", AS_STRING),
                 field(x, tool, "input_schema", AS_OBJECT));
}

static void read_tools(generation *g) {
    exchange *x = g->exchange;
    const json_t *tools = field(x, x->body, "tools", AS_ARRAY);
    for (size_t i = 0; i < json_array_size(tools); i++) read_tool(g, json_array_get(tools, i));
}

static void read_result(generation *g, const json_t *block) {
    exchange *x = g->exchange;
    add_tool_result(g, field(x, block, "tool_use_id", AS_STRING), NULL);
    json_t *message = json_array_get(g->messages, json_array_size(g->messages) - 1);
    if (field_flag(x, block, "is_error", false)) {
        json_t *warning = json_string("[error]");
        add_message_parts(x, message, warning);
        json_decref(warning);
    }
    add_message_parts(x, message, field(x, block, "content", AS_ANYTHING));
}

/* Any block but a call or a thought is a part of the message's content, which the chat module turns into text. */
static void read_block(generation *g, json_t *message, json_t *block) {
    exchange *x = g->exchange;
    const char *type = json_string_value(field_needed(x, block, "type", AS_STRING));
    if (!type) return;
    if (strcmp(type, "text") == 0) {
        add_message_parts(x, message, field_needed(x, block, "text", AS_STRING));
    } else if (strcmp(type, "thinking") == 0) {
        add_message_reasoning(x, message, field(x, block, "thinking", AS_STRING));
    } else if (strcmp(type, "tool_use") == 0) {
        json_t *name = field_needed(x, block, "name", AS_STRING);
        json_t *input = field(x, block, "input", AS_ANYTHING);
        add_message_call(x, message, field(x, block, "id", AS_STRING), name, input);
    } else {
        add_message_parts(x, message, block);
    }
    const json_t *added = strcmp(type, "tool_addition") == 0 ? field(x, block, "tool", AS_OBJECT) : NULL;
    const json_t *definition = field(x, added, "definition", AS_OBJECT);
    if (definition) read_tool(g, definition);
}

static void read_results(generation *g, const json_t *blocks) {
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        const json_t *block = json_array_get(blocks, i);
        if (field_is(g->exchange, block, "type", "tool_result")) read_result(g, block);
    }
}

/* Results become messages of their own, which templates want right after the calls. The other blocks make one. */
static void read_message(generation *g, const json_t *given) {
    exchange *x = g->exchange;
    const char *role = json_string_value(field_needed(x, given, "role", AS_STRING));
    json_t *content = field_needed(x, given, "content", AS_STRING | AS_ARRAY);
    json_t *message = NULL;
    if (x->refusal) return;
    if (!json_array_size(content)) add_message_parts(x, add_message(g, role), content);

    bool is_caller = strcmp(role, "assistant") == 0;
    if (!is_caller) read_results(g, content);
    for (size_t i = 0; i < json_array_size(content) && !x->refusal; i++) {
        json_t *block = json_array_get(content, i);
        if (field_is(x, block, "type", "tool_result") || field_is(x, block, "type", "redacted_thinking")) continue;
        if (!message) message = add_message(g, role);
        read_block(g, message, block);
    }
    if (is_caller) read_results(g, content);
    read_effort(g, field(x, given, "output_config", AS_OBJECT), "effort");
}

/* Whether the history ends with an assistant's block that is neither text nor thinking, such as a tool's record. */
static bool ends_on_record(exchange *x, const json_t *messages) {
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const json_t *blocks = json_object_get(last, "content");
    const json_t *block = json_array_get(blocks, json_array_size(blocks) - 1);
    return block && field_is(x, last, "role", "assistant") && !field_is(x, block, "type", "text") &&
           !field_is(x, block, "type", "thinking");
}

static void read_messages(generation *g) {
    exchange *x = g->exchange;
    g->messages = json_array();
    json_t *system = field(x, x->body, "system", AS_STRING | AS_ARRAY);
    if (json_string_length(system) || json_array_size(system)) add_message_parts(x, add_message(g, "system"), system);
    name_messages(g, 0, json_string("system"));

    const json_t *messages = field_needed(x, x->body, "messages", AS_ARRAY);
    if (!json_array_size(messages)) refuse(x, "there are no messages");
    for (size_t i = 0; i < json_array_size(messages) && !x->refusal; i++) {
        size_t first = json_array_size(g->messages);
        read_message(g, json_array_get(messages, i));
        name_messages(g, first, json_sprintf("messages[%zu]", i));
    }
    join_reasoning(g);
    if (ends_on_record(x, messages)) close_last_turn(g);
}

static void read_choice(generation *g) {
    static const char *const types[] = {[TOOL_CHOICE_AUTO] = "auto",
                                        [TOOL_CHOICE_NONE] = "none",
                                        [TOOL_CHOICE_REQUIRED] = "any",
                                        [TOOL_CHOICE_NAMED] = "tool"};
    exchange *x = g->exchange;
    const json_t *given = field(x, x->body, "tool_choice", AS_OBJECT);
    if (!given) return;
    g->settings.parallel_tool_calls = !field_flag(x, given, "disable_parallel_tool_use", false);
    g->settings.tool_name = json_string_value(field(x, given, "name", AS_STRING));
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        g->settings.tool_choice = (tool_choice)i;
        if (field_is(x, given, "type", types[i])) return;
    }
    refuse(x, "tool_choice's type must be auto, any, tool or none");
}

static void read_thinking(generation *g) {
    exchange *x = g->exchange;
    const json_t *thinking = field(x, x->body, "thinking", AS_OBJECT);
    if (!thinking) return;
    set_member(x, g->variables, "enable_thinking", json_boolean(!field_is(x, thinking, "type", "disabled")));
    g->settings.reasoning_budget =
        field_integer(x, thinking, "budget_tokens", 0, INT32_MAX, g->settings.reasoning_budget);
}

void read_messages_request(generation *g) {
    exchange *x = g->exchange;
    const json_t *output = field(x, x->body, "output_config", AS_OBJECT);
    read_effort(g, output, "effort");
    read_tools(g);
    read_messages(g); /* which may change the effort, and add tools */
    drop_redefined_functions(g);

    read_choice(g);
    read_stops(g, "stop_sequences");
    if (g->settings.max_tokens < 0) g->settings.max_tokens = DEFAULT_MAX_TOKENS;
    read_format(g, field(x, x->body, "output_format", AS_OBJECT));
    read_format(g, field(x, output, "format", AS_OBJECT));
    read_thinking(g);
    read_template_fields(g);
}
