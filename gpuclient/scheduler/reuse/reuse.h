/* What sequences hold between requests, and how a new prompt takes it up. Private to this module, and to its thread.
 *
 * KV can be cut back to any token, but recurrent state and sliding windows cannot: they resume only from a checkpoint,
 * a snapshot taken as a prompt passed one of its boundaries. A conversation that is about to be overwritten moves to
 * the prompt cache, with its checkpoints, and comes back when a prompt continues it. */
#pragma once

#include "scheduler/reuse/prompt_cache.h"
#include "text/chat/chat.h"

enum { MOST_MARKS = 4 };

typedef struct {
    uint32_t owner; /* only conversations of the same owner are matched against it */
    uint32_t *tokens;
    uint32_t token_count;
    uint32_t marks[MOST_MARKS]; /* where a checkpoint would serve a later prompt, most useful first; 0 for none */
    uint32_t stable_count;      /* the conversation's next turn starts with at least this many of the tokens */
} prompt_outline;

/* Copies the tokens; release them with free. */
bool outline_prompt(prompt_outline *out, const chat_prompt *prompt, uint32_t owner, error *err);

typedef struct {
    engine *engine;
    const plan *plan;
    uint32_t checkpoint_count;
    region tokens, snapshots;
    conversation sequences[MOST_SEQUENCES];
    uint64_t turn;
    prompt_cache prompt_cache;
} reuse;

/* From all zeros. Close it either way. */
bool reuse_open(reuse *r, engine *e, error *err);
void reuse_close(reuse *r);

/* Among the sequences in `idle_mask`, which is not 0. */
uint32_t reuse_choose_sequence(const reuse *r, const prompt_outline *prompt, uint32_t idle_mask);
/* Leaves the sequence at the furthest position from which the prompt can go on, which is before its last token. */
bool reuse_begin(reuse *r, uint32_t sequence, const prompt_outline *prompt, bool may_reuse, error *err);
/* The prompt's next mark, or its end. Ubatches are cut there, and count from there. */
uint32_t reuse_next_stop(const reuse *r, uint32_t sequence, const prompt_outline *prompt);
/* Records tokens that the engine has taken. */
void reuse_append(reuse *r, uint32_t sequence, const uint32_t *tokens, uint32_t count);
/* Takes a checkpoint if the sequence stands at one of the prompt's marks. */
bool reuse_mark(reuse *r, uint32_t sequence, const prompt_outline *prompt, error *err);
/* Before a span that may be cancelled: takes a checkpoint if there is a place, which the next reuse_mark frees. */
bool reuse_guard_span(reuse *r, uint32_t sequence, const prompt_outline *prompt, error *err);
/* Empties the sequence, and saves nothing of it. */
void reuse_forget(reuse *r, uint32_t sequence);
/* After a pass that stopped part-way: goes back to what it cannot have touched. */
bool reuse_recover(reuse *r, uint32_t sequence, error *err);
