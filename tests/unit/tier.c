/* The disk tier's choices. The test itself plays the threads that read. */
#include "tier/tier.h"
#include "support/check.h"

enum { LAYERS = 3, EXPERTS = 64, SLOTS = 8, SMALL = 8, LARGE = 16, MOST_HINTED = 2 };

/* Layers 0 and 1 share SLOTS slots, and layer 2 has larger experts and one slot. */
static tier *create(void) {
    static catalog c = {.layer_count = LAYERS, .expert_count = EXPERTS};
    static uint8_t memory[SLOTS * SMALL + LARGE];
    for (int i = 0; i < LAYERS; i++) c.layers[i].layout.bytes = i < 2 ? SMALL : LARGE;
    layer_share shares[] = {{SLOTS / 2, 0}, {SLOTS / 2, sizeof(uint8_t[SLOTS / 2][SMALL])}, {1, sizeof memory - LARGE}};
    error err;
    tier *t = tier_create(&c, memory, shares, MOST_HINTED, &err);
    CHECK_OK(t, err);
    return t;
}

static tier_read begin_read(tier *t, uint32_t layer, uint32_t expert) {
    tier_read read;
    CHECK(tier_begin_read(t, &read));
    CHECK(read.layer == layer && read.expert == expert);
    return read;
}

/* One request for an expert. Returns whether the expert was in RAM. */
static bool use(tier *t, uint32_t layer, uint32_t expert) {
    tier_expect(t, layer, &expert, 1);
    CHECK(tier_hold(t, layer, expert, false));
    bool is_hit = tier_peek(t, layer, expert) != NULL;
    if (!is_hit) {
        tier_read read = begin_read(t, layer, expert);
        tier_end_read(t, &read, NULL);
        CHECK(tier_peek(t, layer, expert) == read.to);
    }
    tier_release(t, layer, expert);
    return is_hit;
}

static uint32_t use_favourites(tier *t, uint32_t layer, uint32_t rounds) {
    uint32_t hit_count = 0;
    for (uint32_t i = 0; i < rounds * (SLOTS - 1); i++) hit_count += use(t, layer, 40 + i % (SLOTS - 1));
    return hit_count;
}

TEST(the_most_used_stay_through_a_sweep_and_give_way_to_new_favourites) {
    tier *t = create();
    use_favourites(t, 0, 20);
    for (uint32_t expert = 0; expert < EXPERTS; expert++) {
        use(t, 1, expert);
        use(t, 2, expert);
    }
    CHECK_EQ(use_favourites(t, 0, 1), SLOTS - 1);

    use_favourites(t, 0, 40000); /* long enough for the scores to be scaled down */
    use_favourites(t, 1, 400);
    CHECK_EQ(use_favourites(t, 1, 1), SLOTS - 1);
    tier_destroy(t);
}

TEST(a_held_expert_keeps_its_slot) {
    tier *t = create();
    CHECK(tier_hold(t, 2, 0, false));
    CHECK(!tier_hold(t, 2, 1, false));
    tier_release(t, 2, 0);
    CHECK(!use(t, 2, 1));
    tier_destroy(t);
}

TEST(a_demand_goes_before_hints_and_a_hinted_expert_stays_until_it_is_used) {
    tier *t = create();
    use_favourites(t, 0, 5);
    tier_hint(t, 1, 20);
    tier_hint(t, 1, 21);
    CHECK(!use(t, 1, 30));
    tier_read reads[] = {begin_read(t, 1, 20), begin_read(t, 1, 21)};
    for (int i = 0; i < MOST_HINTED; i++) tier_end_read(t, &reads[i], NULL);
    CHECK(!use(t, 1, 31) && !use(t, 1, 32));
    CHECK(use(t, 1, 20) && use(t, 1, 21));
    CHECK(tier_report(t).hinted_reads == 2 && tier_report(t).hinted_hits == 2);
    tier_destroy(t);
}

TEST(a_hint_that_has_waited_too_long_is_dropped) {
    tier *t = create();
    tier_hint(t, 1, 20);
    use_favourites(t, 0, 2);
    tier_hint(t, 1, 21);
    begin_read(t, 1, 21);
    tier_destroy(t);
}

TEST(a_failed_read_is_reported_and_tried_again) {
    tier *t = create();
    CHECK(tier_hold(t, 2, 5, false));
    tier_read read = begin_read(t, 2, 5);
    tier_end_read(t, &read, &(error){"the disk is gone"});
    error err;
    CHECK(!tier_peek(t, 2, 5) && !tier_await(t, 2, 5, &err));
    CHECK_TEXT_EQ(err.message, "the disk is gone");
    tier_release(t, 2, 5);
    CHECK(!use(t, 2, 5) && !use(t, 2, 0));
    tier_destroy(t);
}
