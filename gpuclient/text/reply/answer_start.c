/* Reads the end of a prompt, to tell whether the answer starts inside a thought, may open one, or continues a text. */
#include "text/reply/format.h"

#include <string.h>

/* The end of the last `marker` that the template itself wrote from `from` on, or 0. */
static size_t find_last_marker(const jinja_output *prompt, size_t from, const char *marker) {
    size_t end = 0;
    size_t size = strlen(marker);
    for (size_t at = from; at < prompt->text.size; at++) {
        const char *found = memmem(prompt->text.data + at, prompt->text.size - at, marker, size);
        if (!found) break;
        at = (size_t)(found - prompt->text.data);
        if (!memchr(prompt->is_data.data + at, 1, size)) end = at + size;
    }
    return end;
}

answer_start format_read_prompt(const reply_format *f, const chat_prompt *prompt) {
    const dialect *d = &f->dialect;
    const jinja_output *text = &prompt->rendered;
    answer_start start = {.has_text = prompt->continued_bytes > 0};
    if (!d->thought_open || start.has_text) return start;

    size_t opened = find_last_marker(text, prompt->history_bytes, d->thought_open);
    size_t closed = find_last_marker(text, prompt->history_bytes, d->thought_close);
    start.is_in_thought = opened > closed;
    start.has_text = start.is_in_thought && memchr(text->is_data.data + opened, 1, text->text.size - opened);
    start.may_think = !opened && !closed && (!d->thought_switch || find_last_marker(text, 0, d->thought_switch));
    return start;
}
