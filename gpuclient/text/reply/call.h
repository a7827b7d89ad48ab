/* Reads one tool call from a model's text, in any syntax, and repairs the slips that leave its meaning certain. It
 * keeps no state: a call that may go on is read again when there is more of it. Private to this module. */
#pragma once

#include "text/reply/dialect.h"
#include "text/reply/slices.h"

typedef enum {
    FOLLOWS_NO_CALL,
    FOLLOWS_BARE_CALL,  /* directly after a call that no marker opened */
    FOLLOWS_OPENED_CALL /* directly after an opened call, whose opening marker it shares */
} call_predecessor;

typedef struct {
    const dialect *dialect;
    const json_t *tools; /* each function's name to its schema */
    slice text;          /* from where the call would start */
    call_predecessor follows;
    bool ends_turn;      /* the model ended its turn after `text` */
    bool is_constrained; /* the grammar wrote the text, so it needs no repair */
} call_text;

typedef struct {
    bool is_call;
    /* The reader looked past the end of the text, so this result holds only if no more text comes. */
    bool reached_end;
    /* The bytes of the call. Without one: the bytes known to belong to an unreadable call, or 0 for a mere mention. */
    size_t size;
    bool is_opened;                /* an opening marker came: its own, or its group's */
    bool is_native;                /* its body is in the dialect's own syntax */
    call_predecessor next_follows; /* the `follows` of a call that comes next */
    buffer name, arguments;
    bool failed; /* for lack of memory */
} call;

call call_read(const call_text *source);
void call_free(call *c);

enum { MOST_OPENERS = 4 };

/* The markers that a call can start with; those that the syntax lacks are NULL. The last one starts a call's body, for
 * a call whose opening marker was left out. */
void call_list_openers(const call_syntax *syntax, const char *openers[MOST_OPENERS]);
