/* Private to this module. */
#pragma once

#include "chat/chat.h"

/* What a template cannot take as clients send it. */
typedef struct {
    bool has_one_system_message;
    bool needs_object_arguments;
    bool lacks_tool_role; /* it wants results in the caller's `tool_responses` */
} template_limits;

struct chat {
    const tokenizer *tokenizer;
    buffer source;
    jinja *template;
    json_t *token_names; /* bos_token and eos_token */
    template_limits limits;
    uint32_t turn_start; /* the token that opens every turn, or NO_TOKEN */
    uint32_t result_end; /* the one that closes a tool's result inside a turn, or NO_TOKEN */
};

/* A copy of `messages` in the form that templates expect. The caller releases it. */
json_t *conversation_clean(const json_t *messages, template_limits limits, error *err);
slice conversation_text(const json_t *message, const char *key);

/* A request, ready to be rendered whole or in part. */
typedef struct {
    const chat *chat;
    json_t *variables, *messages;
    const struct tm *now;
    bool continues;
} rendering;

/* Call rendering_close either way. */
bool rendering_open(rendering *r, const chat *c, const chat_request *request, error *err);
void rendering_close(rendering *r);
bool rendering_whole(rendering *r, jinja_output *out, size_t *continued_bytes, error *err);
/* The first `count` messages, then a user's turn if `adds_user`, and no generation prompt. Empty if the template
 * refuses that. */
jinja_output rendering_start(rendering *r, size_t count, bool adds_user);

/* Appends the tokens of the text from `offset` on. */
bool rendering_encode(const chat *c, const jinja_output *text, size_t offset, token_list *out, error *err);
/* Sets the limits and the tokens of `c`, by trying its template on small conversations. */
void probe_template(chat *c);
