/* What an expression gives, behaving as in Python. Only a namespace or a list changes once it is made. Private to this
 * module. */
#pragma once

#include "text/jinja/text.h"

typedef enum {
    VALUE_ABSENT, /* an argument that was not passed, or a failed look-up; a template never sees it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_GENERATOR, /* what map and select give: a list that is true even when empty */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN
} value_kind;

typedef struct value value;

/* In a dict, a namespace or a scope, keys and values alternate. Start from all zeros. */
typedef struct list {
    value *items;
    size_t count, capacity;
} list;

typedef struct {
    const list *items;
    size_t index;
} loop_state;

struct value {
    value_kind kind;
    bool is_data; /* whether the value prints as data; a string's bytes have origins of their own */
    union {
        int64_t integer; /* of a boolean too */
        double real;
        const text *text; /* of an undefined value too: its name, or NULL */
        list *list;
        const loop_state *loop;
        const struct closure *macro;
        const struct bound_builtin *builtin;
    };
};

static inline value value_boolean(bool truth) {
    return (value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline value value_integer(int64_t integer) {
    return (value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline value value_real(double real) {
    return (value){.kind = VALUE_REAL, .real = real};
}

static inline bool value_is_whole(value v) {
    return v.kind == VALUE_BOOLEAN || v.kind == VALUE_INTEGER;
}

static inline bool value_is_number(value v) {
    return value_is_whole(v) || v.kind == VALUE_REAL;
}

static inline bool value_is_list(value v) {
    return v.kind >= VALUE_LIST && v.kind <= VALUE_GENERATOR;
}

static inline bool value_is_defined(value v) {
    return v.kind > VALUE_UNDEFINED;
}

/* For an optional argument, which `none` also leaves out. */
static inline bool value_is_given(value v) {
    return v.kind != VALUE_ABSENT && v.kind != VALUE_NONE;
}

value value_string(machine *m, text t);
/* An undefined value, which errors call `key` when that is a string. */
value value_undefined(value key);
/* An empty list, dict or the like. */
value value_container(machine *m, value_kind kind);
/* Borrows the strings of `json`. */
value value_from_json(machine *m, const json_t *json, bool is_data, const char *const *trusted_words);

/* Fails with `action` and the kind of `v`, as in "cannot call a list"; or with the name of an undefined value. */
__attribute__((noreturn)) void value_refuse(machine *m, const char *action, value v);
/* Each fails on another type. */
text value_as_text(machine *m, value v);
int64_t value_as_integer(machine *m, value v);
double value_as_real(machine *m, value v);
const list *value_as_dict(machine *m, value v);

bool value_is_true(value v);
bool value_equals(machine *m, value a, value b);
/* Below, at or above 0. Fails where Python has no order. */
int value_compare(machine *m, value a, value b);
/* What a for loop visits: items, keys or characters. */
const list *value_items(machine *m, value v);

void list_add(machine *m, list *l, value item);
/* Overwrites no item, since other lists may share them. */
void list_remove(machine *m, list *l, size_t index);
/* Some of the items of `l`, which it shares. */
value list_part(machine *m, value_kind kind, const list *l, size_t from, size_t count);
/* A stable sort of `items` by their `keys`, as a new list. */
value list_sorted(machine *m, const list *items, const list *keys, bool descends);

/* Absent when there is no such key. */
value dict_get(machine *m, const list *dict, value key);
void dict_set(machine *m, list *dict, value key, value item);
/* A list of (key, value) tuples; and a list of the keys (0) or the values (1). */
value dict_pairs(machine *m, const list *dict);
value dict_column(machine *m, const list *dict, size_t column);

/* ---- Printing. */

typedef struct {
    const text *indent; /* NULL for one line */
    text item_separator, key_separator;
    bool sorts_keys, escapes_unicode;
} json_style;

/* As Python's str and json.dumps. */
text value_to_text(machine *m, value v);
text value_to_json(machine *m, value v, const json_style *style);
