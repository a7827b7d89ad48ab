/* From flags to all that turns a conversation into a prompt, and tokens into an answer. */
#pragma once

#include "cli/flags/load.h"
#include "text/reply/reply.h"

typedef struct {
    tokenizer *tokenizer;
    chat *chat; /* NULL under --raw, and when neither the file nor a flag has a template */
    reply_format *format;
    json_t *variables;
    reply_settings defaults;
} answering;

/* Needs only an open session. From all zeros; close it either way, before the session. */
bool answering_open(answering *a, const session *s, error *err);
void answering_close(answering *a);

/* A reply as the flags ask for it. Fails, naming -c, when the prompt leaves no room for one. */
reply *answering_begin(const answering *a, const session *s, const chat_prompt *prompt, error *err);
/* Why such a reply ended as FINISH_LENGTH. */
const char *answering_explain_cut(const answering *a, uint32_t token_count);
