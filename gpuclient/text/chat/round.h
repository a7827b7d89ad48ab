/* Which result answers which call, in a clean conversation. Private to this module. */
#pragma once

#include "text/chat/conversation.h"

/* An assistant's message with calls, and the results that follow it. */
typedef struct {
    json_t *caller, *calls;
    json_t *answers;  /* for each call, a list of its results */
    json_t *matched;  /* the same results, in the order sent */
    json_t *strays;   /* those that answer none of the calls */
    json_t *by_id;    /* each call's index */
    size_t next_open; /* no call before it lacks a result */
} tool_round;

/* Reads the caller at `*at` and the results after it, and moves `*at` past them. Call round_close either way. */
bool round_open(tool_round *round, const json_t *messages, size_t *at, error *err);
void round_close(tool_round *round);
