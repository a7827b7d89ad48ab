/* How many drafts a step has room for, and whether the model's own head makes them. Both come out of what the other
 * settings leave, so they change nothing that could round a logit differently. */
#include "engine/plan/internal.h"

/* Drafts may take the first share of an automatic cache. A head gains a fifth or more, and a step slows by less than
 * the cache shrinks, so a head with its first few drafts may take the second. */
enum { DRAFT_SHARE_DIVISOR = 48, HEAD_SHARE_DIVISOR = 8, FIRST_HEAD_DRAFTS = 3 };

/* Runs of 16, 8, 4 or 2 tokens. On a GPU each length has its graphs, and the longest would seldom repay them. */
static uint64_t usual_drafts(const plan *p) {
    return p->budget.is_gpu ? USUAL_GPU_DRAFTS : MOST_STEP_TOKENS - 1;
}

typedef struct {
    uint64_t most, least;
    uint32_t least_slots;
} draft_range;

static bool keeps_slots(const plan *p, uint32_t least_slots) {
    return p->fits && p->cache_slots >= least_slots;
}

/* Halves an automatic number of drafts until the cache keeps its slots, or else down to the least. */
static bool halve_drafts(plan *p, const catalog *c, draft_range range, error *err) {
    choice *drafts = &p->settings.draft_tokens;
    if (!is_automatic(*drafts)) return list_pools(p, c, true, err);
    for (drafts->value = range.most;; drafts->value /= 2) {
        if (!list_pools(p, c, true, err)) return false;
        if (drafts->value <= range.least || keeps_slots(p, range.least_slots)) return true;
    }
}

static bool lengthen_drafts(plan *p, const catalog *c, error *err) {
    if (!is_automatic(p->settings.draft_tokens) || !p->fits) return true;
    draft_range range = {.most = usual_drafts(p),
                         .least = p->settings.draft_tokens.value,
                         .least_slots = p->cache_slots - p->cache_slots / DRAFT_SHARE_DIVISOR};
    return halve_drafts(p, c, range, err);
}

/* Leaves the plan as it was, unless the head pays or was asked for. */
static bool try_head(plan *p, const catalog *c, error *err) {
    plan_settings *s = &p->settings;
    plan without = *p;
    s->draft_sources.value |= DRAFTS_OF_HEAD;
    draft_range range = {
        .most = FIRST_HEAD_DRAFTS, .least = 1, .least_slots = p->cache_slots - p->cache_slots / HEAD_SHARE_DIVISOR};
    if (!halve_drafts(p, c, range, err)) return false;
    if (!is_automatic(s->draft_sources) || keeps_slots(p, range.least_slots)) return true;
    *p = without;
    p->lacks_room_for_head = true;
    return true;
}

bool size_drafts(plan *p, const catalog *c, error *err) {
    plan_settings *s = &p->settings;
    if (!list_pools(p, c, true, err)) return false;
    bool has_drafts = is_automatic(s->draft_tokens) || s->draft_tokens.value;
    if (p->fits && p->model.context > 1 && has_drafts) {
        /* Drafts make each checkpoint larger, and fewer of those would cut a prompt elsewhere. */
        choice checkpoints = s->checkpoints;
        s->checkpoints.source = FROM_MODEL;
        if (p->facts.has_head && plan_may_use_head(s) && !try_head(p, c, err)) return false;
        if (!lengthen_drafts(p, c, err)) return false;
        s->checkpoints = checkpoints;
    }
    if (is_automatic(s->draft_sources) && !s->draft_tokens.value) s->draft_sources.value = 0;
    return true;
}
