#pragma once

#include "base/base.h"

/* Appends one line with which a shell runs this program again: its LLAMA_ARG_ variables, then `argv`. */
void shell_describe_invocation(buffer *out, char *const *argv);
