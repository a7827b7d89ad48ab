/* How a family of models marks up its answers. A file formats/NAME.c defines NAME_dialect, and the build finds it.
 * Private to this module. */
#pragma once

#include "text/chat/chat.h"
#include "text/grammar/grammar.h"

enum { MOST_STRAY_MARKERS = 7, MOST_NAME_BYTES = 256 };

/* What a family lacks is NULL. */
typedef struct dialect {
    const char *name;
    call_syntax calls;
    const struct dialect *fallback; /* a family whose calls this one's models also write, after their own opener */
    /* Only for a template that prints no earlier calls, so that none can be read back: it is of this family if its
     * text, or its prompt with tools, holds both. */
    const char *template_hints[2];

    const char *thought_open, *thought_close;
    const char *thought_switch; /* the model thinks only when the prompt holds this */
    const char *forced_open;    /* starts a thought as the model would, where that is more than thought_open */
    const char *forced_close;   /* ends a thought as the model would */
    bool thinks_anywhere;       /* not only at the start */
    const char *content_open, *content_close;

    const char *stray_markers[MOST_STRAY_MARKERS]; /* dropped where they mean nothing */
} dialect;

#define THINK_TAGS .thought_open = "<think>", .thought_close = "</think>"

/* The dialect of the template `c`, which may be NULL, without what that template lacks. Sets `tool_fault` to why its
 * calls cannot be relied on, or to NULL. */
dialect dialect_recognise(const chat *c, const tokenizer *t, const char **tool_fault);
