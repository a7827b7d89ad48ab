/* Cutting, joining, searching and recasing texts, with each byte's origin kept. */
#include "text/jinja/watch.h"

#include <string.h>
#include <utf8proc.h>

/* For work that the C library does a word at a time. */
enum { BYTES_PER_STEP = 16 };

text text_of(slice bytes, origin from) {
    return (text){.data = bytes.data, .size = bytes.size, .origin = from};
}

slice text_bytes(text t) {
    return (slice){t.data, t.size};
}

text text_part(text t, size_t from, size_t to) {
    t.data += from;
    t.size = to - from;
    if (t.origins) t.origins += from;
    return t;
}

origin text_origin(text t, size_t at) {
    return t.origins ? t.origins[at] : t.origin;
}

bool text_has_data(text t) {
    for (size_t at = 0; at < t.size; at++) {
        if (text_origin(t, at) != ORIGIN_TEMPLATE) return true;
    }
    return false;
}

/* When `a` is the end of an earlier join, `b` goes right after it. The arena frees nothing, so without this a template
 * that gathers its output with `ns.out = ns.out + x` would take quadratic memory. */
text text_join(machine *m, text a, text b) {
    if (!a.size || !b.size) return a.size ? a : b;
    builder *owner = a.owner;
    if (!owner || a.data + a.size != owner->data + owner->size) {
        owner = machine_alloc(m, sizeof *owner);
        builder_add(m, owner, a);
    }
    builder_add(m, owner, b);
    text joined = text_part(builder_text(owner), owner->size - a.size - b.size, owner->size);
    joined.owner = owner;
    return joined;
}

int text_compare(machine *m, text a, text b) {
    size_t common = MIN(a.size, b.size);
    machine_spend(m, common / BYTES_PER_STEP);
    int order = memcmp(a.data, b.data, common);
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

size_t text_find(machine *m, text t, size_t from, text part) {
    bool is_tag = part.size > 1 && *part.data == '<';
    for (;;) {
        const char *found = memmem(t.data + from, t.size - from, part.data, part.size);
        size_t at = found ? (size_t)(found - t.data) : NOT_FOUND;
        machine_spend(m, 1 + (MIN(at, t.size) - from + part.size) / BYTES_PER_STEP);
        if (!found || !is_tag || !(text_origin(t, at) & ORIGIN_HIDES_TAGS)) return at;
        from = at + 1;
    }
}

int32_t text_next(text t, size_t *at) {
    utf8proc_int32_t code;
    utf8proc_ssize_t bytes = utf8proc_iterate((const uint8_t *)t.data + *at, (utf8proc_ssize_t)(t.size - *at), &code);
    *at += bytes > 0 ? (size_t)bytes : 1;
    return bytes > 0 ? code : 0xfffd;
}

static bool starts_character(char byte) {
    return (byte & 0xc0) != 0x80;
}

size_t text_length(machine *m, text t) {
    machine_spend(m, t.size / BYTES_PER_STEP);
    size_t length = 0;
    for (size_t i = 0; i < t.size; i++) length += starts_character(t.data[i]);
    return length;
}

bool code_is_space(int32_t code) {
    const utf8proc_property_t *p = utf8proc_get_property(code);
    return p->category == UTF8PROC_CATEGORY_ZS || p->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           p->bidi_class == UTF8PROC_BIDI_CLASS_B || p->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

/* The size of the character at `at` if it is to be stripped, or 0. */
static size_t strippable_bytes(machine *m, text t, size_t at, const text *set) {
    size_t end = at;
    int32_t code = text_next(t, &end);
    machine_spend(m, 1);
    bool strips = set ? text_find(m, *set, 0, text_part(t, at, end)) != NOT_FOUND : code_is_space(code);
    return strips ? end - at : 0;
}

text text_strip(machine *m, text t, unsigned sides, const text *set) {
    while ((sides & STRIP_LEFT) && t.size) {
        size_t bytes = strippable_bytes(m, t, 0, set);
        if (!bytes) break;
        t = text_part(t, bytes, t.size);
    }
    while ((sides & STRIP_RIGHT) && t.size) {
        size_t last = t.size - 1;
        while (last && !starts_character(t.data[last])) last--;
        if (!strippable_bytes(m, t, last, set)) break;
        t.size = last;
    }
    return t;
}

/* Maps each code point to one other. Of the few letters that Python expands, only the sharp s is expanded here. */
text text_recase(machine *m, text t, letter_case wanted) {
    machine_spend(m, t.size);
    builder out = {0};
    bool is_upper = wanted != CASE_LOWER;
    for (size_t at = 0; at < t.size;) {
        origin from = text_origin(t, at);
        int32_t code = text_next(t, &at);
        if (is_upper && code == 0xdf) {
            builder_add_string(m, &out, wanted == CASE_CAPITAL ? "Ss" : "SS", from);
        } else {
            builder_add_code(m, &out, is_upper ? utf8proc_toupper(code) : utf8proc_tolower(code), from);
        }
        bool ends_word = code_is_space(code) || (code && code < 128 && strchr("-({[<", code));
        is_upper = wanted == CASE_UPPER || (wanted == CASE_TITLE && ends_word);
    }
    return builder_text(&out);
}
