#include "scheduler/drafts/length.h"

/* ---- Costs. */

/* What a draft and a round are taken to cost until one is timed, and the least that either is believed to. */
#define FIRST_DRAFT_SHARE 0.25
#define FIRST_ROUND_SHARE 0.1
#define LEAST_SHARE 0.02
/* How far one step moves an estimate; a plain one among drafted steps is rare, and so counts for more. Steps without
 * drafts or rounds slowly undo a high share, so that those are tried again. */
#define LEARNING_RATE 0.25
#define RARE_LEARNING_RATE 0.5
#define RETURN_RATE (1.0 / 256)
/* A step that something else held up counts as no more than this multiple of what was expected. */
#define MOST_SURPRISE 2.0
enum { FIRST_PERIOD = 2, PERIOD_GROWTH = 4, LONGEST_PERIOD = 128 };

static void learn_share(double *share, double measured) {
    *share += LEARNING_RATE * (MAX(measured, LEAST_SHARE) - *share);
}

static void return_share(double *share, double first) {
    if (*share > first) *share += RETURN_RATE * (first - *share);
}

/* A draft is taken to add what another sequence does, which is a smaller share of a fuller step. */
static double first_draft_share(timed_drafts step) {
    return FIRST_DRAFT_SHARE / (1 + FIRST_DRAFT_SHARE * (MAX(step.sequence_count, 1) - 1));
}

static bool is_plain_step_due(const step_cost *c) {
    return c->drafted_steps >= c->period;
}

static void note_rounds(step_cost *c, timed_drafts step) {
    if (step.round_count) {
        double share = (double)step.rounds_ns / step.round_count / c->plain_ns;
        learn_share(&c->round_share, MIN(share, MOST_SURPRISE * MAX(c->round_share, FIRST_ROUND_SHARE)));
    } else {
        return_share(&c->round_share, FIRST_ROUND_SHARE);
    }
}

static void note_plain_step(step_cost *c, double ns) {
    c->plain_ns += (is_plain_step_due(c) ? RARE_LEARNING_RATE : LEARNING_RATE) * (ns - c->plain_ns);
    if (is_plain_step_due(c)) c->period = MIN(c->period * PERIOD_GROWTH, (uint32_t)LONGEST_PERIOD);
    c->drafted_steps = 0;
}

void step_cost_note(step_cost *c, timed_drafts step) {
    double ns = (double)MAX(step.step_ns, 1);
    if (c->plain_ns == 0) {
        if (step.draft_count) return;
        *c = (step_cost){.plain_ns = ns,
                         .draft_share = first_draft_share(step),
                         .round_share = FIRST_ROUND_SHARE,
                         .period = FIRST_PERIOD};
        return;
    }
    /* No step is faster than a plain one, so a much faster one shows that the estimate is stale. */
    if (ns * (step.draft_count ? 1 : MOST_SURPRISE) < c->plain_ns) c->plain_ns = ns;
    ns = MIN(ns, MOST_SURPRISE * c->plain_ns * (1 + c->draft_share * step.draft_count));
    if (step.draft_count) {
        learn_share(&c->draft_share, (ns / c->plain_ns - 1) / step.draft_count);
        c->drafted_steps++;
    } else {
        note_plain_step(c, ns);
        return_share(&c->draft_share, first_draft_share(step));
    }
    note_rounds(c, step);
}

/* ---- The choice. */

/* The sequence whose next draft is likeliest, or `sequence_count` when none has one. */
static uint32_t best_next(const step_outlook *step, const draft_offer *offers, const uint32_t *counts) {
    uint32_t none = step->sequence_count, best = none;
    for (uint32_t i = 0; i < step->sequence_count; i++) {
        if (counts[i] == offers[i].count || counts[i] < step->bounds.least_count) continue;
        if (best == none || offers[i].chances[counts[i]] > offers[best].chances[counts[best]]) best = i;
    }
    return best;
}

/* A sequence's chances only fall, so the first draft that does not pay ends the search. The head's rounds lengthen the
 * step whatever it runs, and `rounds_share` is their part. Returns the expected tokens in a plain step's time. */
static double count_drafts(const step_outlook *step, const draft_offer *offers, double rounds_share, uint32_t *counts) {
    const step_cost *cost = step->cost;
    uint32_t least = step->bounds.least_count, total = 0;
    double tokens = step->sequence_count;
    for (uint32_t i = 0; i < step->sequence_count; i++) {
        counts[i] = offers[i].count && total + least <= step->room ? least : 0;
        total += counts[i];
        for (uint32_t n = 0; n < counts[i]; n++) tokens += offers[i].chances[n];
    }
    bool may_add = total ? cost->plain_ns != 0 : !is_plain_step_due(cost);
    for (; may_add && total < step->room; total++) {
        uint32_t best = best_next(step, offers, counts);
        if (best == step->sequence_count) break;
        double chance = offers[best].chances[counts[best]];
        if (chance <= cost->draft_share * tokens / (1 + rounds_share + cost->draft_share * total)) break;
        tokens += chance;
        counts[best]++;
    }
    return tokens / (1 + rounds_share + cost->draft_share * total);
}

void choose_draft_counts(const step_outlook *step, const draft_offer *offers, uint32_t round_count, uint32_t *counts) {
    count_drafts(step, offers, step->cost->round_share * round_count, counts);
}

/* The tokens that an offer gives beyond those that plain steps would in the same time. */
static double worth_of(const step_outlook *step, const draft_offer *offer) {
    double price = step->cost->draft_share * step->sequence_count, worth = 0;
    for (uint32_t i = 0; i < offer->count && offer->chances[i] > price; i++) worth += offer->chances[i] - price;
    return worth;
}

bool is_better_offer(const step_outlook *step, const draft_offer *offer, const draft_offer *other) {
    return other->count ? worth_of(step, offer) > worth_of(step, other) : offer->count > 0;
}

static double speed_with_rounds(const step_outlook *step, const draft_offer *looked_up, const draft_offer *expected,
                                uint32_t round_count) {
    draft_offer offers[MOST_SEQUENCES];
    uint32_t counts[MOST_SEQUENCES];
    for (uint32_t i = 0; i < step->sequence_count; i++) {
        offers[i] = expected[i];
        offers[i].count = round_count < step->bounds.least_count ? 0 : MIN(expected[i].count, round_count);
        if (!is_better_offer(step, &offers[i], &looked_up[i])) offers[i] = looked_up[i];
    }
    return count_drafts(step, offers, step->cost->round_share * round_count, counts);
}

uint32_t choose_rounds(const step_outlook *step, const draft_offer *looked_up, const draft_offer *expected) {
    uint32_t most = 0, best = 0, least = step->bounds.least_count;
    for (uint32_t i = 0; i < step->sequence_count; i++) {
        most = MAX(most, expected[i].count);
        if (expected[i].count && !looked_up[i].count) best = least;
    }
    bool has_choice = most > least;
    if (most < MAX(least, 1) || (has_choice && is_plain_step_due(step->cost))) return 0;
    double best_speed = speed_with_rounds(step, looked_up, expected, best);
    for (uint32_t count = best + 1; count <= most; count++) {
        double speed = speed_with_rounds(step, looked_up, expected, count);
        if (speed <= best_speed) continue;
        best = count;
        best_speed = speed;
    }
    return best;
}
