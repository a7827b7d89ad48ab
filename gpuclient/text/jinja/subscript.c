/* Members, items and slices. What is not there is undefined, but reaching into an undefined value is an error. */
#include "text/jinja/builtins.h"

static const value absent = {.kind = VALUE_ABSENT};

static value item_at(const list *items, size_t index) {
    return index < items->count ? items->items[index] : absent;
}

static value loop_member(const loop_state *loop, slice name) {
    int64_t index = (int64_t)loop->index;
    int64_t length = (int64_t)loop->items->count;
    if (slice_is(name, "index0")) return value_integer(index);
    if (slice_is(name, "index")) return value_integer(index + 1);
    if (slice_is(name, "first")) return value_boolean(index == 0);
    if (slice_is(name, "last")) return value_boolean(index == length - 1);
    if (slice_is(name, "length")) return value_integer(length);
    if (slice_is(name, "revindex")) return value_integer(length - index);
    if (slice_is(name, "revindex0")) return value_integer(length - index - 1);
    if (slice_is(name, "previtem")) return item_at(loop->items, loop->index - 1);
    if (slice_is(name, "nextitem")) return item_at(loop->items, loop->index + 1);
    return absent;
}

/* Where character `index` starts, or the size when the text is shorter. */
static size_t offset_of(machine *m, text t, int64_t index) {
    size_t at = 0;
    for (; index > 0 && at < t.size; index--) text_next(t, &at);
    machine_spend(m, at / 4);
    return at;
}

static value characters_between(machine *m, text t, int64_t start, int64_t stop) {
    t = text_part(t, offset_of(m, t, start), t.size);
    return value_string(m, text_part(t, 0, offset_of(m, t, stop - start)));
}

static int64_t length_of(machine *m, value v) {
    return (int64_t)(v.kind == VALUE_STRING ? text_length(m, *v.text) : v.list->count);
}

static value find_item(machine *m, value object, value key) {
    if (object.kind == VALUE_UNDEFINED) value_refuse(m, "cannot reach into", object);
    if (object.kind == VALUE_DICT || object.kind == VALUE_NAMESPACE) return dict_get(m, object.list, key);
    if (object.kind == VALUE_LOOP && key.kind == VALUE_STRING) return loop_member(object.loop, text_bytes(*key.text));
    if (!value_is_whole(key) || (object.kind != VALUE_STRING && !value_is_list(object))) return absent;

    int64_t length = length_of(m, object);
    int64_t index = key.integer < 0 ? key.integer + length : key.integer;
    if (index < 0 || index >= length) return absent;
    return value_is_list(object) ? object.list->items[index] : characters_between(m, *object.text, index, index + 1);
}

value operator_attribute(machine *m, value object, value name) {
    value found = builtin_find_method(m, object, text_bytes(*name.text));
    if (found.kind == VALUE_ABSENT) found = find_item(m, object, name);
    return found.kind == VALUE_ABSENT ? value_undefined(name) : found;
}

value operator_index(machine *m, value object, value key) {
    value found = find_item(m, object, key);
    if (found.kind == VALUE_ABSENT && key.kind == VALUE_STRING)
        found = builtin_find_method(m, object, text_bytes(*key.text));
    return found.kind == VALUE_ABSENT ? value_undefined(key) : found;
}

/* A slice's start or stop as an index, as Python clamps it. Going backwards, the ends are length - 1 and -1. */
static int64_t clamp_bound(machine *m, value bound, int64_t length, bool is_backward, bool is_start) {
    int64_t low = is_backward ? -1 : 0;
    int64_t high = low + length;
    if (!value_is_given(bound)) return is_start == is_backward ? high : low;
    int64_t index = value_as_integer(m, bound);
    if (index < 0) index += length;
    return MAX(low, MIN(index, high));
}

value operator_slice(machine *m, value object, const value bounds[3]) {
    bool is_string = object.kind == VALUE_STRING;
    if (!is_string && !value_is_list(object)) value_refuse(m, "cannot slice", object);
    int64_t length = length_of(m, object);
    int64_t stride = value_is_given(bounds[2]) ? value_as_integer(m, bounds[2]) : 1;
    if (!stride) machine_fail(m, "a slice's step cannot be zero");
    stride = MAX(-length - 1, MIN(stride, length + 1));
    int64_t start = clamp_bound(m, bounds[0], length, stride < 0, true);
    int64_t stop = clamp_bound(m, bounds[1], length, stride < 0, false);
    if (is_string && stride == 1) return characters_between(m, *object.text, start, stop);

    if (stride == 1) {
        value shared = list_part(m, object.kind, object.list, (size_t)start, (size_t)MAX(stop - start, 0));
        shared.is_data = object.is_data;
        return shared;
    }

    const list *items = is_string ? value_items(m, object) : object.list;
    value part = value_container(m, is_string ? VALUE_LIST : object.kind);
    part.is_data = object.is_data;
    for (int64_t i = start; stride < 0 ? i > stop : i < stop; i += stride)
        list_add(m, part.list, item_at(items, (size_t)i));
    return is_string ? builtin_join(m, part.list, text_of(slice_of(""), false)) : part;
}
