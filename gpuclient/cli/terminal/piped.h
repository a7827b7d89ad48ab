/* Standard input as more text for a prompt that a flag gave. */
#pragma once

#include "base/base.h"

/* Appends it after a blank line, unless it is a terminal, an idle pipe, or the file at `prompt_path`, which may be
 * NULL. */
bool piped_append(buffer *text, const char *prompt_path, error *err);
/* Fails if a pipe that piped_append took for idle has sent something since. */
bool piped_check_late_text(error *err);
