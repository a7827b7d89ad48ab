/* A sampler's state. Private to this module. */
#pragma once

#include "text/sampler/sampler.h"

/* A token that has a bias, or is in the window. */
typedef struct {
    uint32_t token, uses;
    float bias;
} tally;

struct sampler {
    sampler_settings settings; /* without its biases */
    uint32_t vocabulary;
    uint32_t kept_count; /* after top-k */
    uint64_t random;

    uint32_t *window; /* a ring */
    uint32_t window_size;
    uint64_t accepted_count;
    tally *tallies; /* by ascending token */
    uint32_t tally_count;

    uint64_t *keys; /* a ranking_key for each token of a row */
};

logit_adjustment sampler_adjustment_of(const sampler *s, const tally *t);
