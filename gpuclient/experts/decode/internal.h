/* For the files of decode/. Private to this module. */
#pragma once

#include "experts/decode/decode.h"
#include "experts/decode/mailbox_thread.h"
#include "experts/policy/prefetch.h"

/* What the layers of the running forward pass do. */
typedef enum {
    PASS_CAPTURED,       /* they are recorded in a graph, in which the device waits for the mailbox thread */
    PASS_HOST_STEPPED,   /* this thread waits for each dispatch, and answers the mailbox */
    PASS_SKIPPING,       /* a resumed step has yet to reach the merge of its halted layer */
    PASS_THREAD_STEPPED, /* the rest of that step: in each layer this thread waits for the mailbox thread */
    PASS_FAILED          /* nothing more is queued */
} pass_mode;

struct decode {
    decode_parts parts;
    mailbox_host answerer;
    mailbox_thread *thread; /* only under graphs that use the mailbox */

    pass_mode mode;
    uint32_t halted_layer; /* in PASS_SKIPPING */
    error failure;         /* in PASS_FAILED */
    bool is_predicting;    /* in the step that is running or being captured */
    bool is_drafting;      /* that step is of a draft head, and runs only its layer */

    prefetch_tuner tuner;
    uint64_t degrading_state;
    uint64_t start_ns, elapsed_ns;
    bool has_halted; /* which spoils the step's time */
    dispatch_counts accounted_totals;
};

static inline uint32_t *layer_routes(const decode *d, const step_tables *tables, uint32_t layer) {
    return tables->routes + (size_t)layer * d->parts.config->step_tokens * d->parts.config->top_k;
}
