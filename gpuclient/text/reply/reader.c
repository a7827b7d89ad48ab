/* The cursor's moves, and the arguments that it has gathered. */
#include "text/reply/reader.h"

#include <ctype.h>

int reader_byte(reader *r, size_t at) {
    if (at < r->text.size) return (uint8_t)r->text.data[at];
    r->reached_end = true;
    return END_OF_TEXT;
}

size_t reader_match(reader *r, size_t at, slice text) {
    for (size_t i = 0; i < text.size; i++) {
        if (reader_byte(r, at + i) != (uint8_t)text.data[i]) return 0;
    }
    return text.size;
}

void reader_skip_space(reader *r) {
    while (isspace(reader_byte(r, r->at))) r->at++;
}

bool reader_take(reader *r, const char *marker) {
    slice text = marker_text(marker);
    if (!text.size) return false;
    size_t start = r->at;
    reader_skip_space(r);
    size_t size = reader_match(r, r->at, text);
    r->at = size ? r->at + size : start;
    return size > 0;
}

bool reader_sees(reader *r, const char *marker) {
    size_t start = r->at;
    bool is_there = reader_take(r, marker);
    r->at = start;
    return is_there;
}

bool reader_ends_turn(reader *r) {
    size_t at = r->at;
    while (isspace(reader_byte(r, at))) at++;
    return at == r->text.size && r->ends_turn;
}

bool reader_sees_opener(reader *r) {
    const call_syntax *s = r->syntax;
    return reader_sees(r, s->group_open) || reader_sees(r, s->call_open) || reader_sees(r, s->alias) ||
           reader_sees(r, s->name_open);
}

slice reader_since(const reader *r, size_t start) {
    return (slice){.data = r->text.data + start, .size = r->at - start};
}

reader reader_within(const reader *r, slice text) {
    reader inner = *r;
    inner.text = text;
    inner.at = 0;
    inner.ends_turn = true;
    inner.has_bare_string = false;
    return inner;
}

bool reader_declares(const reader *r, slice key) {
    return json_object_getn(r->declared, key.data, key.size) != NULL;
}

bool reader_has_member(const reader *r, slice key) {
    return json_object_getn(r->members, key.data, key.size) != NULL;
}

/* The grammar cannot stop a model from repeating a key that the schema does not name. The last value then counts. */
bool reader_add_member(reader *r, slice key, buffer *value) {
    slice text = slice_of_buffer(value);
    json_t *json = value->failed ? NULL : json_stringn_nocheck(text.data, text.size);
    r->ends_in_object = slice_ends_with(text, slice_of("}"));
    buffer_free(value);
    const json_t *earlier = json_object_getn(r->members, key.data, key.size);
    bool agrees = !earlier || r->is_constrained || json_equal(earlier, json);
    r->failed |= json_object_setn_new_nocheck(r->members, key.data, key.size, json) != 0;
    return agrees && !r->failed;
}
