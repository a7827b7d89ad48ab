/* What a template can take, and so how a conversation must be put to it. Private to this module. */
#pragma once

#include <stdbool.h>

typedef enum {
    SYSTEM_ANYWHERE,
    SYSTEM_FIRST, /* leading ones merge, and a later one is the user's */
    SYSTEM_AS_USER
} system_form;

typedef enum {
    CALLS_AS_SENT,
    CALLS_ONE_A_TURN, /* each followed by its result */
    CALLS_AS_TEXT
} call_form;

typedef enum {
    RESULTS_AS_MESSAGES,
    RESULTS_ATTACHED, /* in the caller's `tool_responses` */
    RESULTS_AS_TEXT   /* of the user's */
} result_form;

/* All zeros is a template that takes everything as it is sent. */
typedef struct {
    system_form system;
    call_form calls;
    result_form results;
    const char *result_role;  /* where that is not "tool" */
    const char *thinking_key; /* where that is not "reasoning_content" */

    bool needs_alternation; /* of the user's messages and the assistant's plain ones, from a user's */
    bool needs_user_first;  /* after any system messages */
    bool needs_some_user;
    bool needs_object_arguments;
    bool needs_short_ids; /* of nine characters */
    bool needs_result_names;
    bool drops_text_beside_calls;
    bool drops_stray_results; /* those that answer no call of the message before them */
    bool drops_subschemas;    /* those of a tool that a reference or a union leads to */
    bool prints_attached_results;
    bool opens_thinking; /* in its generation prompt, so that an answer lacks the opening tag */
} template_quirks;
