/* Routing traces, and their replay through the expert cache's policy.
 *
 * A trace is text: whole numbers with blanks between them. The first line is `TOKENS LAYERS EXPERTS TOP_K`. Each later
 * line is one decoded token: the TOP_K experts that the first MoE layer chose, then the second layer's, and so on. An
 * expert is numbered from 0 within its layer. Empty lines are passed over. */
#pragma once

#include "base/base.h"

typedef struct {
    uint32_t token_count, layer_count, expert_count, top_k;
    uint32_t *items; /* [tokens][layers][top_k], each `expert * layer_count + layer` as the engine numbers them */
} trace;

/* An error names the file and the line. Call trace_free afterwards either way. */
bool trace_read(trace *t, const char *path, error *err);
void trace_free(trace *t);

typedef enum {
    REPLAY_LRU,        /* use by use, with every miss admitted at once */
    REPLAY_EVERY_MISS, /* the engine's policy, between steps, where misses are copied in */
    REPLAY_EARNED      /* the same where the daemon computes misses, and an expert must earn its copy */
} replay_policy;

typedef struct {
    uint64_t uses, hits, copies;
} replay_counts;

/* One pool of `slot_count` slots for all layers, empty at the start. The first third of the tokens is not counted. */
bool trace_replay(const trace *t, replay_policy policy, uint32_t slot_count, replay_counts *counts, error *err);
