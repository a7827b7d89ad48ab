/* Reads an answer's text as it comes. Each decision waits until the text settles it, so the events, once joined, do not
 * depend on how the text was cut into tokens. */
#pragma once

#include "text/reply/call.h"
#include "text/reply/events.h"
#include "text/reply/format.h"

typedef struct parser parser;

/* Reads from `rest` and may change the state. False when it needs more text. */
typedef bool parser_state(parser *p);

struct parser {
    const dialect *dialect;
    json_t *tools; /* each function's name to its schema; NULL when calls are not read */
    bool has_schema, is_constrained, leaves_thinking_in_content;
    parser_state *state;
    event_queue queue;

    utf8_stream characters;
    buffer pending;
    slice rest;              /* of `pending`, while a state runs */
    bool is_last, ends_turn; /* no more text will come; because the model said so */
    bool is_content_open;    /* the dialect's content_open has come */

    bool is_in_code, is_in_word; /* the content so far ends between backticks; with a letter or digit */

    size_t retry_bytes;       /* a call that is held back is read again once `rest` is this long */
    call_predecessor follows; /* of the next call */
    bool has_cut_call;        /* the answer was cut off inside a call */
    bool failed;              /* for lack of memory */
};

void parser_write(parser *p, slice bytes);
void parser_end(parser *p, bool ends_turn);
void parser_free(parser *p);

parser_state read_start, read_thought, read_content, read_verbatim, read_call;

/* ---- For the states. */

typedef enum { NO_MATCH, PARTIAL_MATCH, FULL_MATCH } match_kind;

typedef struct {
    match_kind kind;
    size_t size;
} marker_match;

/* Whether `text` starts with the marker_text of `marker`. Nothing is PARTIAL_MATCH once the text is the last. */
marker_match parser_match(const parser *p, slice text, const char *marker);
/* The first place where one of `markers` is or may be, or else the end. The first in the list wins a tie. `found` is
 * the marker if it is FULL_MATCH, or NULL. */
size_t parser_find(const parser *p, slice text, const char *const *markers, size_t count, const char **found);

/* Removes the first `size` bytes of `rest`, and returns them. */
slice parser_take(parser *p, size_t size);
void parser_take_content(parser *p, size_t size);
/* Returns true, for `return parser_enter(...)`. */
bool parser_enter(parser *p, parser_state *state);
bool parser_is_stray(const parser *p, const char *marker);
/* Whether `rest` is whole calls on which the turn ends. A model sometimes forgets to close its thought before them. */
match_kind parser_match_last_calls(parser *p);
