/* Arguments in brackets: JSON, Python's literals and keyword arguments, and objects with bare keys. */
#include "text/reply/reader.h"

#include <ctype.h>
#include <string.h>

static bool is_one_of(int byte, const char *bytes) {
    return byte > 0 && strchr(bytes, byte);
}

/* The text up to one of `ends`, without the white space around it. */
static slice read_up_to(reader *r, const char *ends) {
    size_t start = r->at;
    while (reader_byte(r, r->at) != END_OF_TEXT && !is_one_of(reader_byte(r, r->at), ends)) r->at++;
    return slice_trimmed(reader_since(r, start));
}

static bool holds_quote(slice text) {
    return slice_holds_any(text, "\"'`") || slice_holds(text, slice_of("”")) || slice_holds(text, slice_of("’"));
}

bool notation_read_key(reader *r, buffer *out) {
    reader_skip_space(r);
    out->size = 0;
    if (quoted_starts(r)) return quoted_read(r, out) && (reader_take(r, ":") || reader_take(r, "="));
    size_t start = r->at;
    slice key = read_up_to(r, ":={}\n");
    if (!reader_declares(r, key)) {
        r->at = start;
        key = read_up_to(r, ":=,{}[]<\n");
        if (!key.size || holds_quote(key)) return false;
    }
    buffer_append(out, key.data, key.size);
    r->failed |= out->failed;
    return reader_take(r, ":") || reader_take(r, "=");
}

/* ---- Values inside other values, which no schema types. */

static bool read_value(reader *r, uint32_t depth, buffer *out);

static bool read_string(reader *r, buffer *out) {
    buffer characters = {0};
    bool ok = quoted_read(r, &characters);
    if (ok) value_from_string(slice_of_buffer(&characters), out);
    buffer_free(&characters);
    return ok;
}

static slice read_word(reader *r) {
    return read_up_to(r, ",)]}<\n");
}

static bool is_plain_word(slice word) {
    bool has_letter = false;
    for (size_t i = 0; i < word.size; i++) has_letter |= isalnum((uint8_t)word.data[i]) || word.data[i] & 0x80;
    return has_letter && !holds_quote(word) && !slice_holds_any(word, " \t:=([{>");
}

static bool read_bare_value(reader *r, buffer *out) {
    slice word = read_word(r);
    if (value_from_word(word, JSON_TYPE_ANY, out)) return true;
    r->has_bare_string = true;
    value_from_string(word, out);
    return is_plain_word(word);
}

static bool read_nested_key(reader *r, buffer *out) {
    buffer key = {0};
    bool ok = notation_read_key(r, &key);
    value_from_string(slice_of_buffer(&key), out);
    buffer_printf(out, ":");
    buffer_free(&key);
    return ok;
}

/* Reads a list or an object whose opening bracket has been taken. */
static bool read_items(reader *r, const char *close, uint32_t depth, buffer *out) {
    bool is_object = *close == '}';
    buffer_printf(out, is_object ? "{" : "[");
    for (bool is_first = true; !reader_take(r, close); is_first = false) {
        if (!is_first) buffer_printf(out, ",");
        if (is_object && !read_nested_key(r, out)) return false;
        if (!read_value(r, depth + 1, out)) return false;
        if (!reader_take(r, ",") && !reader_sees(r, close)) return false;
    }
    buffer_printf(out, is_object ? "}" : "]");
    return true;
}

static bool read_value(reader *r, uint32_t depth, buffer *out) {
    if (depth > GRAMMAR_MOST_DEPTH) return false;
    reader_skip_space(r);
    if (reader_take(r, "{")) return read_items(r, "}", depth, out);
    if (reader_take(r, "[")) return read_items(r, "]", depth, out);
    if (reader_take(r, "(")) return read_items(r, ")", depth, out);
    return quoted_starts(r) ? read_string(r, out) : read_bare_value(r, out);
}

bool notation_read_value(reader *r, buffer *out) {
    return read_value(r, 0, out);
}

/* ---- The arguments themselves, which the schema types. */

/* Whether `text` may run on into the next argument: it holds a parameter's name, and then a colon or an equals sign. */
static bool holds_declared_key(const reader *r, slice text) {
    for (size_t at = 0; at < text.size; at++) {
        if (text.data[at] != ':' && text.data[at] != '=') continue;
        slice before = slice_trimmed((slice){.data = text.data, .size = at});
        if (slice_ends_with(before, slice_of("\"")) || slice_ends_with(before, slice_of("'"))) before.size--;
        size_t start = before.size;
        while (start && before.size - start < MOST_NAME_BYTES && !is_one_of(before.data[start - 1], ", \t\n\"'"))
            start--;
        if (reader_declares(r, slice_from(before, start))) return true;
    }
    return false;
}

/* Gemma often leaves out the opening quote of a string, and still writes the closing one. */
static bool read_unopened_string(reader *r, buffer *out) {
    slice quote = marker_text(r->syntax->quote);
    slice close = marker_text(r->syntax->call_close);
    if (!quote.size || r->is_constrained) return false;
    size_t start = r->at;
    while (!reader_match(r, r->at, quote) && !reader_match(r, r->at, close) && reader_byte(r, r->at) != END_OF_TEXT)
        r->at++;
    slice text = reader_since(r, start);
    slice trimmed = slice_trimmed(text);
    bool is_closed = trimmed.size && !is_one_of(trimmed.data[trimmed.size - 1], ":=,([{") &&
                     reader_take(r, r->syntax->quote) &&
                     (reader_sees(r, ",") || reader_sees(r, "}") || reader_sees(r, ")"));
    if (is_closed && !holds_declared_key(r, text)) {
        value_from_string(text, out);
        return true;
    }
    r->at = start;
    return false;
}

static bool read_quoted_argument(reader *r, unsigned types, buffer *out) {
    buffer characters = {0};
    bool ok = quoted_read(r, &characters);
    slice text = slice_of_buffer(&characters);
    if (ok && (types & JSON_TYPE_STRING || !value_from_text(r, text, types, out))) value_from_string(text, out);
    buffer_free(&characters);
    return ok;
}

/* A tool that wants a string, such as the text of a JSON file, gets a list or an object as it was written. */
static bool read_container_argument(reader *r, unsigned types, buffer *out) {
    size_t start = r->at;
    unsigned own_type = reader_byte(r, start) == '{' ? JSON_TYPE_OBJECT : JSON_TYPE_ARRAY;
    if (types & own_type || !(types & JSON_TYPE_STRING)) return read_value(r, 0, out);
    buffer json = {0};
    bool ok = read_value(r, 0, &json);
    slice written = reader_since(r, start);
    value_from_string(slice_holds(written, marker_text(r->syntax->quote)) ? slice_of_buffer(&json) : written, out);
    r->failed |= json.failed;
    buffer_free(&json);
    return ok;
}

static bool read_bare_argument(reader *r, unsigned types, buffer *out) {
    slice word = read_word(r);
    if (value_from_word(word, types | JSON_TYPE_NULL, out)) return true;
    r->has_bare_string = true;
    value_from_string(word, out);
    if ((types & ~JSON_TYPE_NULL) != JSON_TYPE_STRING) return is_plain_word(word);
    return word.size && !holds_quote(word) && !slice_holds_any(word, "([{") && !holds_declared_key(r, word);
}

static bool read_argument(reader *r, unsigned types, buffer *out) {
    reader_skip_space(r);
    if (quoted_starts(r)) return read_quoted_argument(r, types, out);
    if (types & JSON_TYPE_STRING && read_unopened_string(r, out)) return true;
    if (is_one_of(reader_byte(r, r->at), "([{")) return read_container_argument(r, types, out);
    return read_bare_argument(r, types, out);
}

/* After a missing comma, or a string without quotes, only a parameter's name is sure to be a key. */
static bool read_member(reader *r, bool follows_comma) {
    buffer key_bytes = {0}, value = {0};
    bool ok = notation_read_key(r, &key_bytes);
    slice key = slice_of_buffer(&key_bytes);
    ok = ok && ((follows_comma && !r->has_bare_string) || reader_declares(r, key));
    r->has_bare_string = false;
    ok = ok && read_argument(r, schema_member_types(r->schema, key), &value) && reader_add_member(r, key, &value);
    buffer_free(&key_bytes);
    buffer_free(&value);
    return ok;
}

static bool read_members(reader *r, const char *close) {
    r->is_in_arguments = true;
    r->has_bare_string = false;
    bool follows_comma = true;
    while (!reader_take(r, close)) {
        /* The closing bracket may be missing, where it cannot have been the last value's. */
        if (reader_sees(r, r->syntax->call_close)) return !follows_comma && !r->ends_in_object && !r->has_bare_string;
        if (!read_member(r, follows_comma)) return false;
        follows_comma = reader_take(r, ",");
    }
    return true;
}

bool notation_starts_arguments(reader *r) {
    return reader_sees(r, "{") || reader_sees(r, "(");
}

bool notation_read_arguments(reader *r) {
    if (reader_take(r, "{")) return read_members(r, "}");
    if (!reader_take(r, "(")) return false;
    return reader_take(r, "{") ? read_members(r, "}") && reader_take(r, ")") : read_members(r, ")");
}
