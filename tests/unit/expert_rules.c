/* The reference's routing rules and activations, on examples worked out in double precision. tests/ops holds the other
 * back ends to the reference, and e2e/test_routing.py compares groups with llama.cpp. */
#include "ref/ref.h"
#include "support/check.h"

enum { EXPERTS = 6, TOP_K = 2 };
static const float logits[EXPERTS] = {2.0f, -1.0f, 1.5f, 1.0f, 0.5f, -0.5f};

static void check_close(float got, double wanted) {
    if (!(fabs(got - wanted) <= 1e-6 * fabs(wanted))) FAIL("%.9g should be %.9g", got, wanted);
}

static void check_route(routing rule, uint32_t first, double first_weight, uint32_t second, double second_weight) {
    uint32_t ids[TOP_K];
    float weights[TOP_K];
    route_args a = {
        .ids = ids, .weights = weights, .logits = logits, .expert_count = EXPERTS, .top_k = TOP_K, .rule = rule};
    ref_route(&(op_batch){.token_count = 1}, &a);
    CHECK_EQ(ids[0], first);
    CHECK_EQ(ids[1], second);
    check_close(weights[0], first_weight);
    check_close(weights[1], second_weight);
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

TEST(a_softmax_is_over_the_chosen_unless_it_is_not_normalised) {
    double chosen = exp(2) + exp(1.5), all = 0;
    for (int e = 0; e < EXPERTS; e++) all += exp((double)logits[e]);
    check_route((routing){0}, 0, exp(2) / chosen, 2, exp(1.5) / chosen);
    check_route((routing){.skips_normalising = true}, 0, exp(2) / all, 2, exp(1.5) / all);
}

TEST(a_bias_chooses_and_does_not_weigh) {
    static const float bias[EXPERTS] = {[1] = 0.9f};
    double total = sigmoid(-1) + sigmoid(2);
    check_route((routing){.gating = GATING_SIGMOID, .scale = 2.5f, .bias = bias}, 1, 2.5 * sigmoid(-1) / total, 0,
                2.5 * sigmoid(2) / total);
}

TEST(the_best_expert_loses_with_its_group) {
    routing rule = {.gating = GATING_SIGMOID, .skips_normalising = true, .group_count = 3, .groups_used = 1};
    check_route(rule, 2, sigmoid(1.5), 3, sigmoid(1));
}

TEST(each_expert_may_scale_its_weight) {
    static const float scales[EXPERTS] = {3, 1, 0.5f, 1, 1, 1};
    routing rule = {.gating = GATING_ROOT_SOFTPLUS, .skips_normalising = true, .expert_scales = scales};
    check_route(rule, 0, 3 * sqrt(log1p(exp(2))), 2, 0.5 * sqrt(log1p(exp(1.5))));
}

TEST(a_limit_cuts_the_gate_from_above_and_up_from_both_sides) {
    act_fn silu = {.kind = ACT_SILU, .limit = 2}, swish = {.kind = ACT_OFFSET_SWISH, .alpha = 1.5f, .limit = 2};
    check_close(gated_product(silu, 3, -5), 2 * sigmoid(2) * -2);
    check_close(gated_product(silu, -3, 5), -3 * sigmoid(-3) * 2);
    check_close(gated_product(swish, 3, 0.5f), 2 * sigmoid(3) * 1.5);
    check_close(gated_product(swish, -3, -5), -3 * sigmoid(-4.5) * -1);
}

TEST(an_unknown_activation_or_gating_gives_no_number) {
    CHECK(isnan(gated_product((act_fn){.kind = ACT_KINDS}, 1, 1)));
    CHECK(isnan(gating_score(GATING_ROOT_SOFTPLUS + 1, 1, 1)));
}
