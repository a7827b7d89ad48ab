/* The filters and methods of strings. A filter prints any other value first. */
#include "text/jinja/builtins.h"
#include "text/jinja/watch.h"

static value to_string(machine *m, const arguments *a) {
    return value_string(m, value_to_text(m, a->self));
}

static value recase(machine *m, const arguments *a) {
    return value_string(m, text_recase(m, value_to_text(m, a->self), (letter_case)a->variant));
}

static value strip(machine *m, const arguments *a) {
    bool has_set = value_is_given(a->values[0]);
    text set = has_set ? value_as_text(m, a->values[0]) : (text){0};
    return value_string(m, text_strip(m, value_to_text(m, a->self), (unsigned)a->variant, has_set ? &set : NULL));
}

/* The methods `startswith` and `endswith`. The variant is 1 for `endswith`. */
static value has_affix(machine *m, const arguments *a) {
    text t = *a->self.text;
    bool has_several = a->values[0].kind == VALUE_TUPLE;
    const value *affixes = has_several ? value_items(m, a->values[0])->items : a->values;
    for (size_t i = 0; i < (has_several ? a->values[0].list->count : 1); i++) {
        text affix = value_as_text(m, affixes[i]);
        if (affix.size > t.size) continue;
        size_t from = a->variant ? t.size - affix.size : 0;
        if (text_compare(m, text_part(t, from, from + affix.size), affix) == 0) return value_boolean(true);
    }
    return value_boolean(false);
}

static value find_part(machine *m, const arguments *a) {
    size_t at = text_find(m, *a->self.text, 0, value_as_text(m, a->values[0]));
    return value_integer(at == NOT_FOUND ? -1 : (int64_t)text_length(m, text_part(*a->self.text, 0, at)));
}

/* A negative limit, which means none, becomes a huge one. */
static uint64_t limit_of(machine *m, value v) {
    return value_is_given(v) ? (uint64_t)value_as_integer(m, v) : UINT64_MAX;
}

static value split_at(machine *m, text t, text separator, uint64_t most_cuts) {
    if (!separator.size) machine_fail(m, "an empty string cannot be searched for");
    value parts = value_container(m, VALUE_LIST);
    size_t from = 0;
    for (uint64_t cuts = 0; cuts < most_cuts; cuts++) {
        size_t at = text_find(m, t, from, separator);
        if (at == NOT_FOUND) break;
        list_add(m, parts.list, value_string(m, text_part(t, from, at)));
        from = at + separator.size;
    }
    list_add(m, parts.list, value_string(m, text_part(t, from, t.size)));
    return parts;
}

static size_t first_word_bytes(text t) {
    for (size_t next = 0; next < t.size;) {
        size_t at = next;
        if (code_is_space(text_next(t, &next))) return at;
    }
    return t.size;
}

static value split_words(machine *m, text t, uint64_t most_cuts) {
    machine_spend(m, t.size);
    value words = value_container(m, VALUE_LIST);
    for (;;) {
        t = text_strip(m, t, STRIP_LEFT, NULL);
        if (!t.size) break;
        size_t end = words.list->count < most_cuts ? first_word_bytes(t) : t.size;
        list_add(m, words.list, value_string(m, text_part(t, 0, end)));
        t = text_part(t, end, t.size);
    }
    return words;
}

static value split(machine *m, const arguments *a) {
    uint64_t most_cuts = limit_of(m, a->values[1]);
    if (!value_is_given(a->values[0])) return split_words(m, *a->self.text, most_cuts);
    return split_at(m, *a->self.text, value_as_text(m, a->values[0]), most_cuts);
}

static value count_parts(machine *m, const arguments *a) {
    value parts = split_at(m, *a->self.text, value_as_text(m, a->values[0]), UINT64_MAX);
    return value_integer((int64_t)parts.list->count - 1);
}

value builtin_join(machine *m, const list *items, text separator) {
    builder out = {0};
    for (size_t i = 0; i < items->count; i++) {
        if (i) builder_add(m, &out, separator);
        builder_add(m, &out, value_to_text(m, items->items[i]));
    }
    return value_string(m, builder_text(&out));
}

static value join_items(machine *m, const arguments *a) {
    return builtin_join(m, value_items(m, a->values[0]), *a->self.text);
}

static value replace(machine *m, const arguments *a) {
    text whole = value_to_text(m, a->self);
    text old = value_as_text(m, a->values[0]);
    const list *parts = split_at(m, whole, old, limit_of(m, a->values[2])).list;
    /* Text that a template replaces, such as a "/no_think", has been obeyed, so it does not count as lost. */
    for (size_t i = 1; i < parts->count; i++) {
        size_t end = (size_t)(parts->items[i].text->data - whole.data);
        watcher_credit(m, text_part(whole, end - old.size, end));
    }
    return builtin_join(m, parts, value_as_text(m, a->values[1]));
}

/* str.format, with only bare {} fields. */
static value format(machine *m, const arguments *a) {
    const list *parts = split_at(m, *a->self.text, text_of(slice_of("{}"), false), UINT64_MAX).list;
    if (parts->count - 1 > a->count) machine_fail(m, "format has more fields than arguments");
    builder out = {0};
    for (size_t i = 0; i < parts->count; i++) {
        text part = *parts->items[i].text;
        if (text_find(m, part, 0, text_of(slice_of("{"), false)) != NOT_FOUND)
            machine_fail(m, "format supports no field but {}");
        if (i) builder_add(m, &out, value_to_text(m, a->values[i - 1]));
        builder_add(m, &out, part);
    }
    return value_string(m, builder_text(&out));
}

/* One level of indentation, from a `width` that is a string or a number of spaces. */
static const text *indentation(machine *m, value width) {
    if (width.kind == VALUE_STRING) return width.text;
    return operator_apply(m, OP_MULTIPLY, value_string(m, text_of(slice_of(" "), false)), width).text;
}

static value indent(machine *m, const arguments *a) {
    const text *margin = indentation(m, value_is_given(a->values[0]) ? a->values[0] : value_integer(4));
    text newline = text_of(slice_of("\n"), a->self.is_data);
    list *lines = split_at(m, value_as_text(m, a->self), newline, UINT64_MAX).list;
    for (size_t i = 0; i < lines->count; i++) {
        text line = *lines->items[i].text;
        if (i == 0 ? value_is_true(a->values[1]) : line.size || value_is_true(a->values[2]))
            lines->items[i] = value_string(m, text_join(m, *margin, line));
    }
    return builtin_join(m, lines, newline);
}

static value to_json(machine *m, const arguments *a) {
    json_style style = {.escapes_unicode = value_is_true(a->values[0]), .sorts_keys = value_is_true(a->values[3])};
    if (value_is_given(a->values[1])) style.indent = indentation(m, a->values[1]);
    style.item_separator = text_of(slice_of(style.indent ? "," : ", "), false);
    style.key_separator = text_of(slice_of(": "), false);
    if (value_is_given(a->values[2])) {
        style.item_separator = value_as_text(m, operator_index(m, a->values[2], value_integer(0)));
        style.key_separator = value_as_text(m, operator_index(m, a->values[2], value_integer(1)));
    }
    return value_string(m, value_to_json(m, a->self, &style));
}

const builtin string_builtins[] = {
    {.name = "string", .uses = AS_FILTER, .function = to_string},
    {.name = "safe", .uses = AS_FILTER, .function = to_string},
    {.name = "lower", .uses = AS_FILTER | ON_STRING, .function = recase, .variant = CASE_LOWER},
    {.name = "upper", .uses = AS_FILTER | ON_STRING, .function = recase, .variant = CASE_UPPER},
    {.name = "capitalize", .uses = AS_FILTER | ON_STRING, .function = recase, .variant = CASE_CAPITAL},
    {.name = "title", .uses = AS_FILTER | ON_STRING, .function = recase, .variant = CASE_TITLE},
    {.name = "trim", .uses = AS_FILTER, .function = strip, .variant = STRIP_BOTH, .parameters = {"chars"}},
    {.name = "strip", .uses = ON_STRING, .function = strip, .variant = STRIP_BOTH, .parameters = {"chars"}},
    {.name = "lstrip", .uses = ON_STRING, .function = strip, .variant = STRIP_LEFT, .parameters = {"chars"}},
    {.name = "rstrip", .uses = ON_STRING, .function = strip, .variant = STRIP_RIGHT, .parameters = {"chars"}},
    {.name = "startswith", .uses = ON_STRING, .function = has_affix, .variant = 0, .parameters = {"prefix"}},
    {.name = "endswith", .uses = ON_STRING, .function = has_affix, .variant = 1, .parameters = {"suffix"}},
    {.name = "find", .uses = ON_STRING, .function = find_part, .parameters = {"sub"}},
    {.name = "count", .uses = ON_STRING, .function = count_parts, .parameters = {"sub"}},
    {.name = "split", .uses = ON_STRING, .function = split, .parameters = {"sep", "maxsplit"}},
    {.name = "join", .uses = ON_STRING, .function = join_items, .parameters = {"iterable"}},
    {.name = "replace", .uses = AS_FILTER | ON_STRING, .function = replace, .parameters = {"old", "new", "count"}},
    {.name = "format", .uses = ON_STRING | VARIADIC, .function = format},
    {.name = "indent", .uses = AS_FILTER, .function = indent, .parameters = {"width", "first", "blank"}},
    {.name = "tojson",
     .uses = AS_FILTER,
     .function = to_json,
     .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {0},
};
