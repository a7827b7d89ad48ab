/* The look-up against a plain search, and the choice of length by replay on machines whose costs are known. */
#include "scheduler/drafts/length.h"
#include "support/check.h"

#include <math.h>

enum { TEXT_TOKENS = 120, PLAIN_NS = 10000000 };

static uint32_t common_ending(const uint32_t *text, uint32_t first_end, uint32_t second_end) {
    uint32_t length = 0;
    while (length <= first_end && length < MOST_MATCH_TOKENS && text[first_end - length] == text[second_end - length])
        length++;
    return length;
}

TEST(drafts_are_what_followed_the_latest_of_the_longest_matches) {
    uint32_t match_count = 0;
    for (uint64_t trial = 0, seed = 1; trial < 3000; trial++) {
        test_context("trial %u", (unsigned)trial);
        uint32_t text[TEXT_TOKENS + MOST_DRAFTS] = {0}, last = (uint32_t)(random_next(&seed) % TEXT_TOKENS);
        for (uint32_t i = 0; i <= last; i++) text[i] = (uint32_t)(random_next(&seed) % (1 + trial % 7));
        uint32_t best_end = 0, best_length = 0;
        for (uint32_t end = 0; end < last; end++) {
            if (common_ending(text, end, last) < best_length) continue;
            best_length = common_ending(text, end, last);
            best_end = end;
        }

        found_drafts found = look_up_drafts(text, last, text[last], MOST_DRAFTS);
        CHECK_EQ(found.count, best_length < 3 ? 0 : MOST_DRAFTS);
        CHECK_EQ(found.match_tokens, found.count ? best_length : 0);
        for (uint32_t i = 0; i < found.count; i++) {
            text[last + 1 + i] = text[best_end + 1 + i];
            CHECK_EQ(found.tokens[i], text[last + 1 + i]);
        }
        match_count += found.count > 0;
    }
    CHECK_GT(match_count, 1000);
}

/* Each draft is right with `chance` and adds `share` to a step. Every step's time is off by up to `noise` of it. */
typedef struct {
    double chance, share, noise;
} world;

typedef struct {
    step_costs costs;
    draft_record record;
    uint64_t seed;
} replay;

static double uniform(replay *r) {
    return ldexp((double)(random_next(&r->seed) >> 11), -53);
}

/* Returns the speed over that of plain steps. A match is always on offer. */
static double play(replay *r, world w, uint32_t step_count) {
    const found_drafts found = {.match_tokens = MOST_MATCH_TOKENS, .count = MOST_DRAFTS};
    double tokens = 0, steps_time = 0;
    for (uint32_t step = 0; step < step_count; step++) {
        draft_offer offer = draft_offer_of(&found, &r->record, (draft_bounds){0});
        uint32_t count;
        choose_draft_counts(&count, &offer, 1, MOST_DRAFTS, &r->costs, (draft_bounds){0});
        double time = 1 + w.share * count;
        step_costs_note(&r->costs, 1, count, (uint64_t)(PLAIN_NS * time * (1 + w.noise * (2 * uniform(r) - 1))));
        steps_time += time;
        bool is_right = true;
        for (uint32_t i = 0; is_right && i <= count; i++) {
            tokens++;
            is_right = uniform(r) < w.chance;
            draft_record_note(&r->record, MOST_MATCH_TOKENS, is_right);
        }
    }
    return tokens / steps_time;
}

static double best_fixed_speed(world w) {
    double best = 1, tokens = 1;
    for (uint32_t count = 1; count <= MOST_DRAFTS; count++) {
        tokens += pow(w.chance, count);
        best = fmax(best, tokens / (1 + w.share * count));
    }
    return best;
}

TEST(the_chosen_lengths_come_close_to_the_best_fixed_one_and_lose_little_to_none) {
    const double chances[] = {0, 0.2, 0.5, 0.8, 0.95, 1}, shares[] = {0.03, 0.15, 0.4, 0.7, 1, 1.5};
    for (uint32_t i = 0; i < COUNT_OF(chances) * COUNT_OF(shares); i++) {
        world w = {.chance = chances[i % COUNT_OF(chances)], .share = shares[i / COUNT_OF(chances)], .noise = 0.1};
        test_context("chance %g, share %g", w.chance, w.share);
        double speed = play(&(replay){.seed = i}, w, 4000);
        CHECK_GT(speed, 0.97);
        CHECK_GT(speed, 0.9 * best_fixed_speed(w));
    }
}

TEST(drafts_come_back_when_they_pay_again) {
    const world good = {.chance = 0.9, .share = 0.1};
    const world bad[] = {{.chance = 0, .share = 0.1}, {.chance = 0.9, .share = 3}};
    for (uint32_t i = 0; i < COUNT_OF(bad); i++) {
        replay r = {.seed = 1};
        play(&r, bad[i], 1000);
        play(&r, good, 300);
        CHECK_GT(play(&r, good, 1000), 0.9 * best_fixed_speed(good));
    }
}

TEST(the_counts_keep_to_the_offers_the_room_and_the_bounds) {
    replay r = {.seed = 1};
    for (uint32_t trial = 0; trial < 5000; trial++) {
        test_context("trial %u", trial);
        uint32_t sequence_count = 1 + trial % MOST_SEQUENCES, room = MOST_STEP_TOKENS - sequence_count;
        draft_bounds bounds = {.least_count = trial % 5, .least_chance = trial % 3 ? 0 : (float)uniform(&r)};
        r.costs.by_sequences[sequence_count - 1] = (step_cost){.plain_ns = PLAIN_NS, .draft_share = uniform(&r) / 4};
        draft_offer offers[MOST_SEQUENCES];
        for (uint32_t i = 0; i < sequence_count; i++) {
            found_drafts found = {.match_tokens = 3 + (uint32_t)(29 * uniform(&r)),
                                  .count = (uint32_t)(MOST_STEP_TOKENS * uniform(&r))};
            offers[i] = draft_offer_of(&found, &r.record, bounds);
        }

        uint32_t counts[MOST_SEQUENCES], total = 0;
        choose_draft_counts(counts, offers, sequence_count, room, &r.costs, bounds);
        for (uint32_t i = 0; i < sequence_count; i++) {
            CHECK_LE(counts[i], offers[i].count);
            CHECK(counts[i] == 0 || counts[i] >= bounds.least_count);
            CHECK(counts[i] == 0 || offers[i].chances[counts[i] - 1] >= bounds.least_chance);
            total += counts[i];
        }
        CHECK_LE(total, room);
        if (sequence_count == 1 && offers[0].count) CHECK_LE(bounds.least_count, counts[0]);
    }
}
