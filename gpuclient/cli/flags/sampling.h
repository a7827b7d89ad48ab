/* From the sampling flags to tokens. */
#pragma once

#include "cli/flags/load.h"
#include "text/sampler/sampler.h"

void sampling_check(const setting *options, buffer *complaints);
/* Flags beat the file's settings. Release `out->biases` with free. */
bool sampling_settings(sampler_settings *out, const session *s, error *err);

/* One sequence's sampler, tied to a row of the engine's results. Release `sampler` with sampler_destroy. */
typedef struct {
    sampler *sampler;
    uint32_t row;
    bool uses_candidates;
} picker;

/* It needs no tokenizer, and so knows no end tokens. */
bool picker_create(picker *p, const session *s, error *err);
/* Comes before the prompt or step that is to leave its results in `row`. */
void picker_prepare(picker *p, engine *e, uint32_t row);
/* Comes after it. The caller tells the sampler which tokens the sequence takes. */
bool picker_pick(picker *p, engine *e, uint32_t *token, error *err);
