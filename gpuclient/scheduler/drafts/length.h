/* How many drafts each sequence runs in a step: as many as raise the expected tokens a second. It reads no clock, so
 * a record of steps replays exactly. */
#pragma once

#include "scheduler/drafts/look_up.h"

/* ---- How often one answer's drafts are right, by the length of the match before them. All zeros is a new one. */

enum { MATCH_CLASSES = 6 };

typedef struct {
    float tried[MATCH_CLASSES], right[MATCH_CLASSES]; /* recent ones count most */
} draft_record;

/* A draft can be judged whether or not it ran, as long as all those before it were right. */
void draft_record_note(draft_record *r, uint32_t match_tokens, bool was_right);
float draft_record_chance(const draft_record *r, uint32_t match_tokens);

/* ---- What steps take here and now, by the number of their sequences less one. All zeros knows nothing. */

typedef struct {
    double plain_ns;    /* with no drafts; 0 until one is timed */
    double draft_share; /* what each draft adds, as a share of that */
} step_cost;

typedef struct {
    step_cost by_sequences[MOST_SEQUENCES];
} step_costs;

void step_costs_note(step_costs *costs, uint32_t sequence_count, uint32_t draft_count, uint64_t elapsed_ns);

/* ---- The choice. */

typedef struct {
    uint32_t least_count; /* a sequence with so many drafts runs at least those, and one with fewer none */
    float least_chance;   /* a draft that is less likely to be kept ends its sequence's */
} draft_bounds;

/* One sequence's drafts, with the chance that each is kept. */
typedef struct {
    uint32_t count;
    float chances[MOST_DRAFTS];
} draft_offer;

draft_offer draft_offer_of(const found_drafts *found, const draft_record *record, draft_bounds bounds);
/* Sets each sequence's number of drafts. Together they are at most `room`. */
void choose_draft_counts(uint32_t *counts, const draft_offer *offers, uint32_t sequence_count, uint32_t room,
                         const step_costs *costs, draft_bounds bounds);
