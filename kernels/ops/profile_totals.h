/* Where decode's time goes. The device adds up the totals in its own memory, so they work within a graph too. */
#pragma once

#include "ops/layer_rules.h"

typedef enum {
    TIME_DENSE,
    TIME_ATTENTION,
    TIME_HITS,
    TIME_COPIES,
    TIME_DAEMON,
    TIME_SMALL,
    TIME_GAPS,
    TIME_CATEGORIES
} profile_category;

typedef struct {
    uint64_t ns, bytes, sample_count;
} profile_bucket;

typedef struct {
    uint64_t last_ns;
    profile_bucket buckets[TIME_CATEGORIES];
} profile_totals;

/* The time since the last sample, and the least that the work in it had to read. */
typedef struct {
    profile_category to;
    uint64_t bytes;
    const uint32_t *times; /* multiplies `bytes`; or NULL */

    /* And `key_bytes` for each key that a token sees. */
    uint32_t key_bytes, window, token_count;
    block_choice choice;
    const token_position *positions;
} profile_sample;

/* A halted op has taken time, and read nothing. */
ARITH void add_sample(profile_totals *totals, const profile_sample *sample, uint64_t now_ns, bool has_read) {
    profile_bucket *bucket = &totals->buckets[sample->to];
    bucket->ns += now_ns - totals->last_ns;
    bucket->sample_count++;
    totals->last_ns = now_ns;
    if (!has_read) return;
    bucket->bytes += sample->bytes * (sample->times ? *sample->times : 1);
    for (uint32_t t = 0; t < sample->token_count; t++) {
        uint32_t position = sample->positions[t].position;
        uint32_t key_count = last_key(&sample->choice, position) + 1 - first_visible_key(position, sample->window);
        bucket->bytes += (uint64_t)sample->key_bytes * key_count;
    }
}
