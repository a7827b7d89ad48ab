/* Where a prompt's messages meet. Turns are found by the token that opens them, which no message can forge. Which turn
 * holds which message is up to the template, so that is learnt by rendering the start of the conversation. */
#include "text/chat/conversation.h"

#include <string.h>

static size_t count_turns(const chat *c, const jinja_output *out) {
    slice mark = tokenizer_spelling(c->tokenizer, c->turn_start);
    size_t count = 0;
    for (size_t at = 0; mark.size && at < out->text.size; at++) {
        const char *found = memmem(out->text.data + at, out->text.size - at, mark.data, mark.size);
        if (!found) break;
        at = (size_t)(found - out->text.data);
        count += !memchr(out->is_data.data + at, 1, mark.size);
    }
    return count;
}

static size_t count_turns_of_prefix(rendering *r, size_t message_count, bool adds_user) {
    jinja_output start = rendering_prefix(r, message_count, adds_user);
    size_t count = count_turns(r->chat, &start);
    jinja_output_free(&start);
    return count;
}

/* Where the turn of that number starts, counting from 1; 0 for no turn. */
static uint32_t turn_position(const chat *c, const chat_prompt *p, size_t number) {
    for (uint32_t at = 0; number && at < p->history_end; at++) {
        if (p->tokens.ids[at] == c->turn_start && --number == 0) return at;
    }
    return number ? p->history_end : 0;
}

/* Encoding what follows the history tells how many of the last tokens are its own. */
static bool find_history_end(const chat *c, const jinja_output *history, chat_prompt *p, error *err) {
    const buffer *whole = &p->rendered.text;
    size_t shared = 0;
    size_t most = MIN(history->text.size, whole->size);
    while (shared < most && history->text.data[shared] == whole->data[shared]) shared++;
    p->history_bytes = shared;

    token_list tail = {0};
    bool ok = rendering_encode(c, &p->rendered, shared, &tail, err);
    size_t end = p->tokens.count;
    while (tail.count && end && tail.ids[--tail.count] == p->tokens.ids[end - 1]) end--;
    p->history_end = (uint32_t)end;
    token_list_free(&tail);
    return ok;
}

static void find_named_turns(rendering *r, size_t history_count, const jinja_output *history, chat_prompt *p) {
    size_t system_count = 0, through_user = history_count;
    while (conversation_has_role(json_array_get(r->messages, system_count), "system")) system_count++;
    p->system_end = turn_position(r->chat, p, count_turns_of_prefix(r, system_count, true));

    while (through_user && !conversation_has_role(json_array_get(r->messages, through_user - 1), "user"))
        through_user--;
    if (!through_user) return;
    size_t turns =
        through_user == history_count ? count_turns(r->chat, history) : count_turns_of_prefix(r, through_user, false);
    p->last_user_start = turn_position(r->chat, p, turns);
    p->last_user_end = turns ? turn_position(r->chat, p, turns + 1) : 0;
}

static bool find_boundaries(rendering *r, chat_prompt *p, error *err) {
    const chat *c = r->chat;
    size_t history_count = json_array_size(r->messages) - r->continues;
    jinja_output history = rendering_prefix(r, history_count, false);
    bool ok = find_history_end(c, &history, p, err);
    if (ok && c->turn_start != NO_TOKEN) find_named_turns(r, history_count, &history, p);
    jinja_output_free(&history);

    for (uint32_t at = 1; at <= p->history_end; at++) {
        if (at == p->history_end || p->tokens.ids[at] == c->turn_start || p->tokens.ids[at - 1] == c->result_end)
            token_list_append(&p->boundaries, at);
    }
    return ok && (!p->boundaries.failed || error_set(err, "out of memory for the conversation"));
}

bool chat_prepare(const chat *c, const chat_request *request, chat_prompt *out, error *err) {
    *out = (chat_prompt){0};
    rendering r;
    bool ok = rendering_open(&r, c, rendering_quirks(c, request), request, err) &&
              rendering_whole(&r, &out->rendered, &out->continued_bytes, err) &&
              rendering_encode(c, &out->rendered, 0, &out->tokens, err) && find_boundaries(&r, out, err);
    rendering_close(&r);
    if (!ok) chat_prompt_free(out);
    return ok;
}

void chat_prompt_free(chat_prompt *p) {
    token_list_free(&p->tokens);
    token_list_free(&p->boundaries);
    jinja_output_free(&p->rendered);
    *p = (chat_prompt){0};
}
