/* The cost model, on machines whose true costs are known. */
#include "experts/policy/costs.h"

#include "support/check.h"

enum { EXPERT_BYTES = 2000000, ROW_BYTES = 8000, JOB_ROWS = 16 };

/* What the probes would take on a machine with these costs. */
static probe_times probe(miss_costs truth) {
    return (probe_times){
        .trip_ns = truth.trip_ns,
        .copy_ns = truth.copy_ns,
        .experts_ns = truth.trip_ns + 4 * (truth.expert_ns + truth.transfer_ns),
        .rows_ns = truth.trip_ns + 4 * truth.expert_ns + 12 * truth.row_ns + 16 * truth.transfer_ns,
        .expert_count = 4,
        .rows_each = 4,
        .job_rows = JOB_ROWS,
        .expert_bytes = EXPERT_BYTES,
        .row_bytes = truth.transfer_ns > 0 ? ROW_BYTES : 0,
    };
}

static miss_costs over_link(double gigabits, double trip_ns) {
    double byte_ns = 8 / gigabits;
    return (miss_costs){
        .trip_ns = trip_ns,
        .copy_ns = byte_ns * EXPERT_BYTES,
        .expert_ns = 64000,
        .row_ns = 16000,
        .transfer_ns = byte_ns * ROW_BYTES,
    };
}

TEST(the_probes_give_back_the_costs_scaled_to_each_layers_experts) {
    miss_costs truth = over_link(8, 50000);
    probe_times times = probe(truth);
    miss_costs doubled = costs_from_probes(&times, (uint64_t)2 * EXPERT_BYTES);
    CHECK_EQ(doubled.trip_ns, truth.trip_ns);
    CHECK_EQ(doubled.transfer_ns, truth.transfer_ns);
    CHECK_EQ(doubled.copy_ns, 2 * truth.copy_ns);
    CHECK_EQ(doubled.expert_ns, 2 * truth.expert_ns);
    CHECK_EQ(doubled.row_ns, 2 * truth.row_ns);
}

TEST(noisy_probes_give_no_negative_cost_and_no_free_rows) {
    probe_times times = probe((miss_costs){.trip_ns = 1000, .copy_ns = 1000, .expert_ns = 1600});
    times.rows_ns = times.experts_ns / 2;
    CHECK_EQ(costs_from_probes(&times, EXPERT_BYTES).row_ns, 100);
    times.trip_ns = 2 * times.experts_ns;
    miss_costs costs = costs_from_probes(&times, EXPERT_BYTES);
    CHECK(costs.expert_ns == 0 && costs.row_ns == 0);
}

TEST(a_miss_is_computed_over_a_slow_link_and_copied_over_a_very_fast_one) {
    miss_work miss = {.expert_count = 1, .row_count = 1, .moved_rows = 2, .copy_count = 1};
    miss_costs slow = over_link(1, 200000), fast = over_link(400, 5000);
    CHECK_GT(costs_computing_gain_ns(&slow, miss), 0);
    CHECK_GT(0, costs_computing_gain_ns(&fast, miss));
    fast.is_client_cpu = true;
    CHECK_GT(costs_computing_gain_ns(&fast, miss), 0);
}

TEST(copies_pay_once_enough_ubatches_share_them) {
    miss_costs costs = over_link(10, 100000);
    miss_work ubatch = {.expert_count = 256, .row_count = 4096, .moved_rows = 1024, .copy_count = 256};
    CHECK_GT(costs_computing_gain_ns(&costs, ubatch), 0);
    ubatch.copy_count /= 8;
    CHECK_GT(0, costs_computing_gain_ns(&costs, ubatch));
}

TEST(the_copy_share_lets_both_paths_end_together) {
    miss_costs costs = {.trip_ns = 8000, .copy_ns = 30000, .expert_ns = 88000};
    CHECK_EQ(costs_copy_share(&costs, 4), 0.75);
}

static double finish_ns(const miss_costs *costs, const uint32_t *row_counts, uint32_t count, uint32_t computed_count) {
    double daemon_ns = computed_count ? costs->trip_ns : 0;
    for (uint32_t i = 0; i < computed_count; i++) daemon_ns += costs->expert_ns + (row_counts[i] - 1) * costs->row_ns;
    return MAX(daemon_ns, (count - computed_count) * costs->copy_ns);
}

TEST(a_split_ends_as_soon_as_any_other_would) {
    uint32_t mixed_count = 0;
    for (uint64_t seed = 1; seed <= 500; seed++) {
        test_context("seed %" PRIu64, seed);
        uint64_t state = seed;
        miss_costs costs = {0};
        costs.trip_ns = (double)(random_next(&state) % 50);
        costs.copy_ns = (double)(1 + random_next(&state) % 200);
        costs.expert_ns = (double)(1 + random_next(&state) % 200);
        costs.row_ns = (double)(random_next(&state) % 20);
        uint32_t row_counts[64] = {0}, count = 1 + random_next(&state) % COUNT_OF(row_counts);
        for (uint32_t i = 0; i < count; i++) row_counts[i] = i ? row_counts[i - 1] + random_next(&state) % 2 : 1;

        uint32_t chosen = costs_split(&costs, row_counts, count, UINT32_MAX);
        for (uint32_t other = 0; other <= count; other++)
            CHECK_LE(finish_ns(&costs, row_counts, count, chosen), finish_ns(&costs, row_counts, count, other));
        mixed_count += chosen > 0 && chosen < count;
    }
    CHECK_GT(mixed_count, 250);
}

TEST(a_split_fits_one_request_unless_the_daemon_takes_all) {
    const uint32_t row_counts[] = {2, 3, 4, 5, 6, 7};
    miss_costs costs = {.copy_ns = 100, .expert_ns = 80};
    CHECK_EQ(costs_split(&costs, row_counts, COUNT_OF(row_counts), 100), 3);
    CHECK_EQ(costs_split(&costs, row_counts, COUNT_OF(row_counts), 5), 2);
    costs.expert_ns = 10;
    CHECK_EQ(costs_split(&costs, row_counts, COUNT_OF(row_counts), 5), 6);
}
