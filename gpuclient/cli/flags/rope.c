#include "cli/flags/rope.h"

#include <math.h>

/* `unset` is llama-server's number for leaving the value to the file, or NAN where it has none. */
typedef struct {
    option which;
    double unset, least, most;
} real_range;

static const real_range ranges[] = {
    {OPT_ROPE_SCALE, NAN, 1e-6, 1e6},     {OPT_ROPE_RATE_SCALE, 0, 1e-6, 1e6}, {OPT_ROPE_BASE, 0, 2, 1e15},
    {OPT_YARN_KEPT_SHARE, -1, 0, 1},      {OPT_YARN_MAGNITUDE, -1, 1e-3, 1e3}, {OPT_YARN_FAST_TURNS, -1, 1e-6, 1e6},
    {OPT_YARN_SLOW_TURNS, -1, 1e-6, 1e6},
};

static float positive(const setting *s) {
    return (float)MAX(s->real, 0);
}

rope_settings rope_settings_of(const setting *options) {
    const setting *scaling = &options[OPT_ROPE_SCALING], *kept = &options[OPT_YARN_KEPT_SHARE];
    const setting *scale = &options[OPT_ROPE_SCALE], *inverse = &options[OPT_ROPE_RATE_SCALE];
    return (rope_settings){
        .scaling = scaling->source ? (rope_scaling)(ROPE_UNSCALED + scaling->integer) : ROPE_AS_IN_FILE,
        .factor = inverse->real > 0 && inverse->source > scale->source ? (float)(1 / inverse->real) : positive(scale),
        .base = positive(&options[OPT_ROPE_BASE]),
        .magnitude = positive(&options[OPT_YARN_MAGNITUDE]),
        .original_context = (uint32_t)options[OPT_YARN_CONTEXT].integer,
        .fast_turns = positive(&options[OPT_YARN_FAST_TURNS]),
        .slow_turns = positive(&options[OPT_YARN_SLOW_TURNS]),
        .has_kept_share = kept->source && kept->real >= 0,
        .kept_share = positive(kept),
    };
}

void rope_flags_check(const setting *options, buffer *complaints) {
    for (const real_range *range = ranges; range < ranges + COUNT_OF(ranges); range++) {
        const setting *s = &options[range->which];
        if (!s->source || s->real == range->unset || (s->real >= range->least && s->real <= range->most)) continue;
        flags_complain(complaints, s->name, "'%s' is not from %g to %g", s->text, range->least, range->most);
    }
    const setting *scale = &options[OPT_ROPE_SCALE], *inverse = &options[OPT_ROPE_RATE_SCALE];
    if (inverse->real > 0 && scale->source == inverse->source && fabs(scale->real * inverse->real - 1) > 1e-3) {
        flags_complain(complaints, inverse->name, "it is the inverse of %s, and the two disagree; give one",
                       scale->name);
    }
}
