/* The tool calls of a turn, in the syntax of any family of models. */
#include "text/grammar/harmony.h"
#include "text/grammar/schema.h"

#include <ctype.h>

slice marker_text(const char *marker) {
    if (!marker) return (slice){.data = "", .size = 0};
    while (isspace((uint8_t)*marker)) marker++;
    slice text = slice_of(marker);
    while (text.size && isspace((uint8_t)text.data[text.size - 1])) text.size--;
    return text;
}

static rule_id between(builder *b, const char *open, rule_id inside, const char *close) {
    return rule_after(b, open, rule_sequence(b, inside, rule_after(b, close, EMPTY)));
}

static rule_id padded(builder *b, rule_id inside, rule_id space) {
    return rule_sequence(b, space, rule_sequence(b, inside, space));
}

/* If the schema passes a limit, or nothing matches it, its rules are removed again and `any_object` stands in. */
static rule_id arguments_rule(builder *b, const json_t *schema, const call_syntax *syntax, rule_id space,
                              rule_id any_object) {
    grammar *g = b->grammar;
    if (b->failed) return NEVER;
    rule_id first_new = ITEM_COUNT(g->rules, rule);
    size_t entry_bytes = g->entries.size, literal_bytes = g->literals.size;
    rule_id arguments = schema_compile(b, schema, syntax, space);
    bool leaves_room = ITEM_COUNT(g->rules, rule) + ITEM_COUNT(g->entries, entry) < GRAMMAR_MOST_RULES / 2;
    if (leaves_room && schema_can_be_finished(b, first_new, arguments)) return arguments;

    g->rules.size = first_new * sizeof(rule);
    g->entries.size = entry_bytes;
    g->literals.size = literal_bytes;
    b->failed = false;
    return any_object;
}

/* All that stands between a function's name and its arguments. */
static rule_id after_name(builder *b, const call_syntax *syntax, rule_id space) {
    if (syntax->body == BODY_ENVELOPE) {
        rule_id key = rule_after(b, "\"", rule_after(b, syntax->arguments_key, rule_after(b, "\":", space)));
        return rule_after(b, "\",", rule_sequence(b, space, key));
    }
    if (syntax->body == BODY_MESSAGE) return rule_matching(b, MATCHING, HARMONY_AFTER_RECIPIENT);
    rule_id close = rule_after(b, syntax->name_close, EMPTY);
    if (!syntax->id_open) return close;
    return rule_after(b, syntax->id_open, rule_sequence(b, rule_matching(b, MATCHING, "^[A-Za-z0-9]{1,32}$"), close));
}

/* A function's name, and then its arguments. */
static rule_id named_arguments(builder *b, const grammar_source *source, rule_id space) {
    const call_syntax *syntax = source->syntax;
    rule_id gap = after_name(b, syntax, space);
    rule_id any_object = schema_compile(b, NULL, syntax, space);
    if (!schema_can_be_finished(b, 0, any_object)) return NEVER;

    buffer list = {0};
    uint64_t steps = b->steps; /* only the schemas count: the rest is linear in the names */
    const char *name;
    const json_t *schema;
    json_object_foreach((json_t *)source->tools, name, schema) {
        b->steps = steps;
        rule_id arguments =
            steps < GRAMMAR_MOST_STEPS ? arguments_rule(b, schema, syntax, space, any_object) : any_object;
        steps = b->steps;
        b->steps = 0;

        buffer text = {0};
        json_escape(slice_of(name), &text);
        entries_add(b, &list, &text, rule_sequence(b, gap, arguments), false);
    }
    return rule_of_entries(b, (rule){.kind = RULE_TABLE}, &list);
}

static rule_id call_rule(builder *b, const grammar_source *source, rule_id space) {
    const call_syntax *syntax = source->syntax;
    rule_id body = named_arguments(b, source, space);
    if (syntax->body == BODY_ENVELOPE) {
        body = rule_after(b, "\"name\":", rule_sequence(b, space, rule_after(b, "\"", body)));
        body = between(b, "{", padded(b, body, space), "}");
    }
    body = between(b, syntax->name_open, body, syntax->body_close);
    if (syntax->body == BODY_MESSAGE)
        body = rule_sequence(b, rule_matching(b, MATCHING, HARMONY_BEFORE_RECIPIENT), body);
    return between(b, syntax->call_open, body, syntax->call_close);
}

rule_id calls_rule(builder *b, const grammar_source *source, rule_id space) {
    const call_syntax *syntax = source->syntax;
    rule_id call = call_rule(b, source, space);
    rule_id calls = call;
    if (source->allows_several_calls && syntax->separator) {
        rule_id another = rule_after(b, syntax->separator, syntax->is_list ? rule_sequence(b, space, call) : call);
        calls = rule_sequence(b, call, rule_repeat(b, another, 0, UNBOUNDED));
    }
    if (syntax->is_list) calls = between(b, "[", padded(b, calls, space), "]");
    return between(b, syntax->group_open, calls, syntax->group_close);
}
