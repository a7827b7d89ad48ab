/* For the files of prefill/. Private to this module. */
#pragma once

#include "experts/prefill/prefill.h"

#define NO_HELD_LAYER UINT32_MAX

/* The absent experts of one layer that a span has brought. */
typedef struct {
    uint32_t layer, count;
    uint8_t *weights[MOST_EXPERTS]; /* or NULL */
    bool is_chosen[MOST_EXPERTS];   /* by any ubatch so far */
} held_layer;

typedef struct {
    uint8_t *room; /* for held experts; the workspace follows it */
    uint64_t room_bytes;
    held_layer held[2];   /* at the room's start, and at its end */
    uint32_t running_end; /* the index in `held` of the running layer */
    uint32_t tokens_after;
    bool may_run_ahead;
} span_state;

struct prefill {
    prefill_parts parts;
    span_state span, paused_span;
    bool has_paused_span;
    bool has_failed;
    error failure;
};

/* One ubatch in one layer. Its rows are laid out by expert: the cached and held ones, the absent, the computed. */
typedef struct {
    const op_batch *batch;
    const experts_call *call;
    held_layer *held;
    prefill_tables host, device;
    uint32_t use_counts[MOST_EXPERTS], first_rows[MOST_EXPERTS];
    uint32_t absent[MOST_EXPERTS], computed[MOST_EXPERTS]; /* an expert for the daemon moves to the second list */
    uint8_t *destinations[MOST_EXPERTS];                   /* of the absent, in their order */
    uint32_t absent_count, computed_count, job_count, row_count, first_computed_row;
    uint32_t group_size; /* group 0 is the present experts, and group g the absent ones from (g - 1) * group_size */
} ubatch_layer;

/* ---- span.c. All but the first need QUEUE_MAIN to have finished the last ubatch's experts. */

/* With the running ubatch. */
uint32_t span_ubatches_left(const prefill *p);
held_layer *span_enter_layer(prefill *p, uint32_t layer);
/* Where to copy the expert, or NULL when there is no room. */
uint8_t *span_hold_expert(prefill *p, held_layer *held, uint32_t expert);
bool span_copy_ahead(prefill *p, error *err);

/* ---- compute.c. The daemon runs the computed experts, and their results go up on QUEUE_COPY. */

bool compute_all_rows(prefill *p, const ubatch_layer *u, error *err);
/* Or one request at a time, for up to most_request_rows from `first_row`. */
uint32_t most_request_rows(const prefill *p);
bool begin_computing_rows(prefill *p, const ubatch_layer *u, uint32_t first_row, error *err);
bool end_computing_rows(prefill *p, const ubatch_layer *u, uint32_t first_row, error *err);

/* ---- split.c */

/* Moves experts from the absent list to the computed. If both lists then have some, the computed fit one request. */
void choose_computed(const prefill *p, ubatch_layer *u);
