/* How a family of models marks up its answers. A file formats/NAME.c defines NAME_dialect, and the build finds it.
 * Private to this module. */
#pragma once

#include "text/chat/chat.h"
#include "text/grammar/grammar.h"

enum { MOST_STRAY_MARKERS = 7, MOST_NAME_BYTES = 256, MOST_HEADER_BYTES = 512 };

/* What a family lacks is NULL. */
typedef struct dialect {
    const char *name;
    bool has_channels; /* a turn is a series of Harmony's messages */
    call_syntax calls;
    const struct dialect *fallback; /* a family whose syntax these models also slip into, after their own opener */
    /* Only for a template that prints no earlier calls, so that none can be read back. Such a template is of this
     * family if its source, or its prompt with tools, holds both of these strings. */
    const char *template_hints[2];

    const char *thought_open, *thought_close;
    const char *thought_switch; /* the model thinks only when the prompt holds this */
    const char *forced_open;    /* how a constrained answer starts a thought, where that is not just thought_open */
    const char *forced_close;   /* what is forced when the reasoning budget is spent */
    const char *forced_answer;  /* may follow forced_close, where the model could go on to another thought */
    bool thinks_anywhere;       /* a thought may open after content too */
    const char *content_open, *content_close; /* around the content that follows a thought */

    const char *stray_markers[MOST_STRAY_MARKERS]; /* markers that are dropped from the text where they mean nothing */
} dialect;

/* One for each file in formats/. */
extern const dialect *const dialects[];
extern const size_t dialect_count;

#define THINK_TAGS .thought_open = "<think>", .thought_close = "</think>"

/* The dialect of the template `c`, which may be NULL. Thinking tags that the template never mentions are left out. Sets
 * `tool_fault` to why the model's calls cannot be relied on, or to NULL. */
dialect dialect_recognise(const chat *c, const tokenizer *t, const char **tool_fault);
