#include "text/reply/slices.h"

#include <ctype.h>
#include <string.h>

slice slice_from(slice text, size_t at) {
    return (slice){.data = text.data + at, .size = text.size - at};
}

size_t leading_space(slice text) {
    size_t size = 0;
    while (size < text.size && isspace((uint8_t)text.data[size])) size++;
    return size;
}

slice slice_trimmed(slice text) {
    text = slice_from(text, leading_space(text));
    while (text.size && isspace((uint8_t)text.data[text.size - 1])) text.size--;
    return text;
}

slice slice_of_buffer(const buffer *b) {
    return (slice){.data = b->data ? b->data : "", .size = b->size};
}

bool slice_holds(slice text, slice part) {
    return part.size && memmem(text.data, text.size, part.data, part.size);
}

bool slice_holds_any(slice text, const char *bytes) {
    for (; *bytes; bytes++) {
        if (memchr(text.data, *bytes, text.size)) return true;
    }
    return false;
}

bool slice_starts_with(slice text, slice start) {
    return start.size && start.size <= text.size && memcmp(text.data, start.data, start.size) == 0;
}

bool slice_ends_with(slice text, slice end) {
    return end.size && end.size <= text.size && memcmp(text.data + text.size - end.size, end.data, end.size) == 0;
}
