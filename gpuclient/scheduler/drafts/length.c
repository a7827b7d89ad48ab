#include "scheduler/drafts/length.h"

/* ---- Chances. */

/* Each class starts at `least_match`. Until an answer has a record, its drafts get the guess beside that. */
static const struct {
    uint32_t least_match;
    float first_chance;
} match_classes[MATCH_CLASSES] = {{LEAST_MATCH_TOKENS, 0.3f}, {4, 0.45f}, {5, 0.6f}, {8, 0.75f}, {16, 0.85f},
                                  {MOST_MATCH_TOKENS, 0.93f}};

/* The guess weighs as much as so many tries, and a try loses this share of its weight with each later one. */
#define GUESS_TRIES 3.0f
#define FORGOTTEN_SHARE (1.0f / 48)

static uint32_t class_of(uint32_t match_tokens) {
    uint32_t found = MATCH_CLASSES - 1;
    while (found && match_tokens < match_classes[found].least_match) found--;
    return found;
}

void draft_record_note(draft_record *r, uint32_t match_tokens, bool was_right) {
    uint32_t c = class_of(match_tokens);
    r->tried[c] += 1 - FORGOTTEN_SHARE * r->tried[c];
    r->right[c] += (float)was_right - FORGOTTEN_SHARE * r->right[c];
}

float draft_record_chance(const draft_record *r, uint32_t match_tokens) {
    uint32_t c = class_of(match_tokens);
    return (r->right[c] + GUESS_TRIES * match_classes[c].first_chance) / (r->tried[c] + GUESS_TRIES);
}

/* ---- Costs. */

/* What a draft is taken to cost until one is timed, and the least that it is believed to. */
#define FIRST_SHARE 0.25
#define LEAST_SHARE 0.02
/* How far one step moves an estimate. Steps with no drafts slowly undo a high share, so that drafts are tried again. */
#define LEARNING_RATE 0.25
#define RETURN_RATE (1.0 / 256)
/* A step that something else held up counts as no more than this multiple of what was expected. */
#define MOST_SURPRISE 2.0

void step_costs_note(step_costs *costs, uint32_t sequence_count, uint32_t draft_count, uint64_t elapsed_ns) {
    step_cost *c = &costs->by_sequences[sequence_count - 1];
    double ns = (double)MAX(elapsed_ns, 1);
    if (c->plain_ns == 0) {
        if (!draft_count) *c = (step_cost){.plain_ns = ns, .draft_share = FIRST_SHARE};
        return;
    }
    /* No step is faster than a plain one, so a much faster one shows that the estimate is stale. */
    if (ns * (draft_count ? 1 : MOST_SURPRISE) < c->plain_ns) c->plain_ns = ns;
    ns = MIN(ns, MOST_SURPRISE * c->plain_ns * (1 + c->draft_share * draft_count));
    if (draft_count) {
        double share = MAX((ns / c->plain_ns - 1) / draft_count, LEAST_SHARE);
        c->draft_share += LEARNING_RATE * (share - c->draft_share);
        return;
    }
    c->plain_ns += LEARNING_RATE * (ns - c->plain_ns);
    if (c->draft_share > FIRST_SHARE) c->draft_share += RETURN_RATE * (FIRST_SHARE - c->draft_share);
}

/* ---- The choice. */

draft_offer draft_offer_of(const found_drafts *found, const draft_record *record, draft_bounds bounds) {
    draft_offer offer = {0};
    float chance = 1;
    for (; offer.count < found->count; offer.count++) {
        chance *= draft_record_chance(record, found->match_tokens + offer.count);
        if (chance < bounds.least_chance) break;
        offer.chances[offer.count] = chance;
    }
    if (offer.count < bounds.least_count) offer.count = 0;
    return offer;
}

/* The sequence whose next draft is likeliest, or `sequence_count` when none has one. */
static uint32_t best_next(const uint32_t *counts, const draft_offer *offers, uint32_t sequence_count,
                          draft_bounds bounds) {
    uint32_t best = sequence_count;
    for (uint32_t i = 0; i < sequence_count; i++) {
        if (counts[i] == offers[i].count || counts[i] < bounds.least_count) continue;
        if (best == sequence_count || offers[i].chances[counts[i]] > offers[best].chances[counts[best]]) best = i;
    }
    return best;
}

/* A sequence's chances only fall, so the first draft that does not pay ends the search. */
void choose_draft_counts(uint32_t *counts, const draft_offer *offers, uint32_t sequence_count, uint32_t room,
                         const step_costs *costs, draft_bounds bounds) {
    double tokens = sequence_count;
    uint32_t total = 0;
    for (uint32_t i = 0; i < sequence_count; i++) {
        counts[i] = offers[i].count && total + bounds.least_count <= room ? bounds.least_count : 0;
        total += counts[i];
        for (uint32_t n = 0; n < counts[i]; n++) tokens += offers[i].chances[n];
    }

    const step_cost *cost = &costs->by_sequences[sequence_count - 1];
    for (; total < room && cost->plain_ns != 0; total++) {
        uint32_t best = best_next(counts, offers, sequence_count, bounds);
        if (best == sequence_count) return;
        double chance = offers[best].chances[counts[best]], rate = tokens / (1 + cost->draft_share * total);
        if (chance <= cost->draft_share * rate) return;
        tokens += chance;
        counts[best]++;
    }
}
