/* How many rounds the head drafts, and how many drafts each sequence then runs: as many as raise the expected tokens a
 * second. It reads no clock, so a record of steps replays exactly. */
#pragma once

#include "scheduler/drafts/chances.h"

/* ---- What the steps of so many sequences take here and now. All zeros knows nothing. */

typedef struct {
    double plain_ns;    /* with no drafts; 0 until one is timed */
    double draft_share; /* what each draft adds, as a share of that */
    double round_share; /* the same, for each round of the head */
    /* Steps that all have drafts would never show what those cost. So a plain one is due after a period, which grows.
     */
    uint32_t drafted_steps, period;
} step_cost;

typedef struct {
    uint32_t round_count, draft_count, sequence_count;
    uint64_t rounds_ns, step_ns;
} timed_drafts;

void step_cost_note(step_cost *cost, timed_drafts step);

/* ---- The choice. */

typedef struct {
    uint32_t sequence_count, room; /* the drafts are at most `room` together */
    const step_cost *cost;
    draft_bounds bounds;
} step_outlook;

/* `expected` has each sequence's offer for the most rounds that it could take, which is the same for all that can take
 * any. A sequence will run the better of that and its look-up. */
uint32_t choose_rounds(const step_outlook *step, const draft_offer *looked_up, const draft_offer *expected);
bool is_better_offer(const step_outlook *step, const draft_offer *offer, const draft_offer *other);
/* Sets each sequence's number of drafts, once the head has run its rounds. */
void choose_draft_counts(const step_outlook *step, const draft_offer *offers, uint32_t round_count, uint32_t *counts);
