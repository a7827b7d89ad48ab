/* The sampler's defaults, the file's changes to them, and their ranges. */
#include "text/sampler/sampler.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#define KEY(name) "general.sampling." name

static bool check_range(const char *name, double value, double least, double most, error *err) {
    if (value >= least && value <= most) return true;
    return error_set(err, "%s is %g, but must be from %g to %g", name, value, least, most);
}

bool sampler_check(const sampler_settings *s, error *err) {
    if (!check_range("temperature", s->temperature, 0, 1000, err) || !check_range("top_p", s->top_p, 0, 1, err) ||
        !check_range("min_p", s->min_p, 0, 1, err) ||
        !check_range("repeat_penalty", s->repeat_penalty, 0.001, 1000, err) ||
        !check_range("presence_penalty", s->presence_penalty, -1000, 1000, err) ||
        !check_range("frequency_penalty", s->frequency_penalty, -1000, 1000, err))
        return false;
    if (s->repeat_last_n < -1) return error_set(err, "repeat_last_n is %d, but must be -1 or more", s->repeat_last_n);
    for (size_t i = 0; i < s->bias_count; i++) {
        if (!(s->biases[i].bias < INFINITY))
            return error_set(err, "logit_bias of token %u must be a number or -inf", s->biases[i].token);
    }
    return true;
}

static bool is_named(slice word, const char *name) {
    return word.size == strlen(name) && strncasecmp(word.data, name, word.size) == 0;
}

bool sampler_has_order(const char *names) {
    static const char *const ours[] = {"penalties", "top_k", "top_p", "min_p", "temperature"};
    static const char *const always_off[] = {"dry", "top_n_sigma", "typ_p", "xtc"};
    size_t found = 0;
    while (*names) {
        slice word = {names, strcspn(names, ";, ")};
        names += word.size;
        names += strspn(names, ";, ");
        bool is_skipped = !word.size;
        for (size_t i = 0; i < COUNT_OF(always_off); i++) is_skipped |= is_named(word, always_off[i]);
        if (is_skipped) continue;
        if (found == COUNT_OF(ours) || !is_named(word, ours[found])) return false;
        found++;
    }
    return found == COUNT_OF(ours);
}

/* This and read_integer leave `*out` alone when the key is absent. */
static bool read_real(const gguf *g, const char *name, float *out, error *err) {
    const gguf_value *v = gguf_find_key(g, name);
    double number = *out;
    if (v && !gguf_real(v, 0, &number)) return error_set(err, "%s is not a number", name);
    *out = (float)number;
    return true;
}

static bool read_integer(const gguf *g, const char *name, int32_t *out, error *err) {
    const gguf_value *v = gguf_find_key(g, name);
    int64_t number = *out;
    if (v && (!gguf_integer(v, 0, &number) || number < INT32_MIN || number > INT32_MAX))
        return error_set(err, "%s is not a 32-bit integer", name);
    *out = (int32_t)number;
    return true;
}

/* A file's sampling keys are only its publisher's advice, so an unsupported one does not stop the load. */
static void report_unsupported(const gguf *g) {
    static const char *const names[] = {KEY("mirostat"), KEY("xtc_probability")};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        double number;
        if (gguf_real(gguf_find_key(g, names[i]), 0, &number) && number != 0)
            log_line("the file's %s is not supported, and stays off", names[i]);
    }
}

bool sampler_defaults(sampler_settings *out, const gguf *g, error *err) {
    *out = (sampler_settings){.repeat_penalty = 1,
                              .repeat_last_n = 64,
                              .top_k = 40,
                              .top_p = 0.95f,
                              .min_p = 0.05f,
                              .temperature = 0.8f,
                              .seed = -1};
    if (!g) return true;
    report_unsupported(g);
    bool ok = read_integer(g, KEY("top_k"), &out->top_k, err) && read_real(g, KEY("top_p"), &out->top_p, err) &&
              read_real(g, KEY("min_p"), &out->min_p, err) && read_real(g, KEY("temp"), &out->temperature, err) &&
              read_integer(g, KEY("penalty_last_n"), &out->repeat_last_n, err) &&
              read_real(g, KEY("penalty_repeat"), &out->repeat_penalty, err);
    if (!ok) return false;
    if (!sampler_check(out, err)) return error_prefix(err, "general.sampling");
    return true;
}
