/* The grammar of a whole answer: its thought, then a value or tool calls. */
#include "text/grammar/harmony.h"
#include "text/grammar/schema.h"

#include <stdlib.h>

static rule_id after_thought(builder *b, const grammar_source *source, rule_id answer, rule_id value) {
    buffer close = {0};
    pattern_quote(&close, slice_of(source->thought_close));
    rule_id thought = rule_matching(b, AVOIDING, close.failed ? NULL : close.data);
    buffer_free(&close);

    rule_id gap = source->has_channels ? rule_after(b, HARMONY_NEXT, EMPTY) : rule_matching(b, MATCHING, "^\\n{0,2}$");
    rule_id rest = answer;
    if (source->content_open && value != NEVER)
        rest = rule_either(b, answer, rule_after(b, source->content_open, value));
    rest = rule_after(b, source->thought_close, rule_sequence(b, gap, rest));
    rest = rule_after(b, source->thought_open, rule_sequence(b, thought, rest));
    return *source->thought_open ? rule_either(b, rest, answer) : rest;
}

static rule_id answer_rule(builder *b, const grammar_source *source) {
    rule_add(b, (rule){.kind = RULE_CHOICE}); /* NEVER */
    rule_add(b, (rule){.kind = RULE_EMPTY});
    rule_id space = rule_matching(b, MATCHING, "^( |\\n[ \\t]{0,32})?$");
    rule_id value = NEVER;
    if (source->schema) {
        value = schema_compile(b, source->schema, NULL, space);
        if (!schema_can_be_finished(b, 0, value))
            builder_fail(b, "no value matches it, or only one that is nested too deeply");
        if (b->failed) error_prefix(b->err, "the JSON schema");
        b->steps = 0;
        if (source->has_channels) value = rule_sequence(b, rule_matching(b, MATCHING, HARMONY_BEFORE_VALUE), value);
    }
    rule_id answer = source->tools && !b->failed ? rule_either(b, value, calls_rule(b, source, space)) : value;
    return source->thought_open ? after_thought(b, source, answer, value) : answer;
}

grammar *grammar_compile(const grammar_source *source, error *err) {
    grammar *g = alloc_zeroed(sizeof *g, err);
    if (!g) return NULL;
    builder b = {.grammar = g, .automata = json_object(), .err = err};
    g->start = answer_rule(&b, source);
    json_decref(b.automata);
    if (!b.failed) rules_measure(g, 0);
    if (!b.failed && ITEMS(g->rules, rule)[g->start].least_frames != UNBOUNDED) return g;
    builder_fail(&b, "there is no schema or tool to follow");
    grammar_destroy(g);
    return NULL;
}

void grammar_destroy(grammar *g) {
    if (!g) return;
    buffer_free(&g->rules);
    buffer_free(&g->entries);
    buffer_free(&g->literals);
    buffer_free(&g->states);
    buffer_free(&g->transitions);
    free(g);
}
