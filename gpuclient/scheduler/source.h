/* Where a job's next tokens come from. The scheduler calls these on its own thread, for the prompt's last token and
 * then for each step:
 *
 *     adjust, before the model runs. If it is true, pick; if either is false, pick_row
 *
 * Unless the result's `finish` is set, its token is the model's next input. */
#pragma once

#include "model/drafter.h"
#include "text/reply/reply.h"

typedef struct {
    /* These three are as reply_adjust, reply_pick and reply_pick_row. */
    bool (*adjust)(void *state, adjustment_list *list);
    bool (*pick)(void *state, const candidate candidates[CANDIDATE_COUNT], reply_token *out);
    void (*pick_row)(void *state, const float *logits, reply_token *out);
    void (*destroy)(void *state);
    void (*amend_drafts)(void *state, head_drafts *drafts); /* before they run; or NULL */
} token_source_kind;

typedef struct {
    const token_source_kind *kind;
    void *state;
    bool allows_not_finite; /* otherwise a NaN or an infinity among its logits fails the job */
    bool takes_drafts;      /* a step may then give it several tokens, and call `adjust` again for each */
} token_source;

/* Takes `answer`. */
token_source token_source_of_reply(reply *answer);
