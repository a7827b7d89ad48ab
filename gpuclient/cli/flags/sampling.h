/* The sampling flags. */
#pragma once

#include "cli/flags/options.h"
#include "scheduler/served_model.h"

void sampling_check(const setting *options, buffer *complaints);
/* Release `out->biases` with free. */
bool sampling_overrides_of(sampling_overrides *out, const setting *options, error *err);
