/* A request's sampling fields, over the server's defaults. */
#include "server/api/generation.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *key;
    double off;
} absent_samplers[] = {{"dry_multiplier", 0},  {"top_n_sigma", -1},   {"typical_p", 1},
                       {"xtc_probability", 0}, {"dynatemp_range", 0}, {"mirostat", 0}};

static void refuse_absent_samplers(exchange *x) {
    for (size_t i = 0; i < COUNT_OF(absent_samplers); i++) {
        const char *key = absent_samplers[i].key;
        double off = absent_samplers[i].off;
        if (field_real(x, x->body, key, off) != off) refuse(x, "%s is not supported, and must be %g", key, off);
    }
    const json_t *order = field(x, x->body, "samplers", AS_STRING | AS_ARRAY);
    buffer names = {0};
    buffer_printf(&names, "%s;", json_is_string(order) ? json_string_value(order) : "");
    for (size_t i = 0; i < json_array_size(order); i++) {
        const json_t *name = json_array_get(order, i);
        buffer_printf(&names, "%s;", json_is_string(name) ? json_string_value(name) : "?");
    }
    if (order && !names.failed && !sampler_has_order(names.data))
        refuse(x, "samplers is not supported, except in the order " SAMPLER_ORDER);
    buffer_free(&names);
}

static void add_bias(generation *g, int64_t token, const json_t *bias) {
    if (token < 0 || token >= NO_TOKEN || !(json_is_number(bias) || json_is_false(bias))) {
        refuse(g->exchange, "logit_bias must pair token ids with numbers, or with false for a ban");
        return;
    }
    float value = json_is_false(bias) ? -INFINITY : (float)json_number_value(bias);
    g->biases[g->settings.sampling.bias_count++] = (logit_bias){.token = (uint32_t)token, .bias = value};
}

static void read_biases(generation *g) {
    exchange *x = g->exchange;
    json_t *given = field(x, x->body, "logit_bias", AS_OBJECT | AS_ARRAY);
    json_t *bias;
    if (!given) return;
    g->biases = alloc_array(json_array_size(given) + json_object_size(given), sizeof *g->biases, &(error){0});
    if (!g->biases) {
        refuse_for_memory(x);
        return;
    }
    g->settings.sampling.biases = g->biases;
    g->settings.sampling.bias_count = 0;
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *pair = json_array_get(given, i);
        const json_t *id = json_array_get(pair, 0);
        add_bias(g, json_is_integer(id) ? json_integer_value(id) : -1, json_array_get(pair, 1));
    }
    const char *key;
    json_object_foreach(given, key, bias) {
        int64_t token;
        add_bias(g, parse_integer(key, 0, INT32_MAX, &token) ? token : -1, bias);
    }
}

/* A client that draws 64 random bits may send a seed above INT64_MAX, which arrives as a double. */
static int64_t read_seed(exchange *x, int64_t unset) {
    double real = json_real_value(json_object_get(x->body, "seed"));
    if (fabs(real) < 0x1p63) return field_integer(x, x->body, "seed", INT64_MIN, INT64_MAX, unset);
    return (int64_t)fmod(field_real(x, x->body, "seed", 0), 0x1p63);
}

void read_sampling(generation *g) {
    exchange *x = g->exchange;
    sampler_settings *s = &g->settings.sampling;
    s->temperature = (float)field_real(x, x->body, "temperature", s->temperature);
    s->top_p = (float)field_real(x, x->body, "top_p", s->top_p);
    s->min_p = (float)field_real(x, x->body, "min_p", s->min_p);
    s->repeat_penalty = (float)field_real(x, x->body, "repeat_penalty", s->repeat_penalty);
    s->presence_penalty = (float)field_real(x, x->body, "presence_penalty", s->presence_penalty);
    s->frequency_penalty = (float)field_real(x, x->body, "frequency_penalty", s->frequency_penalty);
    s->top_k = (int32_t)field_integer(x, x->body, "top_k", INT32_MIN, INT32_MAX, s->top_k);
    s->repeat_last_n = (int32_t)field_integer(x, x->body, "repeat_last_n", -1, INT32_MAX, s->repeat_last_n);
    s->ignore_eos = field_flag(x, x->body, "ignore_eos", s->ignore_eos);
    s->seed = read_seed(x, s->seed);
    read_biases(g);
    refuse_absent_samplers(x);
}
