/* Drafts from a sequence's own text: what followed the last time that it ended as it does now. */
#pragma once

#include "model/drafter.h"

enum { LEAST_MATCH_TOKENS = 3, MOST_MATCH_TOKENS = 32 };

typedef struct {
    uint32_t match_tokens; /* how far back the two places agree, up to MOST_MATCH_TOKENS; 0 for no match */
    uint32_t count, tokens[MOST_DRAFTS];
} found_drafts;

/* The text is `earlier` and then `last`. The longest match wins, and among those the latest. A match gives `most`
 * drafts, which is up to MOST_DRAFTS. */
found_drafts look_up_drafts(const uint32_t *earlier, uint32_t earlier_count, uint32_t last, uint32_t most);
