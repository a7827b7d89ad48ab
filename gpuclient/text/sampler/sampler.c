/* Keeps the biases and the penalty window, as the adjustments that they make to a row of logits. */
#include "text/sampler/internal.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

uint64_t sampler_heap_bytes(uint32_t vocabulary, uint32_t context) {
    return sizeof(sampler) + (uint64_t)vocabulary * (sizeof(tally) + sizeof(uint64_t)) +
           (uint64_t)context * sizeof(uint32_t) + 4 * PAGE_BYTES;
}

/* Finds a token's tally, or makes it. */
static tally *tally_of(sampler *s, uint32_t token) {
    uint32_t low = 0, high = s->tally_count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (s->tallies[middle].token < token) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    tally *t = &s->tallies[low];
    if (low == s->tally_count || t->token != token) {
        memmove(t + 1, t, (s->tally_count - low) * sizeof *t);
        s->tally_count++;
        *t = (tally){.token = token};
    }
    return t;
}

static void ban(sampler *s, const token_list *tokens) {
    for (size_t i = 0; i < tokens->count; i++) {
        if (tokens->ids[i] < s->vocabulary) s->tallies[tokens->ids[i]].bias = -INFINITY;
    }
}

/* Sums the biases by token and then drops the empty tallies, which takes linear time in any order of biases. */
static bool set_biases(sampler *s, const sampler_settings *settings, const vocabulary_facts *facts, error *err) {
    for (size_t i = 0; i < settings->bias_count; i++) {
        logit_bias b = settings->biases[i];
        if (b.token >= s->vocabulary)
            return error_set(err, "logit_bias names token %u, but the model has %u", b.token, s->vocabulary);
        s->tallies[b.token].bias += b.bias;
    }
    if (facts) ban(s, &facts->suppressed);
    if (facts && settings->ignore_eos) ban(s, &facts->ends);

    uint32_t banned_count = 0;
    for (uint32_t token = 0; token < s->vocabulary; token++) {
        float bias = s->tallies[token].bias;
        if (bias != 0) s->tallies[s->tally_count++] = (tally){.token = token, .bias = bias};
        if (bias == -INFINITY) banned_count++;
    }
    if (banned_count == s->vocabulary) return error_set(err, "every token is banned");
    return true;
}

static bool set_seed(sampler *s, error *err) {
    s->random = (uint64_t)s->settings.seed;
    if (s->settings.seed != -1 || getentropy(&s->random, sizeof s->random) == 0) return true;
    return error_from_errno(err, "choosing a random seed");
}

static uint32_t window_size(const sampler_settings *s, uint32_t context) {
    if (s->repeat_penalty == 1 && s->presence_penalty == 0 && s->frequency_penalty == 0) return 0;
    return s->repeat_last_n < 0 ? context : MIN((uint32_t)s->repeat_last_n, context);
}

sampler *sampler_create(const sampler_settings *settings, const vocabulary_facts *facts, uint32_t vocabulary,
                        uint32_t context, error *err) {
    if (!sampler_check(settings, err)) return NULL;
    sampler *s = alloc_zeroed(sizeof *s, err);
    if (!s) return NULL;
    s->settings = *settings;
    s->settings.biases = NULL;
    s->vocabulary = vocabulary;
    s->kept_count = settings->top_k > 0 ? MIN((uint32_t)settings->top_k, vocabulary) : vocabulary;
    if (settings->temperature == 0) s->kept_count = 1;
    s->window_size = window_size(settings, context);

    s->window = alloc_array(s->window_size, sizeof *s->window, err);
    s->tallies = alloc_array(vocabulary, sizeof *s->tallies, err);
    s->keys = alloc_array(vocabulary, sizeof *s->keys, err);
    if (s->window && s->tallies && s->keys && set_biases(s, settings, facts, err) && set_seed(s, err)) return s;
    sampler_destroy(s);
    return NULL;
}

void sampler_destroy(sampler *s) {
    if (!s) return;
    free(s->window);
    free(s->tallies);
    free(s->keys);
    free(s);
}

static void remove_use(sampler *s, uint32_t token) {
    tally *t = tally_of(s, token);
    t->uses--;
    if (t->uses || t->bias != 0) return;
    s->tally_count--;
    memmove(t, t + 1, (size_t)(s->tallies + s->tally_count - t) * sizeof *t);
}

void sampler_accept(sampler *s, uint32_t token) {
    if (!s->window_size || token >= s->vocabulary) return;
    uint32_t *oldest = &s->window[s->accepted_count % s->window_size];
    if (s->accepted_count >= s->window_size) remove_use(s, *oldest);
    s->accepted_count++;
    *oldest = token;
    tally_of(s, token)->uses++;
}

logit_adjustment sampler_adjustment_of(const sampler *s, const tally *t) {
    if (!t->uses) return (logit_adjustment){.token = t->token, .bias = t->bias, .repeat = 1, .subtract = 0};
    return (logit_adjustment){.token = t->token,
                              .bias = t->bias,
                              .repeat = s->settings.repeat_penalty,
                              .subtract =
                                  (float)t->uses * s->settings.frequency_penalty + s->settings.presence_penalty};
}

bool sampler_adjust(const sampler *s, adjustment_list *list) {
    list->count = 0;
    if (s->kept_count > CANDIDATE_COUNT || s->tally_count > MOST_ADJUSTMENTS || s->vocabulary < CANDIDATE_COUNT)
        return false;
    for (uint32_t i = 0; i < s->tally_count; i++) list->items[i] = sampler_adjustment_of(s, &s->tallies[i]);
    list->count = s->tally_count;
    return true;
}
