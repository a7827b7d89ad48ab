/* Reads messages at a terminal, with editing and history. Open it before any other thread starts: it sets the locale.
 */
#pragma once

#include "base/base.h"

typedef struct editor editor;

editor *editor_open(error *err);
void editor_close(editor *e);

/* Appends one message, which may have several lines. False at the end of input. */
bool editor_read(editor *e, buffer *message);
