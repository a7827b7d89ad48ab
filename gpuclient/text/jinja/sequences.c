/* The filters and methods of lists and dicts. */
#include "text/jinja/builtins.h"

#include <string.h>

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static value length(machine *m, const arguments *a) {
    value v = a->self;
    if (v.kind == VALUE_STRING) return value_integer((int64_t)text_length(m, *v.text));
    if (v.kind == VALUE_DICT) return value_integer((int64_t)v.list->count / 2);
    if (v.kind == VALUE_UNDEFINED) return value_integer(0);
    if (!value_is_list(v)) value_refuse(m, "cannot take the length of", v);
    return value_integer((int64_t)v.list->count);
}

static value to_list(machine *m, const arguments *a) {
    const list *items = value_items(m, a->self);
    value copy = list_part(m, VALUE_LIST, items, 0, items->count);
    copy.is_data = a->self.is_data;
    return copy;
}

/* The filters `first` and `last`. The variant is the item's index. */
static value end_item(machine *m, const arguments *a) {
    return operator_index(m, to_list(m, a), value_integer(a->variant));
}

static value reverse(machine *m, const arguments *a) {
    value bounds[3] = {[2] = value_integer(-1)};
    return operator_slice(m, a->self.kind == VALUE_STRING ? a->self : to_list(m, a), bounds);
}

/* The part of `item` that a filter's `attribute` names: an index, or names joined by dots. Without one, the item
 * itself. */
static value follow(machine *m, value item, value path) {
    if (!value_is_given(path)) return item;
    if (path.kind != VALUE_STRING) return operator_index(m, item, path);
    text rest = *path.text;
    for (;;) {
        size_t dot = text_find(m, rest, 0, text_of(slice_of("."), false));
        if (dot == NOT_FOUND) break;
        item = operator_index(m, item, value_string(m, text_part(rest, 0, dot)));
        rest = text_part(rest, dot + 1, rest.size);
    }
    return operator_index(m, item, value_string(m, rest));
}

static const list *keys_of(machine *m, const list *items, value path, bool keeps_case) {
    list *keys = value_container(m, VALUE_LIST).list;
    for (size_t i = 0; i < items->count; i++) {
        value key = follow(m, items->items[i], path);
        if (!keeps_case && key.kind == VALUE_STRING) key = value_string(m, text_recase(m, *key.text, CASE_LOWER));
        list_add(m, keys, key);
    }
    return keys;
}

static value join(machine *m, const arguments *a) {
    return builtin_join(m, keys_of(m, value_items(m, a->self), a->values[1], true), value_to_text(m, a->values[0]));
}

static value sum(machine *m, const arguments *a) {
    const list *terms = keys_of(m, value_items(m, a->self), a->values[0], true);
    value total = value_is_given(a->values[1]) ? a->values[1] : value_integer(0);
    for (size_t i = 0; i < terms->count; i++) total = operator_apply(m, OP_ADD, total, terms->items[i]);
    return total;
}

static value sorted(machine *m, const list *items, value path, value keeps_case, bool descends) {
    return list_sorted(m, items, keys_of(m, items, path, value_is_true(keeps_case)), descends);
}

static value sort(machine *m, const arguments *a) {
    return sorted(m, value_items(m, a->self), a->values[2], a->values[1], value_is_true(a->values[0]));
}

/* The filters `min` and `max`. The variant is 1 for `max`. */
static value extreme(machine *m, const arguments *a) {
    value ranked = sorted(m, value_items(m, a->self), a->values[1], a->values[0], a->variant);
    return operator_index(m, ranked, value_integer(0));
}

static value dictsort(machine *m, const arguments *a) {
    bool by_value = slice_is(text_bytes(value_to_text(m, a->values[1])), "value");
    const list *pairs = dict_pairs(m, value_as_dict(m, a->self)).list;
    return sorted(m, pairs, value_integer(by_value), a->values[0], value_is_true(a->values[2]));
}

static value unique(machine *m, const arguments *a) {
    const list *items = value_items(m, a->self);
    const list *keys = keys_of(m, items, a->values[1], value_is_true(a->values[0]));
    value kept = value_container(m, VALUE_GENERATOR);
    for (size_t i = 0; i < keys->count; i++) {
        size_t first = 0;
        while (first < i && !value_equals(m, keys->items[first], keys->items[i])) first++;
        if (first == i) list_add(m, kept.list, items->items[i]);
    }
    return kept;
}

/* Applies the filter or test that argument `at` names, with the arguments after it. */
static value apply_named(machine *m, unsigned use, const arguments *a, size_t at, value item) {
    arguments rest = {.self = item, .count = a->count - at - 1};
    memcpy(rest.values, a->values + at + 1, rest.count * sizeof *rest.values);
    memcpy(rest.names, a->names + at + 1, rest.count * sizeof *rest.names);
    return builtin_apply(m, use, value_as_text(m, a->values[at]), &rest);
}

/* Jinja lets map and select take anything false, such as none, as empty. */
static const list *items_if_any(machine *m, value v) {
    return value_items(m, value_is_true(v) ? v : (value){.kind = VALUE_UNDEFINED});
}

static value map(machine *m, const arguments *a) {
    static const slice parameters[] = {{"attribute", 9}, {"default", 7}};
    if (!a->count) machine_fail(m, "map needs a filter or an attribute");
    value options[2] = {0};
    value mapped = value_container(m, VALUE_GENERATOR);
    if (a->names[0]) arguments_bind(m, a, slice_of("map"), parameters, COUNT_OF(parameters), options);

    const list *items = items_if_any(m, a->self);
    for (size_t i = 0; i < items->count; i++) {
        value item = items->items[i];
        item = a->names[0] ? follow(m, item, options[0]) : apply_named(m, AS_FILTER, a, 0, item);
        list_add(m, mapped.list, !value_is_defined(item) && value_is_given(options[1]) ? options[1] : item);
    }
    return mapped;
}

static value select_items(machine *m, const arguments *a) {
    size_t test_at = a->variant & BY_ATTRIBUTE ? 1 : 0;
    if (a->count < test_at) machine_fail(m, "the filter needs an attribute's name");
    value kept = value_container(m, VALUE_GENERATOR);
    const list *items = items_if_any(m, a->self);
    for (size_t i = 0; i < items->count; i++) {
        value verdict = test_at ? follow(m, items->items[i], a->values[0]) : items->items[i];
        if (test_at < a->count) verdict = apply_named(m, AS_TEST, a, test_at, verdict);
        if (value_is_true(verdict) != (a->variant & REJECTS)) list_add(m, kept.list, items->items[i]);
    }
    return kept;
}

static value pairs(machine *m, const arguments *a) {
    return value_is_defined(a->self) ? dict_pairs(m, value_as_dict(m, a->self)) : value_container(m, VALUE_LIST);
}

static value column(machine *m, const arguments *a) {
    return dict_column(m, a->self.list, (size_t)a->variant);
}

static value get(machine *m, const arguments *a) {
    value found = dict_get(m, a->self.list, a->values[0]);
    if (found.kind == VALUE_ABSENT) found = a->values[1];
    return found.kind == VALUE_ABSENT ? (value){.kind = VALUE_NONE} : found;
}

/* transformers refuses `append` and `pop`, but templates that were written for llama.cpp use them. */
static value append(machine *m, const arguments *a) {
    if (a->values[0].kind == VALUE_ABSENT) machine_fail(m, "append needs an argument");
    list_add(m, a->self.list, a->values[0]);
    m->writes++;
    return (value){.kind = VALUE_NONE};
}

static value pop(machine *m, const arguments *a) {
    list *items = a->self.list;
    int64_t index = a->values[0].kind == VALUE_ABSENT ? -1 : value_as_integer(m, a->values[0]);
    if (index < 0) index += (int64_t)items->count;
    if (index < 0 || index >= (int64_t)items->count) machine_fail(m, "pop has no such item to take");
    value item = items->items[index];
    list_remove(m, items, (size_t)index);
    m->writes++;
    return item;
}

const builtin sequence_builtins[] = {
    {.name = "length", .uses = AS_FILTER, .function = length},
    {.name = "count", .uses = AS_FILTER, .function = length},
    {.name = "list", .uses = AS_FILTER, .function = to_list},
    {.name = "first", .uses = AS_FILTER, .function = end_item, .variant = 0},
    {.name = "last", .uses = AS_FILTER, .function = end_item, .variant = -1},
    {.name = "reverse", .uses = AS_FILTER, .function = reverse},
    {.name = "join", .uses = AS_FILTER, .function = join, .parameters = {"d", "attribute"}},
    {.name = "sum", .uses = AS_FILTER, .function = sum, .parameters = {"attribute", "start"}},
    {.name = "sort", .uses = AS_FILTER, .function = sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {.name = "min",
     .uses = AS_FILTER,
     .function = extreme,
     .variant = 0,
     .parameters = {"case_sensitive", "attribute"}},
    {.name = "max",
     .uses = AS_FILTER,
     .function = extreme,
     .variant = 1,
     .parameters = {"case_sensitive", "attribute"}},
    {.name = "dictsort", .uses = AS_FILTER, .function = dictsort, .parameters = {"case_sensitive", "by", "reverse"}},
    {.name = "unique", .uses = AS_FILTER, .function = unique, .parameters = {"case_sensitive", "attribute"}},
    {.name = "map", .uses = AS_FILTER | VARIADIC, .function = map},
    {.name = "select", .uses = AS_FILTER | VARIADIC, .function = select_items},
    {.name = "reject", .uses = AS_FILTER | VARIADIC, .function = select_items, .variant = REJECTS},
    {.name = "selectattr", .uses = AS_FILTER | VARIADIC, .function = select_items, .variant = BY_ATTRIBUTE},
    {.name = "rejectattr", .uses = AS_FILTER | VARIADIC, .function = select_items, .variant = BY_ATTRIBUTE | REJECTS},
    {.name = "items", .uses = AS_FILTER | ON_DICT, .function = pairs},
    {.name = "keys", .uses = ON_DICT, .function = column, .variant = 0},
    {.name = "values", .uses = ON_DICT, .function = column, .variant = 1},
    {.name = "append", .uses = ON_LIST, .function = append, .parameters = {"object"}},
    {.name = "pop", .uses = ON_LIST, .function = pop, .parameters = {"index"}},
    {.name = "get", .uses = ON_DICT, .function = get, .parameters = {"key", "default"}},
    {0},
};
