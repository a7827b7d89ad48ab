/* Finds the positions in a prompt where a later prompt is likely to resume. Turns are found by the tokens that open
 * them, which no message can forge. Which turn holds which message is up to the template, so that is learnt by
 * rendering a prefix of the conversation. */
#include "text/chat/conversation.h"

#include <string.h>

#define USER "{\"role\": \"user\", \"content\": \"text\"}"
#define ANSWER "{\"role\": \"assistant\", \"content\": \"text\"}"

static size_t count_marks(const chat *c, const jinja_output *out, uint32_t token) {
    slice mark = tokenizer_spelling(c->tokenizer, token);
    size_t count = 0;
    for (size_t at = 0; mark.size && at < out->text.size; at++) {
        const char *found = memmem(out->text.data + at, out->text.size - at, mark.data, mark.size);
        if (!found) break;
        at = (size_t)(found - out->text.data);
        if (!memchr(out->is_data.data + at, 1, mark.size)) count++;
    }
    return count;
}

static jinja_output render_sample(const chat *c, const char *messages, bool asks) {
    json_t *variables = json_pack("{sb}", "add_generation_prompt", asks);
    jinja_output out = probe_render(c, &c->quirks[0], messages, variables);
    json_decref(variables);
    return out;
}

/* The first token that `longer` adds to `start`, if it is a special one. Frees `longer`. */
static uint32_t find_opener(const chat *c, const jinja_output *start, jinja_output longer) {
    uint32_t found = NO_TOKEN;
    token_list tokens = {0};
    error err;
    size_t size = start->text.size;
    if (size && size < longer.text.size && rendering_encode(c, &longer, size, &tokens, &err)) {
        size_t first = tokenizer_facts(c->tokenizer)->adds_bos;
        if (first < tokens.count && tokenizer_is_special(c->tokenizer, tokens.ids[first])) found = tokens.ids[first];
    }
    token_list_free(&tokens);
    jinja_output_free(&longer);
    return found;
}

void boundaries_probe(chat *c) {
    jinja_output asked = render_sample(c, "[" USER "]", false);
    jinja_output answered = render_sample(c, "[" USER "," ANSWER "]", false);
    c->answer_start = find_opener(c, &asked, render_sample(c, "[" USER "]", true));
    c->user_start = c->answer_start;
    if (!count_marks(c, &asked, c->user_start))
        c->user_start = find_opener(c, &answered, render_sample(c, "[" USER "," ANSWER "," USER "]", false));
    if (c->answer_start == NO_TOKEN || !count_marks(c, &asked, c->user_start))
        c->user_start = c->answer_start = NO_TOKEN;
    jinja_output_free(&asked);
    jinja_output_free(&answered);
}

static size_t count_turns(const chat *c, const jinja_output *out) {
    size_t count = count_marks(c, out, c->user_start);
    return c->answer_start == c->user_start ? count : count + count_marks(c, out, c->answer_start);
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
        if (p->tokens.ids[at] == c->user_start || p->tokens.ids[at] == c->answer_start) turn_count++;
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
    if (ok && c->user_start != NO_TOKEN) find_named_turns(r, history_count, &history, p);
    jinja_output_free(&history);
    return ok;
}
