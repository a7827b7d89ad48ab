/* Reads all of a call but its arguments: the markers around it, the function's name, and a JSON envelope. */
#include "text/grammar/harmony.h"
#include "text/reply/reader.h"

#include <ctype.h>
#include <string.h>

typedef struct {
    reader r;
    const json_t *tools;
    call *out;
    call_body body;   /* the kind that was read, which may not be the syntax's own */
    bool has_own_end; /* a closing brace or tag shows that no argument is missing */
} attempt;

/* ---- Names. */

static bool is_name_byte(int byte) {
    return isalnum(byte) || byte >= 0x80 || (byte > 0 && strchr("_-./:", byte));
}

static bool is_likely_name(slice name) {
    if (!name.size || name.size > MOST_NAME_BYTES || !(isalpha((uint8_t)*name.data) || *name.data == '_')) return false;
    for (size_t i = 0; i < name.size; i++) {
        if (!is_name_byte((uint8_t)name.data[i])) return false;
    }
    return !strchr("-./:", name.data[name.size - 1]);
}

static const json_t *find_tool(const attempt *a, slice name) {
    return json_object_getn(a->tools, name.data, name.size);
}

/* A call of a function that was not declared is passed on, so that the client can tell the model. Such a call needs an
 * opening marker, or any word could be one. */
static bool set_name(attempt *a, slice name) {
    static const char *const namespaces[] = {"functions.", "default_api.", "default_api:"};
    for (size_t i = 0; i < COUNT_OF(namespaces); i++) {
        size_t size = strlen(namespaces[i]);
        bool is_inside = name.size > size && memcmp(name.data, namespaces[i], size) == 0;
        if (is_inside && !find_tool(a, name) && find_tool(a, slice_from(name, size))) name = slice_from(name, size);
    }
    reader *r = &a->r;
    r->schema = find_tool(a, name);
    if (!r->schema && !(a->out->is_opened && is_likely_name(name))) return false;
    buffer_append(&a->out->name, name.data, name.size);
    r->declared = schema_member_names(r->schema);
    r->failed |= !r->declared;
    return true;
}

/* The longest name of a declared function that starts at the cursor. */
static slice match_declared_name(attempt *a) {
    slice longest = slice_of("");
    const char *name;
    const json_t *schema;
    json_object_foreach((json_t *)a->tools, name, schema) {
        if (reader_match(&a->r, a->r.at, slice_of(name)) > longest.size) longest = slice_of(name);
    }
    return longest;
}

static slice read_name(attempt *a) {
    reader *r = &a->r;
    slice declared = match_declared_name(a);
    slice id_open = marker_text(r->syntax->id_open);
    size_t start = r->at;
    r->at += declared.size;
    size_t declared_end = r->at;
    while (r->at - start <= MOST_NAME_BYTES && is_name_byte(reader_byte(r, r->at)) && !reader_match(r, r->at, id_open))
        r->at++;
    /* GLM may leave out the tag between the name and the first key. */
    slice key_close = marker_text(r->syntax->key_close);
    if (declared.size && *key_close.data == '<' && reader_match(r, r->at, key_close)) r->at = declared_end;
    return reader_since(r, start);
}

/* ---- A name, and then arguments. */

static bool take_quote(reader *r) {
    return reader_take(r, "\"") || reader_take(r, "'");
}

static bool read_named_body(attempt *a) {
    reader *r = &a->r;
    const call_syntax *s = r->syntax;
    bool is_opened = reader_take(r, s->name_open) || !s->name_open;
    bool is_quoted = take_quote(r);
    if (!r->is_constrained) reader_skip_space(r);
    if (!set_name(a, read_name(a))) return false;
    if (is_quoted && !take_quote(r)) return false;
    if (reader_take(r, s->id_open)) {
        while (isalnum(reader_byte(r, r->at))) r->at++;
    }
    bool is_closed = reader_take(r, s->name_close) || !marker_text(s->name_close).size;
    bool is_whole = is_opened && is_closed && s->body != BODY_ENVELOPE;
    if (!r->schema && !is_whole) return false;

    a->body = s->body == BODY_TAGGED && !notation_starts_arguments(r) ? BODY_TAGGED : BODY_OBJECT;
    a->out->is_native = is_whole && a->body == s->body;
    /* An unknown word between two tags is a quotation, unless a marker of its own or an argument shows otherwise. */
    if (a->body == BODY_TAGGED) return tagged_read_arguments(r) && (r->schema || s->name_open || r->is_in_arguments);
    if (!notation_starts_arguments(r)) return r->schema && reader_sees(r, s->call_close);
    a->has_own_end = true;
    return notation_read_arguments(r);
}

/* ---- An envelope: {"name": ..., "arguments": ...}. */

/* Besides an object, the arguments may be null, or JSON inside a string. */
static bool read_envelope_arguments(reader *r) {
    reader_skip_space(r);
    if (reader_take(r, "null") || reader_take(r, "None")) return true;
    if (!quoted_starts(r)) return reader_sees(r, "{") && notation_read_arguments(r);
    buffer text = {0};
    r->is_in_arguments = true;
    bool ok = quoted_read(r, &text);
    reader inner = reader_within(r, slice_of_buffer(&text));
    ok = ok && (!text.size || (notation_read_arguments(&inner) && reader_ends_turn(&inner)));
    r->failed |= inner.failed;
    buffer_free(&text);
    return ok;
}

typedef struct {
    size_t arguments_at;     /* their offset, or 0 before they have come */
    bool are_arguments_read; /* false if they came before the name, whose schema gives their types */
} envelope;

static bool read_envelope_member(attempt *a, slice key, envelope *e) {
    reader *r = &a->r;
    buffer value = {0};
    bool ok = false;
    reader_skip_space(r);
    if (slice_is(key, "name")) {
        ok = !a->out->name.size && quoted_read(r, &value) && set_name(a, slice_of_buffer(&value));
    } else if ((slice_is(key, "arguments") || slice_is(key, "parameters")) && !e->arguments_at) {
        e->arguments_at = r->at;
        e->are_arguments_read = a->out->name.size > 0;
        r->is_in_arguments = true;
        ok = e->are_arguments_read ? read_envelope_arguments(r) : notation_read_value(r, &value);
    } else if (slice_is(key, "type")) {
        ok = quoted_read(r, &value) && slice_is(slice_of_buffer(&value), "function");
    } else if (slice_is(key, "id")) {
        ok = !reader_declares(r, key) && quoted_read(r, &value);
    }
    buffer_free(&value);
    return ok;
}

/* An unknown member fails the call: it may be an argument that a misplaced brace left outside. */
static bool read_envelope(attempt *a) {
    reader *r = &a->r;
    a->body = BODY_ENVELOPE;
    a->out->is_native = r->syntax->body == BODY_ENVELOPE;
    r->is_in_arguments = a->out->is_opened;
    reader_skip_space(r);
    bool ok = a->out->is_opened || quoted_starts(r);
    envelope e = {0};
    buffer key = {0};
    while (ok) {
        ok = notation_read_key(r, &key) && read_envelope_member(a, slice_of_buffer(&key), &e);
        if (ok && (!reader_take(r, ",") || reader_sees(r, "}"))) break;
    }
    buffer_free(&key);
    if (!ok || !a->out->name.size || (!e.arguments_at && !a->out->is_opened)) return false;

    a->has_own_end = true;
    if (!reader_take(r, "}")) {
        bool ends_there = reader_sees(r, r->syntax->call_close) || reader_sees(r, "]") || reader_ends_turn(r);
        if (!ends_there || !e.are_arguments_read || r->ends_in_object) return false;
    }
    if (!e.arguments_at || e.are_arguments_read) return true;
    size_t end = r->at;
    r->at = e.arguments_at;
    ok = read_envelope_arguments(r);
    r->at = end;
    return ok;
}

/* ---- One of Harmony's messages, from its recipient on. */

/* Where a marker is missing, the header's next word runs into the name. */
static slice without_next_word(const attempt *a, slice name) {
    static const char *const words[] = {"commentary", "analysis", "json"};
    for (size_t i = 0; !find_tool(a, name) && i < COUNT_OF(words); i++) {
        if (!slice_ends_with(name, slice_of(words[i]))) continue;
        slice stem = {.data = name.data, .size = name.size - strlen(words[i])};
        if (find_tool(a, stem)) return stem;
    }
    return name;
}

static bool read_message(attempt *a) {
    reader *r = &a->r;
    if (!reader_take(r, HARMONY_RECIPIENT)) return false;
    a->out->is_opened = r->is_in_arguments = true;
    reader_take(r, HARMONY_NAMESPACE);
    if (!set_name(a, without_next_word(a, read_name(a)))) return false;
    while (!reader_sees(r, HARMONY_MESSAGE) && !reader_sees(r, "{")) {
        if (r->at > MOST_HEADER_BYTES || reader_byte(r, r->at) == END_OF_TEXT || reader_sees(r, HARMONY_END))
            return false;
        r->at++;
    }
    a->out->is_native = reader_take(r, HARMONY_MESSAGE);
    if (!reader_sees(r, "{")) return r->schema && !json_object_size(r->declared) && reader_ends_turn(r);
    if (!notation_read_arguments(r)) return false;
    while (reader_take(r, "}")) continue; /* surplus braces */
    return reader_ends_turn(r) || reader_sees(r, "<|");
}

/* ---- The markers around a call. */

static void skip_call_separator(reader *r) {
    if (!reader_take(r, ",")) reader_take(r, ";");
}

static bool sees_next_call(attempt *a) {
    reader *r = &a->r;
    size_t start = r->at;
    skip_call_separator(r);
    bool is_there = reader_sees_opener(r) || (a->body == BODY_ENVELOPE && reader_sees(r, "{"));
    r->at = start;
    return is_there;
}

/* Whether a sentence on a line of its own follows, which is no part of the call. */
static bool sees_prose(reader *r) {
    size_t start = r->at;
    reader_skip_space(r);
    bool is_prose = slice_holds_any(reader_since(r, start), "\n") && isupper(reader_byte(r, r->at));
    r->at = start;
    return is_prose;
}

static bool has_every_parameter(const reader *r) {
    const char *name;
    const json_t *schema;
    json_object_foreach(r->declared, name, schema) {
        if (!reader_has_member(r, slice_of(name))) return false;
    }
    return json_object_size(r->declared) > 0;
}

/* The markers that close a call may be missing, where what follows shows that it is over. */
static bool read_end(attempt *a) {
    reader *r = &a->r;
    const call_syntax *s = r->syntax;
    while (a->body != BODY_TAGGED && reader_take(r, "}")) continue; /* surplus braces */
    bool has_body_close = reader_take(r, s->body_close);
    bool ends_list = a->body == BODY_ENVELOPE && reader_take(r, "]");
    if ((ends_list && s->is_list) || reader_take(r, s->call_close) || reader_take(r, s->group_close)) return true;

    bool is_opened = a->out->is_opened;
    bool has_opener = s->group_open || s->call_open;
    if (!a->has_own_end && !has_body_close && !has_every_parameter(r)) return false;
    if (sees_next_call(a) && (is_opened || !has_opener || s->is_list || a->body != BODY_ENVELOPE)) {
        a->out->next_follows = is_opened ? FOLLOWS_OPENED_CALL : FOLLOWS_BARE_CALL;
        return true;
    }
    /* JSON with neither marker around it may be the answer itself. */
    if (!is_opened && has_opener && !has_body_close && a->body != BODY_OBJECT) return false;
    if (reader_ends_turn(r)) return true;
    return (has_body_close || (is_opened && sees_prose(r))) && (r->ends_turn || !r->reached_end);
}

static bool read_whole_call(attempt *a, call_predecessor follows) {
    reader *r = &a->r;
    const call_syntax *s = r->syntax;
    if (s->body == BODY_MESSAGE) return read_message(a);
    a->out->is_opened = follows == FOLLOWS_OPENED_CALL;
    if (follows != FOLLOWS_NO_CALL) skip_call_separator(r);
    while (reader_take(r, s->group_open) || reader_take(r, s->call_open) || reader_take(r, s->alias))
        a->out->is_opened = true;
    bool is_in_list = reader_take(r, "[");
    if (reader_take(r, "{")) return read_envelope(a) && read_end(a);
    bool may_be_named = a->out->is_opened || reader_sees(r, s->name_open);
    return !is_in_list && may_be_named && read_named_body(a) && read_end(a);
}

static void join_members(json_t *members, buffer *out) {
    const char *key;
    size_t key_size;
    const json_t *value;
    buffer_printf(out, "{");
    json_object_keylen_foreach(members, key, key_size, value) {
        if (out->size > 1) buffer_printf(out, ",");
        value_from_string((slice){.data = key, .size = key_size}, out);
        buffer_printf(out, ":");
        buffer_append(out, json_string_value(value), json_string_length(value));
    }
    buffer_printf(out, "}");
}

static call read_in_syntax(const call_text *source, const call_syntax *syntax) {
    call c = {0};
    attempt a = {.tools = source->tools, .out = &c};
    a.r = (reader){.syntax = syntax,
                   .text = source->text,
                   .ends_turn = source->ends_turn,
                   .is_constrained = source->is_constrained,
                   .members = json_object()};
    c.is_call = read_whole_call(&a, source->follows);
    if (c.is_call) join_members(a.r.members, &c.arguments);
    c.reached_end = a.r.reached_end;
    c.size = c.is_call || a.r.is_in_arguments ? a.r.at : 0;
    c.failed = a.r.failed || !a.r.members || c.name.failed || c.arguments.failed;
    json_decref(a.r.declared);
    json_decref(a.r.members);
    return c;
}

call call_read(const call_text *source) {
    const dialect *d = source->dialect;
    call own = read_in_syntax(source, &d->calls);
    if (own.size || own.failed || !own.is_opened || !d->fallback) return own;
    call other = read_in_syntax(source, &d->fallback->calls);
    other.reached_end |= own.reached_end;
    other.is_native = false;
    call_free(&own);
    return other;
}

void call_free(call *c) {
    buffer_free(&c->name);
    buffer_free(&c->arguments);
}

void call_list_openers(const call_syntax *syntax, const char *openers[MOST_OPENERS]) {
    openers[0] = syntax->group_open;
    openers[1] = syntax->call_open;
    openers[2] = syntax->alias;
    openers[3] = syntax->name_open;
    if (syntax->body == BODY_ENVELOPE) openers[3] = syntax->is_list ? "[" : "{";
}
