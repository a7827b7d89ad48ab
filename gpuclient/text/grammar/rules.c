/* Builds rules, and measures the stack that each needs. */
#include "text/grammar/rules.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

rule_id builder_fail(builder *b, const char *format, ...) {
    if (b->failed) return NEVER;
    error cause;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause.message, sizeof cause.message, format, arguments);
    va_end(arguments);
    error_set(b->err, "%s", cause.message);
    b->failed = true;
    return NEVER;
}

bool builder_spend(builder *b, uint64_t steps) {
    b->steps += steps;
    if (b->steps > GRAMMAR_MOST_STEPS) builder_fail(b, "it takes more than %d steps to compile", GRAMMAR_MOST_STEPS);
    return !b->failed;
}

bool builder_append(builder *b, buffer *to, const void *bytes, size_t size) {
    if (!builder_spend(b, size / 4)) return false;
    buffer_append(to, bytes, size);
    if (to->failed) builder_fail(b, "out of memory");
    return !b->failed;
}

rule_id rule_add(builder *b, rule r) {
    rule_id id = ITEM_COUNT(b->grammar->rules, rule);
    if (id + ITEM_COUNT(b->grammar->entries, entry) >= GRAMMAR_MOST_RULES)
        return builder_fail(b, "it needs more than %d rules", GRAMMAR_MOST_RULES);
    r.least_frames = UNBOUNDED;
    return builder_append(b, &b->grammar->rules, &r, sizeof r) ? id : NEVER;
}

rule_id rule_sequence(builder *b, rule_id head, rule_id tail) {
    if (head == EMPTY || tail == EMPTY) return head == EMPTY ? tail : head;
    return rule_add(b, (rule){.kind = RULE_SEQUENCE, .head = head, .tail = tail});
}

rule_id rule_either(builder *b, rule_id one, rule_id other) {
    if (one == NEVER || other == NEVER) return one == NEVER ? other : one;
    buffer list = {0};
    entries_add(b, &list, NULL, one, false);
    entries_add(b, &list, NULL, other, false);
    return rule_of_entries(b, (rule){.kind = RULE_CHOICE}, &list);
}

rule_id rule_repeat(builder *b, rule_id item, uint32_t least, uint32_t most) {
    return rule_add(b, (rule){.kind = RULE_REPEAT, .head = item, .least = least, .most = most});
}

rule_id rule_after(builder *b, const char *text, rule_id next) {
    if (!text || !*text) return next;
    buffer list = {0}, literal = {0};
    buffer_printf(&literal, "%s", text);
    entries_add(b, &list, &literal, next, false);
    return rule_of_entries(b, (rule){.kind = RULE_TABLE}, &list);
}

rule_id rule_matching(builder *b, char sense, const char *expression) {
    buffer patterns = {0};
    patterns_add(&patterns, sense, expression);
    return rule_text(b, (rule){.most = UNBOUNDED}, &patterns);
}

void entries_add(builder *b, buffer *list, buffer *text, rule_id next, bool is_required) {
    entry e = {.rule = next, .is_required = is_required, .order = ITEM_COUNT(*list, entry)};
    if (text) {
        if (text->failed) builder_fail(b, "out of memory");
        if (text->size > GRAMMAR_MOST_LITERAL_BYTES)
            builder_fail(b, "a key, 'enum' or 'const' is longer than %d bytes", GRAMMAR_MOST_LITERAL_BYTES);
        e.text = (uint32_t)b->grammar->literals.size;
        e.size = (uint32_t)text->size;
        builder_append(b, &b->grammar->literals, text->data, text->size);
        buffer_free(text);
    }
    builder_append(b, list, &e, sizeof e);
}

static int compare_entries(const void *left, const void *right, void *literals) {
    const entry *a = left, *b = right;
    int order = memcmp((char *)literals + a->text, (char *)literals + b->text, MIN(a->size, b->size));
    return order ? order : (int)a->size - (int)b->size;
}

static void set_required(rule *r, entry *entries) {
    if (r->count > 64) r->is_ordered = true; /* `progress` has no bit for more */
    for (uint32_t i = 0; i < r->count; i++) {
        if (r->is_ordered) entries[i].least_progress = (uint32_t)r->required;
        if (entries[i].is_required) r->required = r->is_ordered ? i + 1 : r->required | (uint64_t)1 << i;
    }
}

rule_id rule_of_entries(builder *b, rule r, buffer *list) {
    grammar *g = b->grammar;
    r.first = ITEM_COUNT(g->entries, entry);
    r.count = ITEM_COUNT(*list, entry);
    if (r.count > UINT16_MAX)
        builder_fail(b, "an 'enum', 'properties' or 'anyOf' has more than %d entries", UINT16_MAX);
    if (r.kind == RULE_MEMBERS) set_required(&r, ITEMS(*list, entry));
    if (!b->failed && r.count && r.kind != RULE_CHOICE)
        qsort_r(list->data, r.count, sizeof(entry), compare_entries, g->literals.data);
    builder_append(b, &g->entries, list->data, list->size);
    buffer_free(list);
    return rule_add(b, r);
}

static uint32_t least_frames_of(const grammar *g, const rule *r) {
    const rule *rules = ITEMS(g->rules, rule);
    uint64_t need = r->kind == RULE_CHOICE || r->kind == RULE_TABLE ? UNBOUNDED : 1;
    for (uint32_t i = 0; i < r->count; i++) {
        const entry *e = &ITEMS(g->entries, entry)[r->first + i];
        if (r->kind != RULE_MEMBERS) need = MIN(need, rules[e->rule].least_frames);
        if (e->is_required)
            need = MAX(need, MAX(rules[e->rule].least_frames, rules[r->head].least_frames) + (uint64_t)1);
    }
    if (r->kind == RULE_SEQUENCE) need = MAX(rules[r->head].least_frames + (uint64_t)1, rules[r->tail].least_frames);
    if (r->kind == RULE_REPEAT && r->least) need = rules[r->head].least_frames + (uint64_t)1;
    if (r->kind == RULE_TEXT) {
        uint32_t distance = ITEMS(g->states, automaton_state)[r->first].distance;
        if (distance == UNBOUNDED || distance > r->most) return UNBOUNDED;
    }
    return need > GRAMMAR_MOST_DEPTH || r->least > r->most ? UNBOUNDED : (uint32_t)need;
}

/* Iterates to a fixed point. least_frames only falls, so no text can finish a rule that stays at UNBOUNDED. */
void rules_measure(grammar *g, rule_id first) {
    for (bool changed = true; changed;) {
        changed = false;
        for (rule_id id = first; id < ITEM_COUNT(g->rules, rule); id++) {
            rule *r = &ITEMS(g->rules, rule)[id];
            uint32_t need = least_frames_of(g, r);
            changed |= need != r->least_frames;
            r->least_frames = need;
        }
    }
}
