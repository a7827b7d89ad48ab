/* Gathers one token's events, and holds back text that may yet turn out to be a stop word, or white space to drop.
 * Private to this module. */
#pragma once

#include "text/reply/reply.h"
#include "text/reply/stop_words.h"

typedef struct {
    stop_words stops;
    bool holds_space; /* white space at the end of the content waits, since a call drops it */
    buffer held_content;
    buffer held_space;  /* at the end of the reasoning so far */
    bool has_reasoning; /* the thought has had text; white space before that is dropped */
    uint32_t call_count;
    bool takes_one_call;

    bool is_closed;  /* by a stop word or by the one call: all that follows is dropped */
    slice stop_word; /* in `stops` */
    buffer events;   /* this token's, as reply_event */
    buffer text;     /* their texts, one after another */
} event_queue;

void events_free(event_queue *q);
bool events_failed(const event_queue *q);

void events_content(event_queue *q, slice text);
void events_reasoning(event_queue *q, slice text);
void events_end_reasoning(event_queue *q);
void events_call(event_queue *q, slice name, slice arguments);
/* Lets the held content out. */
void events_flush(event_queue *q);

/* Forgets the events of the last token. */
void events_clear(event_queue *q);
/* Points `out` at the events, which stay valid until the queue next changes. */
void events_publish(event_queue *q, reply_token *out);
