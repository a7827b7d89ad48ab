/* Where decode's time goes. The totals lies in device memory and the device keeps it, so it works within a graph. */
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

ARITH void add_sample(profile_totals *l, const profile_sample *c, uint64_t now_ns, bool has_read) {
    profile_bucket *a = &l->buckets[c->to];
    a->ns += now_ns - l->last_ns;
    a->sample_count++;
    l->last_ns = now_ns;
    if (!has_read) return;
    a->bytes += c->bytes * (c->times ? *c->times : 1);
    for (uint32_t t = 0; t < c->token_count; t++) {
        uint32_t position = c->positions[t].position;
        a->bytes +=
            (uint64_t)c->key_bytes * (last_key(&c->choice, position) + 1 - first_visible_key(position, c->window));
    }
}
