/* Typed reads of a request's members, and the notices about those that are ignored. */
#include "server/api/fields.h"

#include <math.h>
#include <string.h>

enum { MOST_NOTES = 200 };

static const char *kinds_name(unsigned kinds) {
    if (kinds & AS_STRING && kinds & AS_ARRAY) return "text or a list";
    if (kinds & AS_STRING) return kinds & AS_OBJECT ? "text or an object" : "text";
    if (kinds & AS_OBJECT) return kinds & AS_ARRAY ? "an object or a list" : "an object";
    if (kinds & AS_ARRAY) return "a list";
    return kinds & AS_NUMBER ? "a number" : "true or false";
}

json_t *field(exchange *x, const json_t *object, const char *key, unsigned kinds) {
    json_t *value = json_object_get(object, key);
    if (object == x->body) json_object_del(x->unread, key);
    if (!value || json_is_null(value)) return NULL;
    if (kinds >> json_typeof(value) & 1) return value;
    refuse(x, "%s must be %s", key, kinds_name(kinds));
    return NULL;
}

json_t *field_needed(exchange *x, const json_t *object, const char *key, unsigned kinds) {
    json_t *value = field(x, object, key, kinds);
    if (!value) refuse(x, "%s is required", key);
    return value;
}

const char *field_word(exchange *x, const json_t *object, const char *key) {
    const json_t *value = field(x, object, key, AS_STRING);
    return value ? json_string_value(value) : "";
}

bool field_is(exchange *x, const json_t *object, const char *key, const char *word) {
    return strcmp(field_word(x, object, key), word) == 0;
}

bool field_flag(exchange *x, const json_t *object, const char *key, bool unset) {
    const json_t *value = field(x, object, key, AS_FLAG);
    return value ? json_is_true(value) : unset;
}

double field_real(exchange *x, const json_t *object, const char *key, double unset) {
    const json_t *value = field(x, object, key, AS_NUMBER);
    return value ? json_number_value(value) : unset;
}

/* 40.0 counts, since some languages have only one kind of number. */
int64_t field_integer(exchange *x, const json_t *object, const char *key, int64_t least, int64_t most, int64_t unset) {
    const json_t *value = field(x, object, key, AS_NUMBER);
    if (!value) return unset;
    double real = json_real_value(value);
    if (real == floor(real) && fabs(real) < 0x1p63) {
        int64_t integer = json_is_integer(value) ? json_integer_value(value) : (int64_t)real;
        if (integer >= least && integer <= most) return integer;
    }
    refuse(x, "%s must be a whole number from %" PRId64 " to %" PRId64, key, least, most);
    return unset;
}

void fields_ignore(exchange *x, const char *const *keys) {
    for (; *keys; keys++) json_object_del(x->unread, *keys);
}

void fields_note_unread(exchange *x) {
    const char *key;
    json_t *value;
    json_object_foreach(x->unread, key, value) {
        if (!json_is_null(value)) note_once(x, "an unknown field is ignored", key);
    }
}

void note_once(exchange *x, const char *what, const char *name) {
    error note;
    error_set(&note, "%s: %.100s", what, name);
    server *s = x->server;
    meter *running = meter_switch(NULL); /* a metered allocation may wait, which it must not do under the lock */
    pthread_mutex_lock(&s->lock);
    bool is_new = json_object_size(s->noted) < MOST_NOTES && !json_object_get(s->noted, note.message);
    if (is_new) json_object_set_new_nocheck(s->noted, note.message, json_true());
    pthread_mutex_unlock(&s->lock);
    meter_switch(running);
    if (is_new) log_line("notice: %s", note.message);
}

void append_item(exchange *x, json_t *array, json_t *value) {
    if (json_array_append_new(array, value)) refuse_for_memory(x);
}

void set_member(exchange *x, json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value)) refuse_for_memory(x);
}
