/* A reply as a job's source of tokens. */
#include "scheduler/source.h"

static bool adjust(void *state, adjustment_list *list) {
    return reply_adjust(state, list);
}

static bool pick(void *state, const candidate candidates[CANDIDATE_COUNT], reply_token *out) {
    return reply_pick(state, candidates, out);
}

static void pick_row(void *state, const float *logits, reply_token *out) {
    reply_pick_row(state, logits, out);
}

static void destroy(void *state) {
    reply_destroy(state);
}

token_source token_source_of_reply(reply *answer) {
    static const token_source_kind kind = {.adjust = adjust, .pick = pick, .pick_row = pick_row, .destroy = destroy};
    return (token_source){.kind = &kind, .state = answer, .takes_drafts = true};
}
