/* Collects a job's steps as parts, and tells a stream's API of each change. */
#include "server/api/generation.h"

#include <stdlib.h>
#include <string.h>

enum { PART_BYTES = 4096, LEAST_TAKEN_BYTES = 16 << 10 };

static bool take_memory(generation *g, uint64_t bytes) {
    if (bytes > g->spare_bytes) {
        uint64_t more_bytes = MAX(bytes, LEAST_TAKEN_BYTES);
        if (!budget_add_answer(g->exchange, more_bytes)) return false;
        g->spare_bytes += more_bytes;
    }
    g->spare_bytes -= bytes;
    return true;
}

static void close_part(generation *g, bool is_cut) {
    part *p = g->part_count ? &g->parts[g->part_count - 1] : NULL;
    if (!p || !p->is_open) return;
    p->is_open = false;
    p->is_cut = is_cut;
    if (g->streams && g->api->close_part) g->api->close_part(g, p);
}

static part *open_part(generation *g, part_kind kind, const reply_event *event) {
    exchange *x = g->exchange;
    close_part(g, false);
    if (!take_memory(g, PART_BYTES)) return NULL;
    part *parts = reallocarray(g->parts, g->part_count + 1, sizeof *parts);
    if (!parts) {
        refuse_for_memory(x);
        return NULL;
    }
    g->parts = parts;
    part *p = &parts[g->part_count++];
    *p = (part){kind, make_id(x->server), .call_index = event->call_index, .is_open = true};
    if (kind == PART_CALL) buffer_append(&p->name, event->text.data, event->text.size);
    if (g->streams && g->api->open_part) g->api->open_part(g, p);
    return p;
}

static void add_event(generation *g, const reply_event *event) {
    if (event->kind == REPLY_CALL_BEGIN) {
        open_part(g, PART_CALL, event);
        return;
    }
    if (event->kind == REPLY_CALL_END) {
        close_part(g, false);
        return;
    }
    part_kind kind = event->kind == REPLY_REASONING ? PART_REASONING
                     : event->kind == REPLY_CONTENT ? PART_CONTENT
                                                    : PART_CALL;
    part *p = g->part_count ? &g->parts[g->part_count - 1] : NULL;
    if ((!p || p->kind != kind) && !(p = open_part(g, kind, event))) return;
    if (!take_memory(g, ANSWER_TEXT_COPIES * event->text.size)) return;
    buffer_append(&p->text, event->text.data, event->text.size);
    if (g->streams) g->api->add_text(g, p, json_stringn(event->text.data, event->text.size));
}

static void add_token(generation *g, const reply_token *picked) {
    exchange *x = g->exchange;
    if (picked->token == NO_TOKEN || tokenizer_is_end(x->config->tokenizer, picked->token)) return;
    uint64_t rating_count = g->settings.wants_logprobs ? 1 + picked->top_count : 0;
    if (!take_memory(g, ANSWER_TOKEN_BYTES + rating_count * sizeof *picked->top)) return;
    token_list_append(&g->tokens, picked->token);
    if (rating_count) {
        g->top_count = picked->top_count;
        buffer_append(&g->ratings, &(token_logprob){picked->token, picked->logprob}, sizeof(token_logprob));
        buffer_append(&g->ratings, picked->top, picked->top_count * sizeof *picked->top);
    }
    if (g->tokens.failed || g->ratings.failed) refuse_for_memory(x);
}

void answer_begin(generation *g) {
    if (g->streams && !g->has_begun && g->api->begin) g->api->begin(g);
    g->has_begun = true;
}

static void add_step(generation *g, const reply_token *picked) {
    answer_begin(g);
    add_token(g, picked);
    for (size_t i = 0; i < picked->event_count && !g->exchange->refusal; i++) add_event(g, &picked->events[i]);
    g->reasoning_tokens += g->part_count && g->parts[g->part_count - 1].kind == PART_REASONING;
    if (!picked->finish || g->exchange->refusal) return;
    g->finish = picked->finish;
    buffer_append(&g->stop_word, picked->stop_word.data, picked->stop_word.size);
    close_part(g, picked->finish == FINISH_LENGTH);
}

void answer_end(generation *g) {
    if (!g->job) return;
    job_release(g->job);
    g->job = NULL;
    const exchange *x = g->exchange;
    const job_timings *t = &g->timings;
    const char *outcome = g->finish ? openai_finish_reason(g) : x->refusal ? x->cause.message : "the client hung up";
    log_line("%s %s: prompt %u reused + %u in %.2f s, answer %u in %.2f s: %s", x->method, x->path, t->reused_tokens,
             t->prompt_tokens, (double)t->prompt_ns / NS_PER_SECOND, t->answer_tokens,
             (double)t->answer_ns / NS_PER_SECOND, outcome);
}

bool answer_advance(generation *g, uint64_t timeout_ns) {
    exchange *x = g->exchange;
    job_update update;
    job_next(g->job, timeout_ns, &update);
    g->timings = update.timings;
    if (update.failure) refuse_for_job(x, update.failure, &update.cause);
    if (update.step) add_step(g, update.step);
    if (!g->finish && !x->refusal && !hang_up_has_happened(x)) return true;
    answer_end(g);
    return false;
}

json_t *answer_text(const generation *g, part_kind kind) {
    buffer text = {0};
    for (size_t i = 0; i < g->part_count; i++) {
        const part *p = &g->parts[i];
        if (p->kind == kind) buffer_append(&text, p->text.data, p->text.size);
        text.failed |= p->text.failed;
    }
    json_t *joined = text_json(&text);
    buffer_free(&text);
    return joined;
}
