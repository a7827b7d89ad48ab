/* A sampler's state. Private to this module. */
#pragma once

#include "text/sampler/sampler.h"

/* A token that has a logit bias, or occurs `uses` times in the penalty window. */
typedef struct {
    uint32_t token, uses;
    float bias;
} tally;

struct sampler {
    sampler_settings settings; /* without its biases */
    uint32_t vocabulary;
    uint32_t kept_count; /* how many tokens top-k keeps; 1 when greedy */
    uint64_t random;     /* the generator's state */

    uint32_t *window; /* the penalty window: a ring of the last tokens */
    uint32_t window_size;
    uint64_t accepted_count;
    tally *tallies; /* by ascending token */
    uint32_t tally_count;

    uint64_t *keys; /* a ranking_key for each token of a row */
};

logit_adjustment sampler_adjustment_of(const sampler *s, const tally *t);
