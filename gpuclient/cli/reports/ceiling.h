/* How fast a plan could decode at best, on a machine whose bandwidths the user states. Nothing is measured. */
#pragma once

#include "cli/flags/load.h"
#include "cli/terminal/output.h"

/* JSON's null when no given bandwidth bounds a token, and NULL when out of memory. */
json_t *ceiling_json(const setting *options, const plan *p);
void ceiling_print(const json_t *ceiling, FILE *out);
