/* Lists and dicts. A dict is searched in order: those of a conversation have a few keys each. */
#include "text/jinja/value.h"

#include <string.h>

void list_add(machine *m, list *l, value item) {
    if (l->count == l->capacity) {
        l->capacity = MAX(2 * l->capacity, 4);
        value *items = machine_alloc(m, l->capacity * sizeof *items);
        if (l->count) memcpy(items, l->items, l->count * sizeof *items);
        l->items = items;
    }
    l->items[l->count++] = item;
}

void list_remove(machine *m, list *l, size_t index) {
    if (index == 0) {
        *l = (list){.items = l->items + 1, .count = l->count - 1, .capacity = l->capacity - 1};
        return;
    }
    list kept = {.items = l->items, .count = index, .capacity = index};
    machine_spend(m, l->count);
    for (size_t i = index + 1; i < l->count; i++) list_add(m, &kept, l->items[i]);
    *l = kept;
}

value list_part(machine *m, value_kind kind, const list *l, size_t from, size_t count) {
    value part = value_container(m, kind);
    if (count) *part.list = (list){.items = l->items + from, .count = count, .capacity = count};
    return part;
}

/* A merge sort of indices. A comparison may fail and jump out, which qsort would not survive. */
static void sort_indices(machine *m, size_t *order, size_t *spare, size_t count, const list *keys, int direction) {
    if (count < 2) return;
    size_t half = count / 2;
    sort_indices(m, order, spare, half, keys, direction);
    sort_indices(m, order + half, spare, count - half, keys, direction);
    for (size_t left = 0, right = half, at = 0; at < count; at++) {
        bool takes_right =
            left == half ||
            (right < count && direction * value_compare(m, keys->items[order[right]], keys->items[order[left]]) < 0);
        spare[at] = order[takes_right ? right++ : left++];
    }
    memcpy(order, spare, count * sizeof *order);
}

value list_sorted(machine *m, const list *items, const list *keys, bool descends) {
    size_t *order = machine_alloc(m, 2 * keys->count * sizeof *order);
    for (size_t i = 0; i < keys->count; i++) order[i] = i;
    sort_indices(m, order, order + keys->count, keys->count, keys, descends ? -1 : 1);
    value sorted = value_container(m, VALUE_LIST);
    for (size_t i = 0; i < keys->count; i++) list_add(m, sorted.list, items->items[order[i]]);
    return sorted;
}

static value *find_member(machine *m, const list *dict, value key) {
    for (size_t i = 0; i < dict->count; i += 2) {
        if (value_equals(m, dict->items[i], key)) return &dict->items[i + 1];
    }
    return NULL;
}

value dict_get(machine *m, const list *dict, value key) {
    const value *member = find_member(m, dict, key);
    return member ? *member : (value){.kind = VALUE_ABSENT};
}

void dict_set(machine *m, list *dict, value key, value item) {
    value *member = find_member(m, dict, key);
    if (member) {
        *member = item;
    } else {
        list_add(m, dict, key);
        list_add(m, dict, item);
    }
}

value dict_pairs(machine *m, const list *dict) {
    value pairs = value_container(m, VALUE_LIST);
    for (size_t i = 0; i < dict->count; i += 2) {
        value pair = value_container(m, VALUE_TUPLE);
        *pair.list = (list){.items = dict->items + i, .count = 2, .capacity = 2};
        list_add(m, pairs.list, pair);
    }
    return pairs;
}

value dict_column(machine *m, const list *dict, size_t column) {
    value items = value_container(m, VALUE_LIST);
    for (size_t i = column; i < dict->count; i += 2) list_add(m, items.list, dict->items[i]);
    return items;
}
