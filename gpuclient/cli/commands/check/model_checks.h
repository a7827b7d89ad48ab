/* The part of `expert check` that needs a model. */
#pragma once

#include "cli/commands/check/report.h"

/* Reads every tensor, and names those that hold a NaN or an infinity. `cpu` does the arithmetic. */
bool check_tensors(const gguf *file, backend *cpu, error *detail);

/* Loads the model several times, and compares its logits. No other back end may hold the card meanwhile. */
void check_logits(check_report *report, const gguf *file, engine_config config, bool has_card);
