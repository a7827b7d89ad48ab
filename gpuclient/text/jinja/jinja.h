/* The part of Jinja that chat templates use, with the settings of transformers: trim_blocks, lstrip_blocks, loop
 * controls, its tojson, raise_exception and strftime_now. Anything else is an error that names it and its line.
 * A parsed template never changes, so any thread may render it. */
#pragma once

#include "base/base.h"

#include <jansson.h>
#include <time.h>

/* A template comes from a downloaded file, so it gets bounded stack, time and memory. The bounds of a render grow with
 * its data, and for time with the square of the longest list: some templates walk all messages for each message. */
enum {
    JINJA_MOST_SOURCE_BYTES = 1 << 20,
    JINJA_MOST_DEPTH = 400, /* of syntax, of data, and of evaluation through macros */

    JINJA_BASE_STEPS = 50000000,
    JINJA_STEPS_PER_DATA_BYTE = 16,
    JINJA_STEPS_PER_ITEM_PAIR = 64,
    JINJA_MOST_PAIR_STEPS = 2000000000,

    JINJA_BASE_HEAP_BYTES = 256 << 20, /* the output included */
    JINJA_HEAP_BYTES_PER_DATA_BYTE = 64
};

typedef struct jinja jinja;

/* Copies what it needs of `source`. */
jinja *jinja_parse(slice source, error *err);
void jinja_destroy(jinja *j);

/* A string in the data that the template has to print. It may drop white space, and what it removes with `replace`. */
typedef struct {
    const json_t *string;
    size_t from;     /* the bytes before this offset are not watched */
    bool hides_tags; /* `in`, split and the like find nothing that starts with a '<' of the watched bytes */
    size_t label;    /* any number, which tells the caller whose string was lost */
} jinja_watch;

/* Any member may be NULL. */
typedef struct {
    const json_t *data;    /* an object of variables, whose text is marked as data wherever it ends up */
    const json_t *trusted; /* more variables, which win over `data` and count as the template's own text */
    /* Ends with NULL. A string in `data` that equals one of these counts as the template's own too, since templates
     * build control tokens such as '<|' + role + '|>'. */
    const char *const *trusted_words;
    const struct tm *now; /* for strftime_now; the local time by default */
    jinja_watch *watches; /* a render reorders them */
    size_t watch_count;
} jinja_input;

typedef struct {
    buffer text;
    buffer is_data; /* a byte for each byte of text: 1 if it came from `data`, else 0 */
} jinja_output;

/* Sets `out`, which is empty after a failure. raise_exception fails with the template's own message. Unless `lost` is
 * NULL, it gets the watch with the lowest label among those that were not printed whole, or NULL. */
bool jinja_render(const jinja *j, const jinja_input *input, jinja_output *out, const jinja_watch **lost, error *err);
void jinja_output_free(jinja_output *out);

/* Appends what `tojson` prints. */
bool jinja_print_json(const json_t *json, buffer *out, error *err);
