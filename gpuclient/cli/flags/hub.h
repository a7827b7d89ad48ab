/* From -hf to a file, before any command runs. */
#pragma once

#include "cli/flags/options.h"

/* Whether the model is yet to come from the Hub. */
static inline bool wants_hub(const setting *options) {
    return options[OPT_HUB_MODEL].source > options[OPT_MODEL].source;
}

void hub_flags_check(const setting *options, buffer *complaints);
/* Downloads what the cache lacks, and sets -m to the cached file. Returns that file's path, to be freed. */
char *hub_flags_resolve(uint32_t command_bit, setting *options, error *err);
