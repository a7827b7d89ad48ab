/* The truth table in miss_paths.h, and what the device and the plan rely on in every combination. */
#include "experts/miss_paths.h"

#include "ops/dispatch.h"
#include "support/check.h"

enum { COPIES = 1, STAGES = 2, COMPUTES = 4, ALL = COPY_SHARE_ALL };

static uint32_t decode_ways(miss_paths paths) {
    return (paths.copies ? COPIES : 0) | (paths.stages ? STAGES : 0) | (paths.computes ? COMPUTES : 0);
}

TEST(each_setting_and_reach_gives_its_row_of_the_table) {
    static const struct {
        miss_mode miss;
        host_reach reach;
        double best_share;
        uint32_t ways, copy_share;
        absent_rule absent;
        probe_set probes;
    } rows[] = {
        {MISS_COPY, REACH_ALL_PINNED, 0, COPIES, ALL, ABSENT_COPIED, PROBES_NONE},
        {MISS_COPY, REACH_PARTLY_PINNED, 0, COPIES | STAGES, ALL, ABSENT_COPIED, PROBES_NONE},
        {MISS_COPY, REACH_MAPPED, 0, STAGES, ALL, ABSENT_COPIED, PROBES_NONE},
        {MISS_COPY, REACH_UNMAPPED, 0, STAGES, ALL, ABSENT_COPIED, PROBES_FETCH},
        {MISS_COMPUTE, REACH_ALL_PINNED, 1, COMPUTES, 0, ABSENT_COMPUTED, PROBES_NONE},
        {MISS_COMPUTE, REACH_UNMAPPED, 1, COMPUTES, 0, ABSENT_COMPUTED, PROBES_FETCH},
        {MISS_AUTO, REACH_ALL_PINNED, 0.25, COPIES | COMPUTES, ALL / 4, ABSENT_SPLIT, PROBES_COPY_AND_DAEMON},
        {MISS_AUTO, REACH_ALL_PINNED, 0.001, COMPUTES, 0, ABSENT_SPLIT, PROBES_COPY_AND_DAEMON},
        {MISS_AUTO, REACH_ALL_PINNED, 1, COPIES, ALL, ABSENT_SPLIT, PROBES_COPY_AND_DAEMON},
        {MISS_AUTO, REACH_PARTLY_PINNED, 1, COPIES | COMPUTES, ALL, ABSENT_SPLIT, PROBES_COPY_AND_DAEMON},
        {MISS_AUTO, REACH_MAPPED, 0, COMPUTES, 0, ABSENT_COPIED, PROBES_NONE},
        {MISS_AUTO, REACH_UNMAPPED, 0, COMPUTES, 0, ABSENT_CHEAPER, PROBES_FETCH_OR_DAEMON},
        {MISS_AUTO, REACH_UNMAPPED, 1, STAGES, ALL, ABSENT_CHEAPER, PROBES_FETCH_OR_DAEMON},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        test_context("row %zu", i);
        miss_facts facts = {.miss = rows[i].miss, .reach = rows[i].reach, .is_gpu = true, .has_staging = true};
        miss_paths paths = miss_paths_resolve(&facts, rows[i].best_share);
        CHECK_EQ(decode_ways(paths), rows[i].ways);
        CHECK_EQ(paths.copy_share, rows[i].copy_share);
        CHECK_EQ(paths.absent, rows[i].absent);
        CHECK_EQ(miss_probes_needed(&facts), rows[i].probes);
    }
}

TEST(reading_in_place_needs_the_daemon_only_where_nothing_is_shared) {
    miss_facts facts = {.reads_in_place = true, .reach = REACH_ALL_PINNED};
    CHECK(!miss_paths_resolve(&facts, 0).uses_mailbox);
    facts.reach = REACH_UNMAPPED;
    CHECK_EQ(decode_ways(miss_paths_resolve(&facts, 0)), COMPUTES);
    CHECK_EQ(miss_probes_needed(&facts), PROBES_NONE);
}

TEST(prefetch_auto_predicts_only_where_a_copy_can_gain) {
    const miss_facts gains = {.reach = REACH_PARTLY_PINNED, .is_gpu = true};
    CHECK(miss_paths_resolve(&gains, 0.5).tunes_depth);
    miss_facts idle[] = {gains, gains, gains};
    idle[0].is_gpu = false;
    idle[1].caches_all = true;
    idle[2].miss = MISS_COMPUTE;
    for (size_t i = 0; i < COUNT_OF(idle); i++) {
        test_context("case %zu", i);
        CHECK(!miss_paths_resolve(&idle[i], 0.5).predicts);
        idle[i].prefetch = PREFETCH_ON;
        miss_paths forced = miss_paths_resolve(&idle[i], 0.5);
        CHECK(forced.predicts && !forced.tunes_depth);
    }
}

TEST(hints_go_to_a_daemon_that_reads_disk_unless_prefetch_is_off) {
    miss_facts facts = {.miss = MISS_COMPUTE, .reach = REACH_UNMAPPED};
    CHECK(!miss_paths_resolve(&facts, 0).hints);
    facts.reads_disk = true;
    CHECK(miss_paths_resolve(&facts, 0).hints);
    facts.prefetch = PREFETCH_OFF;
    CHECK(!miss_paths_resolve(&facts, 0).hints);
}

/* By the rules of ops/dispatch.h, for a miss within the quota and for one beyond it. */
static void check_every_miss_is_served(const miss_facts *facts, miss_paths paths) {
    bool has_pinned = facts->reach >= REACH_PARTLY_PINNED, has_unpinned = facts->reach != REACH_ALL_PINNED;
    if (paths.copy_share && has_pinned) CHECK(paths.copies);
    if (paths.copy_share && has_unpinned) CHECK(paths.stages || paths.computes);
    if (paths.copy_share < ALL) CHECK(paths.computes);
    CHECK_EQ(paths.uses_mailbox, paths.stages || paths.computes);
    CHECK(facts->has_staging || !paths.stages);
    CHECK(has_pinned || !(paths.copies || paths.predicts || paths.copies_ahead));
    if (facts->miss == MISS_COPY) CHECK(!paths.computes && !paths.fills_evict); /* it has too few request rows */
    if (facts->miss == MISS_COMPUTE) CHECK(!paths.copies && !paths.stages && !paths.copies_ahead);
    if (paths.fetches) CHECK(miss_probes_needed(facts) != PROBES_NONE); /* the fetcher's pace is measured */
}

TEST(no_combination_leaves_a_miss_unserved_or_uses_memory_that_is_not_planned) {
    for (uint64_t seed = 1; seed <= 5000; seed++) {
        test_context("seed %" PRIu64, seed);
        uint64_t state = seed;
        miss_facts facts = {0};
        facts.miss = random_next(&state) % 3;
        facts.prefetch = random_next(&state) % 3;
        facts.reach = random_next(&state) % 4;
        facts.is_gpu = random_next(&state) % 2;
        facts.has_staging = facts.miss == MISS_COPY || random_next(&state) % 2;
        facts.has_cache = random_next(&state) % 2;
        facts.reads_disk = random_next(&state) % 2;
        double best_share = (double)(random_next(&state) % 5) / 4;
        check_every_miss_is_served(&facts, miss_paths_resolve(&facts, best_share));
    }
}
