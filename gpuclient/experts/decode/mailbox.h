/* The host's side of the mailbox: sends COMPUTE to a daemon, and stages the experts that the device cannot reach. It
 * makes no CUDA calls. One thread at a time, but any may ask mailbox_has_request. Private to this module. */
#pragma once

#include "experts/source/source.h"

typedef struct {
    uint64_t count, total_ns;
    uint64_t blocked_ns; /* the part of total_ns that was spent in the two calls below */
} answer_times;

typedef struct {
    /* The caller sets these. */
    const catalog *catalog;
    mailbox *box;
    source *source;
    uint8_t *staging;
    const uint32_t *hint_ids; /* [tokens][top_k]; NULL to send no hints */
    uint32_t top_k;
    const uint8_t *const *cached; /* [layer][expert], which no step changes */

    uint64_t start_ns;
    answer_times times;
} mailbox_host;

bool mailbox_has_request(const mailbox_host *m);
/* The daemon works between these two. After a failure the device gets no reply, so a captured step halts. */
bool mailbox_begin_answer(mailbox_host *m, error *err);
bool mailbox_end_answer(mailbox_host *m, error *err);
/* Since the last call. */
answer_times mailbox_take_times(mailbox_host *m);
