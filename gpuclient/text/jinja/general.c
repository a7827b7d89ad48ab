/* The global functions, and the filters of numbers and of any value. */
#include "text/jinja/builtins.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Templates index the messages with a range, so it must be as long as any conversation. */
enum { MOST_RANGE_ITEMS = 1 << 20 };

static value or_default(machine *m, const arguments *a) {
    if (value_is_true(a->values[1]) ? value_is_true(a->self) : value_is_defined(a->self)) return a->self;
    return a->values[0].kind == VALUE_ABSENT ? value_string(m, value_to_text(m, a->values[0])) : a->values[0];
}

static const char *terminated(machine *m, text t) {
    return memcpy(machine_alloc(m, t.size + 1), t.data, t.size);
}

/* Absent unless the whole text is a decimal number. */
static value parse_number(machine *m, text t) {
    t = text_strip(m, t, STRIP_BOTH, NULL);
    const char *digits = terminated(m, t);
    if (!t.size || strspn(digits, "+-.0123456789eE") < t.size) return (value){.kind = VALUE_ABSENT};
    char *end;
    errno = 0;
    value number = value_integer(strtoll(digits, &end, 10));
    if (errno || *end) number = value_real(strtod(digits, &end));
    return *end ? (value){.kind = VALUE_ABSENT} : number;
}

/* The filters `int` and `float`. The variant is the value_kind wanted. */
static value to_number(machine *m, const arguments *a) {
    if (!value_is_defined(a->self)) value_refuse(m, "cannot convert", a->self);
    value number = a->self.kind == VALUE_STRING ? parse_number(m, *a->self.text) : a->self;
    if (!value_is_number(number) && a->values[0].kind != VALUE_ABSENT) return a->values[0];
    if (!value_is_number(number)) number = value_integer(0);

    double real = value_as_real(m, number);
    if (a->variant == VALUE_REAL) {
        number = value_real(real);
    } else if (value_is_whole(number) || fabs(real) < 0x1p63) {
        number = value_integer(value_is_whole(number) ? number.integer : (int64_t)real);
    } else {
        machine_fail(m, "%g does not fit in a 64-bit integer", real);
    }
    number.is_data = a->self.is_data;
    return number;
}

static value magnitude(machine *m, const arguments *a) {
    return operator_apply(m, OP_MULTIPLY, value_integer(signbit(value_as_real(m, a->self)) ? -1 : 1), a->self);
}

/* The numbers from 0 to at least `highest`, in either order. Ranges share them, because Gemma's templates make a range
 * over the rest of the conversation for each message. */
static const list *shared_range(machine *m, size_t highest, bool descends) {
    const list **counts = &m->shared_ranges[descends];
    if (*counts && highest < (*counts)->count) return *counts;
    size_t count = 2 * highest + 1;
    value *items = machine_alloc(m, count * sizeof *items);
    for (size_t i = 0; i < count; i++) items[i] = value_integer((int64_t)(descends ? count - 1 - i : i));
    *counts = machine_keep(m, &(list){.items = items, .count = count, .capacity = count}, sizeof(list));
    return *counts;
}

static value range(machine *m, const arguments *a) {
    bool has_start = a->values[1].kind != VALUE_ABSENT;
    int64_t at = has_start ? value_as_integer(m, a->values[0]) : 0;
    int64_t stop = value_as_integer(m, a->values[has_start]);
    int64_t stride = a->values[2].kind == VALUE_ABSENT ? 1 : value_as_integer(m, a->values[2]);
    if (!stride) machine_fail(m, "a range's step cannot be zero");

    if (stride == 1 && 0 <= at && at < stop && stop <= MOST_RANGE_ITEMS)
        return list_part(m, VALUE_LIST, shared_range(m, (size_t)stop - 1, false), (size_t)at, (size_t)(stop - at));
    if (stride == -1 && -1 <= stop && stop < at && at < MOST_RANGE_ITEMS) {
        const list *counts = shared_range(m, (size_t)at, true);
        return list_part(m, VALUE_LIST, counts, counts->count - 1 - (size_t)at, (size_t)(at - stop));
    }

    value items = value_container(m, VALUE_LIST);
    while (stride < 0 ? at > stop : at < stop) {
        if (items.list->count == MOST_RANGE_ITEMS) machine_fail(m, "a range has over %d items", MOST_RANGE_ITEMS);
        list_add(m, items.list, value_integer(at));
        if (__builtin_add_overflow(at, stride, &at)) break;
    }
    return items;
}

/* The functions `dict` and `namespace`. The variant is the value_kind to make. */
static value make_mapping(machine *m, const arguments *a) {
    value mapping = value_container(m, (value_kind)a->variant);
    for (size_t i = 0; i < a->count; i++) {
        if (a->names[i]) {
            dict_set(m, mapping.list, (value){.kind = VALUE_STRING, .text = a->names[i]}, a->values[i]);
            continue;
        }
        const list *source = value_as_dict(m, a->values[i]);
        for (size_t k = 0; k < source->count; k += 2) dict_set(m, mapping.list, source->items[k], source->items[k + 1]);
    }
    return mapping;
}

static value cycle(machine *m, const arguments *a) {
    if (!a->count) machine_fail(m, "cycle needs an argument");
    return a->values[a->self.loop->index % a->count];
}

static value raise_exception(machine *m, const arguments *a) {
    machine_fail(m, "%s", terminated(m, value_to_text(m, a->values[0])));
}

static value strftime_now(machine *m, const arguments *a) {
    text format = value_as_text(m, a->values[0]);
    size_t capacity = 32 * format.size + 1;
    char *out = machine_alloc(m, capacity);
    size_t size = strftime(out, capacity, terminated(m, format), m->now);
    return value_string(m, text_of((slice){out, size}, text_has_data(format)));
}

const builtin general_builtins[] = {
    {.name = "default", .uses = AS_FILTER, .function = or_default, .parameters = {"default_value", "boolean"}},
    {.name = "d", .uses = AS_FILTER, .function = or_default, .parameters = {"default_value", "boolean"}},
    {.name = "int", .uses = AS_FILTER, .function = to_number, .variant = VALUE_INTEGER, .parameters = {"default"}},
    {.name = "float", .uses = AS_FILTER, .function = to_number, .variant = VALUE_REAL, .parameters = {"default"}},
    {.name = "abs", .uses = AS_FILTER, .function = magnitude},
    {.name = "range", .uses = AS_FUNCTION, .function = range, .parameters = {"start", "stop", "step"}},
    {.name = "namespace", .uses = AS_FUNCTION | VARIADIC, .function = make_mapping, .variant = VALUE_NAMESPACE},
    {.name = "dict", .uses = AS_FUNCTION | VARIADIC, .function = make_mapping, .variant = VALUE_DICT},
    {.name = "cycle", .uses = ON_LOOP | VARIADIC, .function = cycle},
    {.name = "raise_exception", .uses = AS_FUNCTION, .function = raise_exception, .parameters = {"message"}},
    {.name = "strftime_now", .uses = AS_FUNCTION, .function = strftime_now, .parameters = {"format"}},
    {0},
};
