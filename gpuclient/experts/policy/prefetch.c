#include "experts/policy/prefetch.h"

enum { LEAST_PAIRS = 6, MOST_PAIRS = 32, LEAST_REST_STEPS = 128, MOST_REST_STEPS = 2048 };
/* In standard errors: what ends a trial early, and what a rival needs at its end. */
#define CLEAR_MARGIN 3.0
#define FINAL_MARGIN 1.0
/* So that one stall of the machine does not decide a trial. */
#define MOST_DIFFERENCE 0.5

/* The depths are 0, a quarter of top_k, a half and all. A single prediction is seldom a miss, so its gain would not
 * show. */
static uint32_t deeper(const prefetch_tuner *t, uint32_t depth) {
    return MIN(depth ? 2 * depth : DIVIDE_UP(t->top_k, 4), t->top_k);
}

static uint32_t shallower(const prefetch_tuner *t, uint32_t depth) {
    uint32_t below = 0;
    while (deeper(t, below) < depth) below = deeper(t, below);
    return below;
}

/* Rivals are deeper and shallower in turn. At either end, the second nearest depth stands for the missing side. */
static uint32_t choose_rival(const prefetch_tuner *t, bool goes_deeper) {
    if (goes_deeper) return t->depth < t->top_k ? deeper(t, t->depth) : shallower(t, shallower(t, t->depth));
    return t->depth ? shallower(t, t->depth) : deeper(t, deeper(t, 0));
}

prefetch_tuner prefetch_start(uint32_t top_k) {
    prefetch_tuner t = {.top_k = top_k, .next_rest_steps = LEAST_REST_STEPS};
    t.rival = choose_rival(&t, false);
    return t;
}

/* Pairs begin with the depth in force and with the rival in turn, so that a drift in speed favours neither. */
static bool is_rivals_turn(const prefetch_tuner *t) {
    return !t->rest_steps && (uint32_t)t->sums.count % 2 != (t->first.token_count != 0);
}

uint32_t prefetch_next_depth(const prefetch_tuner *t) {
    return is_rivals_turn(t) ? t->rival : t->depth;
}

static void add_pair(pair_sums *sums, timed_step rival, timed_step other) {
    double misses = (double)rival.miss_count - other.miss_count;
    double time =
        2 * ((double)rival.elapsed_ns - (double)other.elapsed_ns) / (double)(rival.elapsed_ns + other.elapsed_ns + 1);
    time = MAX(MIN(time, MOST_DIFFERENCE), -MOST_DIFFERENCE);
    sums->count++;
    sums->misses += misses;
    sums->time += time;
    sums->misses_squared += misses * misses;
    sums->product += misses * time;
    sums->time_squared += time * time;
}

/* By least squares: the rival's loss at equal misses, and that figure's variance. */
static double estimate_loss(const pair_sums *s, double *variance) {
    double mean_misses = s->misses / s->count, mean_time = s->time / s->count;
    double spread = s->misses_squared - s->misses * mean_misses + 1; /* never 0 */
    double covariance = s->product - s->misses * mean_time, slope = covariance / spread;
    double residual = (s->time_squared - s->time * mean_time - slope * covariance) / (s->count - 2);
    *variance = residual * (1 / s->count + mean_misses * mean_misses / spread);
    return mean_time - slope * mean_misses;
}

static void end_trial(prefetch_tuner *t, bool has_rival_won) {
    bool went_deeper = t->rival > t->depth;
    t->sums = (pair_sums){0};
    if (has_rival_won) {
        t->depth = t->rival;
        t->next_rest_steps = LEAST_REST_STEPS;
        t->lost_trials = !went_deeper;
        if (t->depth == 0 || t->depth == t->top_k) t->rest_steps = LEAST_REST_STEPS;
    } else {
        t->rest_steps = t->next_rest_steps;
        t->next_rest_steps = MIN(2 * t->next_rest_steps, MOST_REST_STEPS);
        t->lost_trials++;
    }
    t->rival = choose_rival(t, t->lost_trials % 2 == (t->depth == 0));
}

void prefetch_note_step(prefetch_tuner *t, timed_step step) {
    if (t->rest_steps) {
        t->rest_steps--;
        return;
    }
    if (!t->first.token_count) {
        t->first = step;
        return;
    }
    timed_step first = t->first;
    bool was_rival = is_rivals_turn(t);
    t->first.token_count = 0;
    if (first.token_count != step.token_count) return;
    add_pair(&t->sums, was_rival ? step : first, was_rival ? first : step);
    if (t->sums.count < LEAST_PAIRS) return;

    bool is_last = t->sums.count >= MOST_PAIRS;
    double variance;
    double loss = estimate_loss(&t->sums, &variance);
    double margin = is_last ? FINAL_MARGIN : CLEAR_MARGIN;
    bool is_decided = loss * loss > margin * margin * variance;
    if (is_decided || is_last) end_trial(t, is_decided && loss < 0);
}
