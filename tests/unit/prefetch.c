/* The tuner on simulated machines, whose steps vary with their misses and by chance. */
#include "experts/policy/prefetch.h"
#include "support/check.h"

enum { TOP_K = 8, SEEDS = 200, BENCH_STEPS = 256, LONG_STEPS = 8192 };

/* A step's time at the depths 0, 2, 4 and 8, in percent. */
typedef struct {
    double percent[4];
} machine;

static const machine harmful = {{100, 104, 110, 125}}, helpful = {{100, 95, 87, 84}}, peaked = {{100, 94, 88, 105}},
                     shallow = {{100, 95, 102, 120}};

/* Returns the time taken, in thousandths of what no predictions would take. */
static double simulate(prefetch_tuner *t, const machine *m, uint32_t step_count, uint64_t *seed) {
    double total_ns = 0, plain_ns = 0;
    for (uint32_t i = 0; i < step_count; i++) {
        uint32_t depth = prefetch_next_depth(t), misses = 10 + (uint32_t)(random_next(seed) % 45);
        CHECK(depth == 0 || depth == 2 || depth == 4 || depth == TOP_K);
        double ns = (4e6 + 7e4 * misses) * (0.96 + 0.08 * random_fraction(seed));
        double stall_ns = random_next(seed) % 100 ? 0 : 2e7, factor = m->percent[depth == TOP_K ? 3 : depth / 2] / 100;
        prefetch_note_step(t, (timed_step){(uint64_t)(ns * factor + stall_ns), 1, misses});
        total_ns += ns * factor;
        plain_ns += ns;
    }
    return 1000 * total_ns / plain_ns;
}

/* On the machine `then`, after a long run on `first`, if any. */
static int64_t mean_time(const machine *first, const machine *then, uint32_t step_count) {
    double sum = 0;
    for (uint64_t i = 1; i <= SEEDS; i++) {
        uint64_t seed = i;
        prefetch_tuner t = prefetch_start(TOP_K);
        if (first) simulate(&t, first, LONG_STEPS, &seed);
        if (first) simulate(&t, then, LONG_STEPS, &seed);
        sum += simulate(&t, then, step_count, &seed);
    }
    return (int64_t)(sum / SEEDS);
}

TEST(predictions_that_lose_time_cost_under_two_percent) {
    CHECK_LE(mean_time(NULL, &harmful, BENCH_STEPS), 1010);
    CHECK_LE(mean_time(NULL, &harmful, LONG_STEPS), 1002);
}

TEST(predictions_that_save_time_pay_within_one_answer) {
    CHECK_LE(mean_time(NULL, &helpful, BENCH_STEPS), 870);
    CHECK_LE(mean_time(NULL, &peaked, BENCH_STEPS), 900);
}

TEST(the_best_depth_is_found_and_followed_when_it_changes) {
    CHECK_LE(mean_time(NULL, &shallow, LONG_STEPS), 960);
    CHECK_LE(mean_time(&helpful, &harmful, LONG_STEPS), 1005);
    CHECK_LE(mean_time(&harmful, &helpful, LONG_STEPS), 850);
    CHECK_LE(mean_time(&helpful, &peaked, LONG_STEPS), 890);
}

TEST(steps_of_different_batches_are_not_compared) {
    prefetch_tuner t = prefetch_start(TOP_K);
    for (uint32_t i = 0; i < BENCH_STEPS; i++) {
        uint32_t token_count = prefetch_next_depth(&t) ? 1 : 2;
        prefetch_note_step(&t, (timed_step){token_count * NS_PER_MS, token_count, 5});
    }
    CHECK_EQ(t.depth, 0);
}

TEST(every_top_k_reaches_both_ends_and_no_further) {
    for (uint32_t top_k = 1; top_k <= 16; top_k++) {
        test_context("top_k %u", top_k);
        prefetch_tuner t = prefetch_start(top_k);
        for (uint32_t i = 0; i < 2 * LONG_STEPS; i++) {
            uint32_t depth = prefetch_next_depth(&t);
            CHECK_LE(depth, top_k);
            if (i == LONG_STEPS) CHECK_EQ(t.depth, top_k);
            prefetch_note_step(&t, (timed_step){(i < LONG_STEPS ? 100 - depth : 100 + depth) * NS_PER_MS, 1, 5});
        }
        CHECK_EQ(t.depth, 0);
    }
}
