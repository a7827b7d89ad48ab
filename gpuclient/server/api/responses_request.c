/* Reads a request of OpenAI's responses. Every tool is offered to the model as a function. g->kept gets:
 *
 *   "echo"        the members that the response repeats
 *   "reasoning"   the request's latest `reasoning` that names an effort
 *   "offered"     for each function, the tool's own name and namespace, and whether it is a custom one */
#include "server/api/generation.h"
#include "text/chat/chat.h"

#include <string.h>

/* "mcp__files" and "read" give "mcp__files__read". */
static json_t *offered_name(const char *prefix, const char *name) {
    size_t size = strlen(prefix);
    return json_sprintf("%s%s%s", prefix, size && prefix[size - 1] != '_' ? "__" : "", name);
}

static json_t *describe_custom_input(exchange *x, const json_t *tool) {
    const json_t *format = field(x, tool, "format", AS_OBJECT);
    const char *grammar = field_word(x, format, "definition");
    json_t *description =
        *grammar ? json_sprintf("The raw input, in this %s grammar:\n%s", field_word(x, format, "syntax"), grammar)
                 : json_string("The raw input");
    return json_pack("{ss s{s{ss so}} s[s]}", "type", "object", "properties", "input", "type", "string", "description",
                     description, "required", "input");
}

static void read_tool(generation *g, const json_t *tool, const char *prefix) {
    exchange *x = g->exchange;
    const char *type = field_word(x, tool, "type");
    bool is_custom = strcmp(type, "custom") == 0;
    bool is_namespace = !*prefix && strcmp(type, "namespace") == 0;
    if (!is_custom && !is_namespace && strcmp(type, "function") != 0) {
        if (*type) {
            note_once(x, "a hosted tool is left out", type);
        } else {
            refuse(x, "each of the tools needs a type");
        }
        return;
    }
    const char *name = field_word(x, tool, "name");
    if (!*name) refuse(x, "a tool of type %s needs a name", type);
    if (is_namespace) {
        const json_t *members = field_needed(x, tool, "tools", AS_ARRAY);
        for (size_t i = 0; i < json_array_size(members) && !x->refusal; i++)
            read_tool(g, json_array_get(members, i), name);
        return;
    }
    json_t *offered = offered_name(prefix, name);
    json_t *parameters =
        is_custom ? describe_custom_input(x, tool) : json_incref(field(x, tool, "parameters", AS_OBJECT));
    add_function(g, offered, field(x, tool, "description", AS_STRING), parameters);
    set_member(x, json_object_get(g->kept, "offered"), json_string_value(offered),
               json_pack("{ss ss* sb}", "name", name, "namespace", *prefix ? prefix : NULL, "is_custom", is_custom));
    json_decref(offered);
    json_decref(parameters);
}

static void read_tools(generation *g, const json_t *holder) {
    const json_t *tools = field(g->exchange, holder, "tools", AS_ARRAY);
    for (size_t i = 0; i < json_array_size(tools) && !g->exchange->refusal; i++)
        read_tool(g, json_array_get(tools, i), "");
}

static void read_settings(generation *g, const json_t *holder) {
    exchange *x = g->exchange;
    read_tools(g, holder);
    read_format(g, field(x, field(x, holder, "text", AS_OBJECT), "format", AS_OBJECT));
    const json_t *reasoning = field(x, holder, "reasoning", AS_OBJECT);
    if (field(x, reasoning, "effort", AS_STRING)) set_member(x, g->kept, "reasoning", json_incref((json_t *)reasoning));
}

/* Reasoning, text and calls come as items of their own, and make one turn. */
static json_t *assistant_turn(generation *g) {
    json_t *last = json_array_get(g->messages, json_array_size(g->messages) - 1);
    return conversation_has_role(last, "assistant") ? last : add_message(g, "assistant");
}

static void read_reasoning(generation *g, const json_t *item) {
    exchange *x = g->exchange;
    const json_t *parts = field(x, item, "content", AS_ARRAY);
    if (!json_array_size(parts)) parts = field(x, item, "summary", AS_ARRAY);
    for (size_t i = 0; i < json_array_size(parts); i++)
        add_message_reasoning(x, assistant_turn(g), field(x, json_array_get(parts, i), "text", AS_STRING));
}

static void read_call(generation *g, const json_t *item, bool is_custom) {
    exchange *x = g->exchange;
    json_t *given = field(x, item, is_custom ? "input" : "arguments", AS_ANYTHING);
    if (!field_needed(x, item, "name", AS_STRING)) return;
    json_t *name = offered_name(field_word(x, item, "namespace"), field_word(x, item, "name"));
    json_t *arguments = is_custom ? json_pack("{sO*}", "input", given) : json_incref(given);
    add_message_call(x, assistant_turn(g), field(x, item, "call_id", AS_STRING), name, arguments);
    json_decref(name);
    json_decref(arguments);
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* Whether the item tells what the model did with a tool that is not a function. */
static bool is_model_record(const char *type) {
    return ends_with(type, "_call") || strcmp(type, "program") == 0 || strcmp(type, "mcp_list_tools") == 0 ||
           strcmp(type, "mcp_approval_request") == 0;
}

/* An item that templates have no form for becomes a part of a message, which the chat module turns into text. */
static void read_record(generation *g, json_t *item, const char *type) {
    exchange *x = g->exchange;
    if (strcmp(type, "tool_search_output") == 0) read_tools(g, item);
    if (strcmp(type, "compaction") == 0) note_once(x, "an encrypted item is given as a placeholder", type);

    if (is_model_record(type)) {
        add_message_parts(x, assistant_turn(g), item);
    } else if (ends_with(type, "_output")) {
        json_t *call_id = field(x, item, "call_id", AS_STRING);
        add_tool_result(g, call_id ? call_id : field(x, item, "id", AS_STRING), item);
    } else {
        add_message_parts(x, add_message(g, "user"), item);
    }
}

static void read_reference(generation *g) {
    note_once(g->exchange, "nothing is stored, so send store: false; an item is given as a placeholder",
              "item_reference");
    json_t *text = json_string("[item_reference: an earlier item, which is not available]");
    add_message_parts(g->exchange, add_message(g, "user"), text);
    json_decref(text);
}

static void read_output(generation *g, const json_t *item) {
    exchange *x = g->exchange;
    add_tool_result(g, field(x, item, "call_id", AS_STRING), field(x, item, "output", AS_ANYTHING));
    json_t *name = field(x, item, "name", AS_STRING);
    if (name && !field(x, item, "call_id", AS_STRING)) {
        set_member(x, json_array_get(g->messages, json_array_size(g->messages) - 1), "name",
                   offered_name(field_word(x, item, "namespace"), json_string_value(name)));
    }
}

static void read_item(generation *g, json_t *item) {
    exchange *x = g->exchange;
    const char *type = field_word(x, item, "type");
    bool is_bare_id = !*type && field(x, item, "id", AS_STRING) && !json_object_get(item, "role") &&
                      !json_object_get(item, "content");
    if (is_bare_id || strcmp(type, "item_reference") == 0) {
        read_reference(g);
    } else if (!*type || strcmp(type, "message") == 0) {
        const char *role = json_string_value(field_needed(x, item, "role", AS_STRING));
        json_t *content = field(x, item, "content", AS_STRING | AS_ARRAY);
        if (role)
            add_message_parts(x, strcmp(role, "assistant") == 0 ? assistant_turn(g) : add_message(g, role), content);
    } else if (strcmp(type, "reasoning") == 0) {
        read_reasoning(g, item);
    } else if (strcmp(type, "function_call") == 0 || strcmp(type, "custom_tool_call") == 0) {
        read_call(g, item, strcmp(type, "custom_tool_call") == 0);
    } else if (strcmp(type, "function_call_output") == 0 || strcmp(type, "custom_tool_call_output") == 0) {
        read_output(g, item);
    } else if (strcmp(type, "additional_tools") == 0 || strcmp(type, "configuration_update") == 0) {
        read_settings(g, item);
    } else {
        read_record(g, item, type);
    }
}

static void read_input(generation *g) {
    exchange *x = g->exchange;
    g->messages = json_array();
    json_t *instructions = field(x, x->body, "instructions", AS_STRING);
    if (json_string_length(instructions)) add_message_parts(x, add_message(g, "system"), instructions);
    name_messages(g, 0, json_string("instructions"));

    json_t *input = field_needed(x, x->body, "input", AS_STRING | AS_ARRAY);
    if (json_is_string(input)) {
        add_message_parts(x, add_message(g, "user"), input);
        name_messages(g, json_array_size(g->messages) - 1, json_string("input"));
    }
    for (size_t i = 0; i < json_array_size(input) && !x->refusal; i++) {
        size_t first = json_array_size(g->messages);
        read_item(g, json_array_get(input, i));
        name_messages(g, first, json_sprintf("input[%zu]", i));
    }
    join_reasoning(g);
    if (is_model_record(field_word(x, json_array_get(input, json_array_size(input) - 1), "type"))) close_last_turn(g);
}

static json_t *given_or(json_t *given, json_t *unset) {
    if (!given) return unset;
    json_decref(unset);
    return json_incref(given);
}

void read_responses_request(generation *g) {
    exchange *x = g->exchange;
    fields_ignore(x, (const char *const[]){"include", NULL});
    if (field(x, x->body, "prompt", AS_ANYTHING)) refuse(x, "prompt is not supported, since nothing is stored");
    json_t *tools = field(x, x->body, "tools", AS_ARRAY);
    json_t *wanted = field(x, x->body, "tool_choice", AS_ANYTHING);
    set_member(x, g->kept, "offered", json_object());
    read_settings(g, x->body);
    read_input(g); /* which may change the settings */
    drop_redefined_functions(g);
    read_tool_choice(g);
    read_max_tokens(g, "max_output_tokens");
    read_effort(g, json_object_get(g->kept, "reasoning"), "effort");
    read_template_fields(g);
    set_member(x, g->kept, "echo",
               json_pack("{so so sb}", "tools", given_or(tools, json_array()), "tool_choice",
                         given_or(wanted, json_string("auto")), "parallel_tool_calls",
                         g->settings.parallel_tool_calls));
}
