#include "cli/flags/sampling.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

static const struct {
    option which;
    size_t offset;
} real_fields[] = {
    {OPT_TEMPERATURE, offsetof(sampling_overrides, temperature)},
    {OPT_TOP_P, offsetof(sampling_overrides, top_p)},
    {OPT_MIN_P, offsetof(sampling_overrides, min_p)},
    {OPT_REPEAT_PENALTY, offsetof(sampling_overrides, repeat_penalty)},
    {OPT_PRESENCE_PENALTY, offsetof(sampling_overrides, presence_penalty)},
    {OPT_FREQUENCY_PENALTY, offsetof(sampling_overrides, frequency_penalty)},
};

static void read_real(sampling_overrides *overrides, size_t field, const setting *options) {
    const setting *s = &options[real_fields[field].which];
    sampling_override *to = (sampling_override *)((char *)overrides + real_fields[field].offset);
    *to = (sampling_override){.is_set = s->source != FROM_AUTOMATIC, .value = s->real};
}

static sampling_override count_of(const setting *s) {
    return (sampling_override){.is_set = s->source != FROM_AUTOMATIC, .value = (double)s->integer};
}

/* "15043+1", "15043-0.5", "15043-inf" */
static bool parse_bias(const char *text, logit_bias *out) {
    char *sign, *end;
    unsigned long long token = strtoull(text, &sign, 10);
    *out = (logit_bias){(uint32_t)token, strtof(sign, &end)};
    return isdigit((unsigned char)*text) && token < UINT32_MAX && (*sign == '+' || *sign == '-') && !*end &&
           out->bias < INFINITY;
}

void sampling_check(const setting *options, buffer *complaints) {
    for (size_t i = 0; i < COUNT_OF(real_fields); i++) {
        error err;
        sampler_settings settings;
        sampler_defaults(&settings, NULL, &err);
        sampling_overrides alone = {0};
        read_real(&alone, i, options);
        sampling_overrides_apply(&alone, &settings);
        if (!sampler_check(&settings, &err))
            flags_complain(complaints, options[real_fields[i].which].name, "%s", err.message);
    }
    const setting *biases = &options[OPT_LOGIT_BIAS], *chain = &options[OPT_SAMPLERS];
    for (uint32_t i = 0; i < biases->text_count; i++) {
        if (parse_bias(biases->texts[i], &(logit_bias){0})) continue;
        flags_complain(complaints, biases->name, "'%s' is not an id and a bias, such as 15043+1 or 15043-inf",
                       biases->texts[i]);
    }
    if (chain->source && !sampler_has_order(chain->text)) {
        flags_complain(complaints, chain->name, "not supported: the order is " SAMPLER_ORDER);
    }
}

bool sampling_overrides_of(sampling_overrides *out, const setting *options, error *err) {
    const setting *given = &options[OPT_LOGIT_BIAS];
    logit_bias *biases = alloc_array(given->text_count, sizeof *biases, err);
    if (!biases) return false;
    for (uint32_t i = 0; i < given->text_count; i++) parse_bias(given->texts[i], &biases[i]);
    *out = (sampling_overrides){
        .top_k = count_of(&options[OPT_TOP_K]),
        .repeat_last_n = count_of(&options[OPT_REPEAT_LAST_N]),
        .has_seed = options[OPT_SEED].source != FROM_AUTOMATIC,
        .seed = options[OPT_SEED].integer,
        .ignore_eos = options[OPT_IGNORE_EOS].integer,
        .biases = biases,
        .bias_count = given->text_count,
    };
    for (size_t i = 0; i < COUNT_OF(real_fields); i++) read_real(out, i, options);
    return true;
}
