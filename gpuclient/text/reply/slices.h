/* Cutting and searching slices of text. Private to this module. */
#pragma once

#include "base/base.h"

slice slice_from(slice text, size_t at);
/* The bytes of white space that `text` starts with. */
size_t leading_space(slice text);
slice slice_trimmed(slice text);
/* Its data is never NULL. */
slice slice_of_buffer(const buffer *b);

/* These four are false for an empty second argument. */
bool slice_holds(slice text, slice part);
bool slice_holds_any(slice text, const char *bytes);
bool slice_starts_with(slice text, slice start);
bool slice_ends_with(slice text, slice end);
