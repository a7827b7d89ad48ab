/* Counts, for each watched string, the characters that the template has yet to print. */
#include "text/jinja/watch.h"

#include <stdlib.h>
#include <string.h>

/* With more watches than origins, several share an origin, and so a count. A loss among them still shows. */
enum { WATCH_ORIGINS = ORIGIN_HIDES_TAGS - ORIGIN_FIRST_WATCH };

typedef struct watcher {
    const jinja_watch *watches; /* by the address of their strings */
    size_t count;
    bool *is_taken; /* for each watch: the data may hold one string in several places, and it is owed once */
    int64_t owed[]; /* for each origin, the characters that came in less those that went out */
} watcher;

static int compare_addresses(const void *a, const void *b) {
    uintptr_t x = (uintptr_t)((const jinja_watch *)a)->string;
    uintptr_t y = (uintptr_t)((const jinja_watch *)b)->string;
    return (x > y) - (x < y);
}

void watcher_start(machine *m, jinja_watch *watches, size_t count) {
    if (!count) return;
    qsort(watches, count, sizeof *watches, compare_addresses);
    m->watcher = machine_alloc(m, sizeof(watcher) + MIN(count, (size_t)WATCH_ORIGINS) * sizeof(int64_t));
    m->watcher->watches = watches;
    m->watcher->count = count;
    m->watcher->is_taken = machine_alloc(m, count * sizeof(bool));
}

/* White space does not count, since templates trim it. */
static void add_to_owed(watcher *w, text t, int64_t each) {
    for (size_t at = 0; at < t.size;) {
        origin from = text_origin(t, at) & (ORIGIN_HIDES_TAGS - 1);
        uint8_t byte = (uint8_t)t.data[at];
        if (from < ORIGIN_FIRST_WATCH || byte <= ' ') {
            at++;
        } else if (byte < 0x80) {
            at++;
            w->owed[from - ORIGIN_FIRST_WATCH] += each;
        } else if (!code_is_space(text_next(t, &at))) {
            w->owed[from - ORIGIN_FIRST_WATCH] += each;
        }
    }
}

bool watcher_take(machine *m, const json_t *string, text *out) {
    watcher *w = m->watcher;
    if (!w) return false;
    const jinja_watch *found =
        bsearch(&(jinja_watch){.string = string}, w->watches, w->count, sizeof *found, compare_addresses);
    if (!found) return false;

    size_t index = (size_t)(found - w->watches);
    origin own = (origin)(ORIGIN_FIRST_WATCH + index % WATCH_ORIGINS);
    if (found->hides_tags) own |= ORIGIN_HIDES_TAGS;
    slice bytes = {json_string_value(string), json_string_length(string)};
    text free_part = text_part(text_of(bytes, ORIGIN_DATA), 0, found->from);
    text watched_part = text_part(text_of(bytes, own), found->from, bytes.size);
    if (!w->is_taken[index]) add_to_owed(w, watched_part, 1);
    w->is_taken[index] = true;
    *out = text_join(m, free_part, watched_part);
    out->origin = own; /* which makes the value data, where its bytes have origins of their own */
    return true;
}

void watcher_credit(machine *m, text t) {
    if (m->watcher && (t.origins || t.origin >= ORIGIN_FIRST_WATCH)) add_to_owed(m->watcher, t, -1);
}

static bool is_in_output(const jinja_watch *watch, const jinja_output *out) {
    return memmem(out->text.data, out->text.size, json_string_value(watch->string), json_string_length(watch->string));
}

/* Of the watches that share an origin, one whose text is nowhere in the output is the one to blame. */
static const jinja_watch *blame(const watcher *w, size_t first, const jinja_output *out) {
    size_t at = first;
    while (at + WATCH_ORIGINS < w->count && is_in_output(&w->watches[at], out)) at += WATCH_ORIGINS;
    return &w->watches[at];
}

const jinja_watch *watcher_first_lost(const machine *m, const jinja_output *out) {
    const watcher *w = m->watcher;
    size_t first = SIZE_MAX;
    for (size_t i = 0; w && i < w->count; i++) {
        if (w->owed[i % WATCH_ORIGINS] > 0 && (first == SIZE_MAX || w->watches[i].label < w->watches[first].label))
            first = i;
    }
    return first == SIZE_MAX ? NULL : blame(w, first % WATCH_ORIGINS, out);
}
