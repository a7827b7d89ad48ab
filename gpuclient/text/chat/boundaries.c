/* Finds the positions in a prompt where a later prompt is likely to resume. Turns are found by the token that opens
 * them, which no message can forge. Which turn holds which message is up to the template, so that is learnt by
 * rendering a prefix of the conversation. */
#include "text/chat/conversation.h"

#include <string.h>

static size_t count_turns(const chat *c, const jinja_output *out) {
    slice mark = tokenizer_spelling(c->tokenizer, c->turn_start);
    size_t count = 0;
    for (size_t at = 0; mark.size && at < out->text.size; at++) {
        const char *found = memmem(out->text.data + at, out->text.size - at, mark.data, mark.size);
        if (!found) break;
        at = (size_t)(found - out->text.data);
        if (!memchr(out->is_data.data + at, 1, mark.size)) count++;
    }
    return count;
}

static size_t count_turns_of_prefix(rendering *r, size_t message_count, bool adds_user) {
    jinja_output start = rendering_prefix(r, message_count, adds_user);
    size_t count = count_turns(r->chat, &start);
    jinja_output_free(&start);
    return count;
}

/* Where turn `number` starts, counting from 1. It is 0 for number 0, and history_end past the last turn. */
static uint32_t turn_position(const chat *c, const chat_prompt *p, size_t number) {
    if (!number) return 0;
    size_t turn_count = 0;
    for (uint32_t at = 0; at < p->history_end; at++) {
        if (p->tokens.ids[at] == c->turn_start) turn_count++;
        if (turn_count == number) return at;
    }
    return p->history_end;
}

/* The history ends where its rendering stops agreeing with the whole prompt's. Encoding the text after that point tells
 * how many of the prompt's last tokens lie beyond it. */
static bool find_history_end(const chat *c, const jinja_output *history, chat_prompt *p, error *err) {
    const buffer *whole = &p->rendered.text;
    size_t shared = 0;
    size_t most = MIN(history->text.size, whole->size);
    while (shared < most && history->text.data[shared] == whole->data[shared]) shared++;
    p->history_bytes = shared;

    token_list tail = {0};
    bool ok = rendering_encode(c, &p->rendered, shared, &tail, err);
    size_t end = p->tokens.count;
    for (size_t i = tail.count; i && end && tail.ids[i - 1] == p->tokens.ids[end - 1]; i--) end--;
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

bool boundaries_find(rendering *r, chat_prompt *p, error *err) {
    const chat *c = r->chat;
    size_t history_count = json_array_size(r->messages) - r->continues;
    jinja_output history = rendering_prefix(r, history_count, false);
    bool ok = find_history_end(c, &history, p, err);
    if (ok && c->turn_start != NO_TOKEN) find_named_turns(r, history_count, &history, p);
    jinja_output_free(&history);
    return ok;
}
