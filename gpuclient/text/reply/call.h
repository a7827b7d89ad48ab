/* Reads one tool call from a model's text, in any syntax, and repairs the slips that leave its meaning certain. It
 * keeps no state: a call that may go on is read again when there is more of it. Private to this module. */
#pragma once

#include "text/reply/dialect.h"

typedef enum {
    FOLLOWS_NO_CALL,    /* it follows no call directly */
    FOLLOWS_BARE_CALL,  /* it follows one that no marker opened */
    FOLLOWS_OPENED_CALL /* it shares the opening marker of the one before */
} call_predecessor;

typedef struct {
    const dialect *dialect;
    const json_t *tools; /* each function's name to its schema */
    slice text;          /* from where the call would start */
    call_predecessor follows;
    bool ends_turn;      /* the model ended its turn after `text` */
    bool is_constrained; /* the grammar wrote it, so nothing in it is a slip */
} call_text;

typedef struct {
    bool is_call;
    /* The result rests on where the text ends. Unless no more text will come, it means nothing. */
    bool reached_end;
    /* Of the call; or else of the text that is known to belong to an unreadable one, which is 0 for a mere mention. */
    size_t size;
    bool is_opened;                /* by a marker of its own, or of its group */
    bool is_native;                /* its body is of the dialect's own kind */
    call_predecessor next_follows; /* of what follows */
    buffer name, arguments;
    bool failed; /* for lack of memory */
} call;

call call_read(const call_text *source);
void call_free(call *c);

enum { MOST_OPENERS = 4 };

/* The markers that a call can start with, or NULL. The last is that of a call whose opening marker was left out. */
void call_list_openers(const call_syntax *syntax, const char *openers[MOST_OPENERS]);

slice slice_from(slice text, size_t at);
size_t leading_space(slice text);
