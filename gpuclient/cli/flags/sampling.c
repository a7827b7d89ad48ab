#include "cli/flags/sampling.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

static const struct {
    option which;
    size_t offset;
} real_fields[] = {
    {OPT_TEMPERATURE, offsetof(sampler_settings, temperature)},
    {OPT_TOP_P, offsetof(sampler_settings, top_p)},
    {OPT_MIN_P, offsetof(sampler_settings, min_p)},
    {OPT_REPEAT_PENALTY, offsetof(sampler_settings, repeat_penalty)},
    {OPT_PRESENCE_PENALTY, offsetof(sampler_settings, presence_penalty)},
    {OPT_FREQUENCY_PENALTY, offsetof(sampler_settings, frequency_penalty)},
};

static void apply_real(sampler_settings *settings, size_t field, const setting *options) {
    const setting *s = &options[real_fields[field].which];
    if (s->source) *(float *)((char *)settings + real_fields[field].offset) = (float)s->real;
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
        apply_real(&settings, i, options);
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

bool sampling_settings(sampler_settings *out, const session *s, error *err) {
    const setting *options = s->call->options, *given = &options[OPT_LOGIT_BIAS];
    if (!sampler_defaults(out, engine_file(s->engine), err)) return error_prefix(err, "%s", s->config.model_path);
    for (size_t i = 0; i < COUNT_OF(real_fields); i++) apply_real(out, i, options);
    out->top_k = (int32_t)option_or(&options[OPT_TOP_K], out->top_k);
    out->repeat_last_n = (int32_t)option_or(&options[OPT_REPEAT_LAST_N], out->repeat_last_n);
    out->seed = option_or(&options[OPT_SEED], out->seed);
    out->ignore_eos = options[OPT_IGNORE_EOS].integer;

    logit_bias *biases = alloc_array(given->text_count, sizeof *biases, err);
    for (uint32_t i = 0; biases && i < given->text_count; i++) parse_bias(given->texts[i], &biases[i]);
    out->biases = biases;
    out->bias_count = given->text_count;
    return biases != NULL;
}

bool picker_create(picker *p, const session *s, error *err) {
    sampler_settings settings;
    if (!sampling_settings(&settings, s, err)) return false;
    *p = (picker){sampler_create(&settings, NULL, s->plan->facts.vocabulary, s->plan->model.context, err)};
    free((void *)settings.biases);
    return p->sampler != NULL;
}

void picker_prepare(picker *p, engine *e, uint32_t row) {
    p->row = row;
    p->uses_candidates = sampler_adjust(p->sampler, engine_adjustments(e, row));
}

bool picker_pick(picker *p, engine *e, uint32_t *token, error *err) {
    if (!sampler_check_logits(engine_candidates(e, p->row), err)) return false;
    if (p->uses_candidates) {
        *token = sampler_pick(p->sampler, engine_candidates(e, p->row));
        return true;
    }
    const float *logits = engine_logits(e, p->row, err);
    if (logits) *token = sampler_pick_row(p->sampler, logits);
    return logits != NULL;
}
