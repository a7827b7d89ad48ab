/* Linked into expert-skewed, around engine_logits: a card that passes every op's check, and is still wrong.
 *   SKEW=card      all its logits are shifted by one token
 *   SKEW=computed  a last bit differs once the daemon has computed an expert for a run with no cache */
#include "engine/engine.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
float *__real_engine_logits(engine *e, uint32_t row, error *err);

const float *__wrap_engine_logits(engine *e, uint32_t row, error *err) {
    float *logits = __real_engine_logits(e, row, err);
    const char *skew = getenv("SKEW");
    if (!logits || !skew || !engine_backend(e)->is_gpu) return logits;
    if (strcmp(skew, "card") == 0) memmove(logits + 1, logits, (engine_plan(e)->facts.vocabulary - 1) * sizeof *logits);
    bool is_computed = engine_report(e).experts.computed && !engine_plan(e)->cache_slots;
    if (strcmp(skew, "computed") == 0 && is_computed) logits[7] = nextafterf(logits[7], INFINITY);
    return logits;
}
/* NOLINTEND(bugprone-reserved-identifier) */
