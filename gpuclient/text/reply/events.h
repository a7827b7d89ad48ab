/* Gathers one token's events, and holds back text that may yet turn out to be a stop word or padding. */
#pragma once

#include "text/reply/reply.h"

typedef struct {
    buffer stops;                    /* for each, a size_t and that many bytes */
    bool holds_space;                /* content's last white space waits, since it is dropped before a call */
    buffer held_content, held_space; /* the second is reasoning's */
    bool has_reasoning;              /* until then its white space is dropped */
    uint32_t call_count;
    bool takes_one_call;

    bool is_closed;  /* by a stop word or by the one call: all that follows is dropped */
    slice stop_word; /* in `stops` */
    buffer events, text;
} event_queue;

bool events_add_stop(event_queue *q, slice stop, error *err);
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
void events_publish(event_queue *q, reply_token *out);
