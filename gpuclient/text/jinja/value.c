/* Making, checking and comparing values. */
#include "text/jinja/value.h"

#include "text/jinja/watch.h"

#include <string.h>

value value_string(machine *m, text t) {
    return (value){.kind = VALUE_STRING, .is_data = t.origin != ORIGIN_TEMPLATE, .text = machine_keep(m, &t, sizeof t)};
}

value value_undefined(value key) {
    return (value){.kind = VALUE_UNDEFINED, .text = key.kind == VALUE_STRING ? key.text : NULL};
}

value value_container(machine *m, value_kind kind) {
    return (value){.kind = kind, .list = machine_alloc(m, sizeof(list))};
}

/* A container with room for exactly `count` items, since a long history is mostly small containers. */
static value input_container(machine *m, value_kind kind, size_t count) {
    value v = value_container(m, kind);
    machine_allow(m, count * sizeof(value), kind == VALUE_LIST ? count : 0);
    *v.list = (list){.items = machine_alloc(m, count * sizeof(value)), .capacity = count};
    return v;
}

static value input_string(machine *m, slice bytes, bool is_data, const char *const *trusted_words) {
    for (const char *const *word = trusted_words; is_data && word && *word; word++) {
        if (slice_is(bytes, *word)) is_data = false;
    }
    return value_string(m, text_of(bytes, is_data));
}

value value_from_json(machine *m, const json_t *json, bool is_data, const char *const *trusted_words) {
    if (json_is_string(json)) {
        text watched;
        machine_allow(m, json_string_length(json), 0);
        if (watcher_take(m, json, &watched)) return value_string(m, watched);
        return input_string(m, (slice){json_string_value(json), json_string_length(json)}, is_data, trusted_words);
    }
    machine_enter(m);
    value v = {.kind = VALUE_NONE};
    if (json_is_object(json)) {
        v = input_container(m, VALUE_DICT, 2 * json_object_size(json));
        const char *key;
        size_t key_bytes;
        json_t *member;
        json_object_keylen_foreach((json_t *)json, key, key_bytes, member) {
            list_add(m, v.list, input_string(m, (slice){key, key_bytes}, is_data, NULL));
            list_add(m, v.list, value_from_json(m, member, is_data, trusted_words));
        }
    } else if (json_is_array(json)) {
        v = input_container(m, VALUE_LIST, json_array_size(json));
        for (size_t i = 0; i < json_array_size(json); i++)
            list_add(m, v.list, value_from_json(m, json_array_get(json, i), is_data, trusted_words));
    } else if (json_is_number(json)) {
        v = json_is_real(json) ? value_real(json_real_value(json)) : value_integer(json_integer_value(json));
    } else if (json_is_boolean(json)) {
        v = value_boolean(json_is_true(json));
    }
    machine_leave(m);
    v.is_data = is_data;
    return v;
}

static const char *kind_name(value v) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "a missing argument",
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_REAL] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a mapping",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_BUILTIN] = "a function",
    };
    return names[v.kind];
}

void value_refuse(machine *m, const char *action, value v) {
    if (v.kind == VALUE_UNDEFINED && v.text) machine_fail(m, "'%.*s' is undefined", SLICE_ARGS(*v.text));
    machine_fail(m, "%s %s", action, kind_name(v));
}

text value_as_text(machine *m, value v) {
    if (v.kind != VALUE_STRING) value_refuse(m, "expected a string, not", v);
    return *v.text;
}

int64_t value_as_integer(machine *m, value v) {
    if (!value_is_whole(v)) value_refuse(m, "expected an integer, not", v);
    return v.integer;
}

double value_as_real(machine *m, value v) {
    if (!value_is_number(v)) value_refuse(m, "expected a number, not", v);
    return v.kind == VALUE_REAL ? v.real : (double)v.integer;
}

const list *value_as_dict(machine *m, value v) {
    if (v.kind != VALUE_DICT) value_refuse(m, "expected a mapping, not", v);
    return v.list;
}

bool value_is_true(value v) {
    if (value_is_whole(v)) return v.integer != 0;
    if (v.kind == VALUE_REAL) return v.real != 0;
    if (v.kind == VALUE_STRING) return v.text->size != 0;
    if (v.kind == VALUE_LIST || v.kind == VALUE_TUPLE || v.kind == VALUE_DICT) return v.list->count != 0;
    return v.kind > VALUE_NONE;
}

static size_t equal_prefix(machine *m, const list *a, const list *b) {
    size_t count = 0;
    while (count < MIN(a->count, b->count) && value_equals(m, a->items[count], b->items[count])) count++;
    return count;
}

static bool containers_equal(machine *m, value a, value b) {
    if (a.list->count != b.list->count) return false;
    if (a.kind != VALUE_DICT) return equal_prefix(m, a.list, b.list) == a.list->count;
    for (size_t i = 0; i < a.list->count; i += 2) {
        if (!value_equals(m, a.list->items[i + 1], dict_get(m, b.list, a.list->items[i]))) return false;
    }
    return true;
}

bool value_equals(machine *m, value a, value b) {
    machine_spend(m, 1);
    if (value_is_whole(a) && value_is_whole(b)) return a.integer == b.integer;
    if (value_is_number(a) && value_is_number(b)) return value_as_real(m, a) == value_as_real(m, b);
    if (a.kind != b.kind) return false;
    if (a.kind <= VALUE_NONE) return true;
    if (a.kind == VALUE_STRING) return a.text->size == b.text->size && text_compare(m, *a.text, *b.text) == 0;
    if (a.kind > VALUE_DICT) return a.list == b.list; /* by identity; the union's pointers overlap */
    machine_enter(m);
    bool is_equal = containers_equal(m, a, b);
    machine_leave(m);
    return is_equal;
}

int value_compare(machine *m, value a, value b) {
    machine_spend(m, 1);
    if (value_is_whole(a) && value_is_whole(b)) return (a.integer > b.integer) - (a.integer < b.integer);
    if (value_is_number(a)) {
        double x = value_as_real(m, a);
        double y = value_as_real(m, b);
        return (x > y) - (x < y);
    }
    if (a.kind == VALUE_STRING) return text_compare(m, *a.text, value_as_text(m, b));
    if (!value_is_list(a)) value_refuse(m, "cannot order", a);
    if (a.kind != b.kind) value_refuse(m, "cannot order a sequence and", b);

    size_t at = equal_prefix(m, a.list, b.list);
    if (at == a.list->count || at == b.list->count) return (at < a.list->count) - (at < b.list->count);
    machine_enter(m);
    int order = value_compare(m, a.list->items[at], b.list->items[at]);
    machine_leave(m);
    return order;
}

const list *value_items(machine *m, value v) {
    if (value_is_list(v)) {
        machine_spend(m, v.list->count); /* for the caller's walk over them */
        return v.list;
    }
    if (v.kind == VALUE_DICT) return dict_column(m, v.list, 0).list;
    list *items = value_container(m, VALUE_LIST).list;
    if (v.kind == VALUE_UNDEFINED) return items;
    if (v.kind != VALUE_STRING) value_refuse(m, "cannot iterate over", v);
    for (size_t from = 0, to = 0; from < v.text->size; from = to) {
        text_next(*v.text, &to);
        list_add(m, items, value_string(m, text_part(*v.text, from, to)));
    }
    return items;
}
