/* Turns a flag's text into its value. Private to this module. */
#pragma once

#include "flags/flags.h"

/* Reads `out->text`. An error says what was expected. */
bool flag_parse_value(const flag *f, setting *out, error *err);
/* 1 for on, 0 for off, -1 for any other word. */
int parse_on_off(const char *text);
