/* What all answers of a model share. Private to this module. */
#pragma once

#include "text/reply/dialect.h"
#include "text/reply/reply.h"

#include <stdatomic.h>

struct reply_format {
    const tokenizer *tokenizer;
    uint32_t vocabulary;
    dialect dialect;
    const char *tool_fault;
    atomic_bool *has_logged_fault; /* the only state that changes after creation */
    token_list markers;            /* the special tokens among the dialect's markers */
    uint32_t call_token;           /* the special token that a turn's calls start with, or NO_TOKEN */
    token_index *index;            /* the vocabulary, for constraints */
};

/* Appends a token's bytes. A control token has none, unless it is one of the dialect's markers. */
void format_decode(const reply_format *f, uint32_t token, buffer *out);

/* The state in which a prompt leaves the answer. */
typedef struct {
    bool is_in_thought; /* the prompt opened a thought and did not close it */
    bool may_think;     /* the model may open one itself */
    bool has_text;      /* the answer continues a thought or content that has text already */
} answer_start;

answer_start format_read_prompt(const reply_format *f, const chat_prompt *prompt);
