/* What all answers of a model share. Private to this module, as are the other headers but reply.h. */
#pragma once

#include "text/reply/dialect.h"
#include "text/reply/reply.h"

#include <stdatomic.h>

struct reply_format {
    const tokenizer *tokenizer;
    uint32_t vocabulary;
    dialect dialect;
    const char *tool_fault;
    atomic_bool *has_logged_fault; /* all else never changes */
    token_list markers;            /* the dialect's special tokens */
    uint32_t call_token;           /* the special token that a turn's calls start with, or NO_TOKEN */
    token_index *index;
};

/* Appends a token's bytes. A control token has none, unless it is one of the dialect's markers. */
void format_decode(const reply_format *f, uint32_t token, buffer *out);

/* Where a prompt leaves the model. */
typedef struct {
    bool is_in_thought, may_think;
    bool has_text; /* of a thought or content that is continued */
} answer_start;

answer_start format_read_prompt(const reply_format *f, const chat_prompt *prompt);
