/* The chance that a draft is kept, learnt from how earlier ones fared. A draft can be judged whether or not it ran, as
 * long as all those before it were right. All zeros is a new record. */
#pragma once

#include "scheduler/drafts/look_up.h"

/* Recent tries count most. */
typedef struct {
    float tried, right;
} tally;

typedef struct {
    uint32_t least_count; /* a sequence with so many drafts runs at least those, and one with fewer none */
    float least_chance;   /* a draft that is less likely to be kept ends its sequence's */
} draft_bounds;

/* One sequence's drafts, with the chance that each is kept. */
typedef struct {
    uint32_t count;
    float chances[MOST_DRAFTS];
} draft_offer;

/* ---- Look-up, by the length of the match before the draft. */

enum { MATCH_CLASSES = 6 };

typedef struct {
    tally by_match[MATCH_CLASSES];
} look_up_record;

void look_up_record_note(look_up_record *r, uint32_t match_tokens, bool was_right);
draft_offer look_up_offer(const found_drafts *found, const look_up_record *r, draft_bounds bounds);

/* ---- The head: by its confidence once it has drafted, and before that by the round. */

enum { CONFIDENCE_CLASSES = 6 };

typedef struct {
    tally by_confidence[CONFIDENCE_CLASSES];
    tally first_round, later_rounds;
} head_record;

/* A new answer's, which starts from another's but soon outweighs it. */
head_record head_record_inherit(const head_record *earlier);
void head_record_note(head_record *r, const head_drafts *drafts, uint32_t round, bool was_right);
/* Once a step. The record slowly fades, so that a head which has been given up is tried again. */
void head_record_age(head_record *r);
draft_offer head_offer(const head_drafts *drafts, const head_record *r, draft_bounds bounds);
/* What so many rounds are likely to offer. */
draft_offer head_expected_offer(const head_record *r, uint32_t round_count);
