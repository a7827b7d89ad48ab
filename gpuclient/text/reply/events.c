/* The queue of a token's events: text that waits for a stop word, and the white space around reasoning and calls. */
#include "text/reply/events.h"

#include <ctype.h>
#include <string.h>

static reply_event *events_of(const event_queue *q) {
    return (reply_event *)(void *)q->events.data;
}

/* Joins `text` to the last event if that is of the same kind. q->text may move, so events_publish sets the pointers. */
static void add(event_queue *q, reply_event_kind kind, slice text) {
    if (!text.size && kind != REPLY_CALL_END) return;
    buffer_append(&q->text, text.data, text.size);
    reply_event *last = q->events.size ? &events_of(q)[q->events.size / sizeof *last - 1] : NULL;
    if (last && last->kind == kind) {
        last->text.size += text.size;
        return;
    }
    reply_event event = {
        .kind = kind, .call_index = kind >= REPLY_CALL_BEGIN ? q->call_count - 1 : 0, .text = {NULL, text.size}};
    buffer_append(&q->events, &event, sizeof event);
}

void events_clear(event_queue *q) {
    q->events.size = q->text.size = 0;
}

void events_publish(event_queue *q, reply_token *out) {
    out->events = events_of(q);
    out->event_count = events_failed(q) ? 0 : q->events.size / sizeof(reply_event);
    size_t offset = 0;
    for (size_t i = 0; i < out->event_count; i++) {
        slice *text = &events_of(q)[i].text;
        text->data = q->text.data + offset;
        offset += text->size;
    }
}

bool events_failed(const event_queue *q) {
    return q->events.failed || q->text.failed || q->held_content.failed || q->held_space.failed;
}

void events_free(event_queue *q) {
    stop_words_free(&q->stops);
    buffer_free(&q->held_content);
    buffer_free(&q->held_space);
    buffer_free(&q->events);
    buffer_free(&q->text);
}

static size_t size_without_last_space(const char *text, size_t size) {
    while (size && isspace((uint8_t)text[size - 1])) size--;
    return size;
}

static void release(event_queue *q, reply_event_kind kind, buffer *held, size_t size) {
    if (!size) return;
    add(q, kind, (slice){held->data, size});
    held->size -= size;
    memmove(held->data, held->data + size, held->size);
}

/* ---- Content. */

void events_content(event_queue *q, slice text) {
    buffer *held = &q->held_content;
    if (q->is_closed || !text.size) return;
    buffer_append(held, text.data, text.size);
    if (held->failed) return;
    size_t size = stop_words_find(&q->stops, (slice){held->data, held->size}, &q->stop_word);
    q->is_closed = q->stop_word.size > 0;
    if (q->holds_space && !q->is_closed) size = size_without_last_space(held->data, size);
    release(q, REPLY_CONTENT, held, size);
    if (q->is_closed) held->size = 0;
}

void events_flush(event_queue *q) {
    release(q, REPLY_CONTENT, &q->held_content, q->held_content.size);
}

/* ---- Reasoning, without the white space around it. */

void events_reasoning(event_queue *q, slice text) {
    while (!q->has_reasoning && text.size && isspace((uint8_t)*text.data)) text = (slice){text.data + 1, text.size - 1};
    if (q->is_closed || !text.size) return;
    q->has_reasoning = true;
    events_flush(q);
    buffer_append(&q->held_space, text.data, text.size);
    release(q, REPLY_REASONING, &q->held_space, size_without_last_space(q->held_space.data, q->held_space.size));
}

void events_end_reasoning(event_queue *q) {
    q->held_space.size = 0;
    q->has_reasoning = false;
}

/* ---- Calls. */

void events_call(event_queue *q, slice name, slice arguments) {
    if (q->is_closed) return;
    q->held_content.size = size_without_last_space(q->held_content.data, q->held_content.size);
    events_flush(q);
    q->call_count++;
    add(q, REPLY_CALL_BEGIN, name);
    add(q, REPLY_CALL_ARGUMENTS, arguments);
    add(q, REPLY_CALL_END, (slice){0});
    q->is_closed = q->takes_one_call;
}
