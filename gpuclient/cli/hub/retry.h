/* How long to go on trying a request that fails. It counts the pauses, and reads no clock. */
#pragma once

#include "base/base.h"

/* The Hub's rate limits are counted over five minutes. */
enum { NO_PATIENCE_SECONDS = 0, SHORT_PATIENCE_SECONDS = 30, LONG_PATIENCE_SECONDS = 600 };

/* Start from all zeros, and again after any progress. */
typedef struct {
    uint32_t pause_count;
    uint64_t paused_ms;
} retry;

/* Says why, and sleeps: longer each time, and at least `asked_seconds`. False at once when that would exceed the
 * patience; `why` then also tells how long it waited, or was asked to. */
bool retry_pause(retry *r, uint64_t patience_seconds, uint64_t asked_seconds, error *why);

/* The seconds until every quota that is used up resets, from a RateLimit header such as "api";r=0;t=55. Else 0. */
uint64_t parse_rate_limit(const char *value);
