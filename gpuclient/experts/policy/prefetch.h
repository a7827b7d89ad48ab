/* Decides how many of the router's predictions to act on, by what they do to the time of a step. It is told the times
 * and reads no clock, so a run replays exactly. One thread at a time.
 *
 * A trial takes steps in pairs, one at the depth in force and one at a rival depth. Their difference, less the part
 * that their numbers of misses explain, is the time that the rival saves or loses. Trials grow rarer while the depth in
 * force keeps winning. */
#pragma once

#include "base/base.h"

/* Sums over a trial's pairs, of the rival's misses less the other's, and of the same for time, as a share of a step. */
typedef struct {
    double count, misses, time, misses_squared, product, time_squared;
} pair_sums;

typedef struct {
    uint64_t elapsed_ns;
    uint32_t token_count, miss_count; /* a miss that a prediction has served counts too */
} timed_step;

typedef struct {
    uint32_t top_k;
    uint32_t depth, rival;
    uint32_t rest_steps, next_rest_steps, lost_trials;
    pair_sums sums;
    timed_step first; /* of the open pair; no tokens when there is none */
} prefetch_tuner;

/* It starts with no predictions, and a trial of half of `top_k`. */
prefetch_tuner prefetch_start(uint32_t top_k);
/* For the next step: how many of each token's best predictions to act on. */
uint32_t prefetch_next_depth(const prefetch_tuner *t);
/* A step that ran at that depth. One that is not reported is simply tried again. */
void prefetch_note_step(prefetch_tuner *t, timed_step step);
