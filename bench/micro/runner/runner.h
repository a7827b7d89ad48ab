/* One sequence of a model on the CPU, taken in runs of the caller's own tokens. */
#pragma once

#include "engine/engine.h"

/* `thread_count` may be 0, for one a core. Close it with engine_close. */
engine *runner_open(const char *path, uint32_t thread_count, uint32_t context, uint32_t run_tokens, error *err);
/* Starts the sequence afresh. Row 0 then has the last token's logits. */
bool runner_prefill(engine *e, const uint32_t *tokens, uint32_t count, error *err);
/* One step, whose tokens all stay. */
bool runner_step(engine *e, const uint32_t *tokens, uint32_t count, error *err);
