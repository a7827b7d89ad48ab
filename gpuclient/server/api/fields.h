/* Reads a request's JSON, and builds the response's. A fault refuses the exchange and gives the unset value, so a
 * caller reads on and checks `x->refusal` once. `null` is unset, and `object` may be NULL. */
#pragma once

#include "server/internal.h"

enum {
    AS_OBJECT = 1 << JSON_OBJECT,
    AS_ARRAY = 1 << JSON_ARRAY,
    AS_STRING = 1 << JSON_STRING,
    AS_NUMBER = 1 << JSON_INTEGER | 1 << JSON_REAL,
    AS_FLAG = 1 << JSON_TRUE | 1 << JSON_FALSE,
    AS_ANYTHING = AS_OBJECT | AS_ARRAY | AS_STRING | AS_NUMBER | AS_FLAG
};

/* The member `key`, whose type must be among `kinds`; NULL when it is unset. field_needed also refuses an unset one. */
json_t *field(exchange *x, const json_t *object, const char *key, unsigned kinds);
json_t *field_needed(exchange *x, const json_t *object, const char *key, unsigned kinds);
/* A string member, or "" when it is unset. */
const char *field_word(exchange *x, const json_t *object, const char *key);
bool field_is(exchange *x, const json_t *object, const char *key, const char *word);
bool field_flag(exchange *x, const json_t *object, const char *key, bool unset);
double field_real(exchange *x, const json_t *object, const char *key, double unset);
int64_t field_integer(exchange *x, const json_t *object, const char *key, int64_t least, int64_t most, int64_t unset);

/* Marks members of the body as read, though they change nothing here. The list ends with NULL. */
void fields_ignore(exchange *x, const char *const *keys);
/* Logs each member of the body that nothing has read. */
void fields_note_unread(exchange *x);
/* Logs "notice: WHAT: NAME" the first time that any request causes it. */
void note_once(exchange *x, const char *what, const char *name);

/* Both take over the reference to `value`. NULL counts as a failed allocation, and refuses the exchange. */
void append_item(exchange *x, json_t *array, json_t *value);
void set_member(exchange *x, json_t *object, const char *key, json_t *value);
