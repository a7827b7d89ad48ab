#include "experts/miss_paths.h"

#include "ops/dispatch.h"

static bool has_pinned(const miss_facts *facts) {
    return facts->reach >= REACH_PARTLY_PINNED;
}

static absent_rule choose_absent_rule(const miss_facts *facts) {
    if (facts->reads_in_place || facts->miss == MISS_COMPUTE) return ABSENT_COMPUTED;
    if (facts->miss == MISS_COPY || facts->reach == REACH_MAPPED) return ABSENT_COPIED;
    return has_pinned(facts) ? ABSENT_SPLIT : ABSENT_CHEAPER;
}

probe_set miss_probes_needed(const miss_facts *facts) {
    absent_rule rule = choose_absent_rule(facts);
    if (rule == ABSENT_SPLIT) return PROBES_COPY_AND_DAEMON;
    if (rule == ABSENT_CHEAPER) return PROBES_FETCH_OR_DAEMON;
    return facts->reach == REACH_UNMAPPED && !facts->reads_in_place ? PROBES_FETCH : PROBES_NONE;
}

static uint32_t choose_copy_share(const miss_facts *facts, absent_rule rule, double best_copy_share) {
    if (facts->miss == MISS_COPY) return COPY_SHARE_ALL;
    if (rule == ABSENT_SPLIT) return (uint32_t)(best_copy_share * COPY_SHARE_ALL);
    if (rule == ABSENT_CHEAPER && facts->has_staging && best_copy_share > 0.5) return COPY_SHARE_ALL;
    return 0;
}

static bool choose_predicting(const miss_facts *facts) {
    if (facts->prefetch == PREFETCH_OFF || !has_pinned(facts)) return false;
    return facts->prefetch == PREFETCH_ON || (facts->is_gpu && !facts->caches_all && facts->miss != MISS_COMPUTE);
}

miss_paths miss_paths_resolve(const miss_facts *facts, double best_copy_share) {
    miss_paths paths = {.absent = choose_absent_rule(facts)};
    paths.copy_share = choose_copy_share(facts, paths.absent, best_copy_share);
    bool is_all_pinned = facts->reach == REACH_ALL_PINNED, copies_all = paths.copy_share == COPY_SHARE_ALL;
    bool needs_no_host = is_all_pinned && (copies_all || facts->reads_in_place);

    paths.copies = has_pinned(facts) && paths.copy_share > 0;
    paths.stages = !is_all_pinned && copies_all && paths.absent != ABSENT_SPLIT;
    paths.computes = !needs_no_host && !paths.stages;
    paths.uses_mailbox = paths.stages || paths.computes;

    paths.predicts = choose_predicting(facts);
    paths.tunes_depth = paths.predicts && facts->prefetch == PREFETCH_AUTO;
    paths.hints = paths.computes && facts->reads_disk && facts->prefetch != PREFETCH_OFF;

    paths.fetches = facts->reach == REACH_UNMAPPED && facts->has_cache;
    paths.fills_evict = !paths.stages && facts->miss != MISS_COPY;
    paths.copies_ahead = facts->is_gpu && has_pinned(facts) && paths.absent != ABSENT_COMPUTED;
    return paths;
}
