/* The parser's states outside a call: the thought, the content, and the markers between them. */
#include "text/reply/parser.h"

#include <string.h>

enum { MOST_OWN_MARKERS = 2, MOST_MARKERS = MOST_OPENERS + MOST_OWN_MARKERS + MOST_STRAY_MARKERS };

bool parser_is_stray(const parser *p, const char *marker) {
    for (size_t i = 0; p->dialect->stray_markers[i]; i++) {
        if (strcmp(p->dialect->stray_markers[i], marker) == 0) return true;
    }
    return false;
}

typedef struct {
    size_t at;         /* the offset of a full or partial match, or else the end */
    const char *found; /* the marker, once it is whole */
    bool may_open_call;
} next_marker;

/* Looks for the start of a call, for two markers of the state's own, which may be NULL, and for strays. */
static next_marker find_next_marker(const parser *p, const char *first, const char *second) {
    const char *markers[MOST_MARKERS] = {[MOST_OPENERS] = first, [MOST_OPENERS + 1] = second};
    if (p->tools) call_list_openers(&p->dialect->calls, markers);
    memcpy(markers + MOST_OPENERS + MOST_OWN_MARKERS, p->dialect->stray_markers, sizeof p->dialect->stray_markers);
    next_marker next = {0};
    next.at = parser_find(p, p->rest, markers, MOST_MARKERS, &next.found);
    for (size_t i = 0; next.found && i < MOST_OPENERS; i++) next.may_open_call |= next.found == markers[i];
    return next;
}

bool read_verbatim(parser *p) {
    events_content(&p->queue, parser_take(p, p->rest.size));
    return false;
}

bool read_content(parser *p) {
    const dialect *d = p->dialect;
    if (d->has_channels) return parser_enter(p, read_channel_content);
    /* Under a schema only the answer's start can be a call, and markers inside a value are its text. */
    if (p->has_schema) return parser_enter(p, p->tools ? read_call : read_verbatim);
    const char *thought_open = d->thinks_anywhere ? d->thought_open : NULL;
    const char *content_close = p->is_content_open ? d->content_close : NULL;
    next_marker next = find_next_marker(p, thought_open, content_close);
    parser_take_content(p, next.at);
    if (!next.found) return false;
    if (next.may_open_call) return parser_enter(p, read_call);
    if (next.found == thought_open || next.found == content_close) {
        parser_take_markup(p, strlen(next.found));
    } else {
        parser_take(p, strlen(next.found));
    }
    return parser_enter(p, next.found == thought_open ? read_thought : read_content);
}

/* Drops the blank lines after a thought, but keeps the indentation of the content's first line. */
static bool read_after_thought(parser *p) {
    size_t space = leading_space(p->rest);
    marker_match open = parser_match(p, slice_from(p->rest, space), p->dialect->content_open);
    if ((space == p->rest.size && !p->is_last) || open.kind == PARTIAL_MATCH) return false;
    p->is_content_open = open.kind == FULL_MATCH;
    const char *newline = memrchr(p->rest.data, '\n', space);
    if (p->is_content_open) {
        parser_take_markup(p, space + open.size);
    } else if (newline) {
        parser_take_markup(p, (size_t)(newline + 1 - p->rest.data));
    }
    return parser_enter(p, read_content);
}

bool read_start(parser *p) {
    size_t space = leading_space(p->rest);
    marker_match open = parser_match(p, slice_from(p->rest, space), p->dialect->thought_open);
    marker_match close = parser_match(p, slice_from(p->rest, space), p->dialect->thought_close);
    if (open.kind == PARTIAL_MATCH || close.kind == PARTIAL_MATCH) return false;
    if (open.kind == NO_MATCH && close.kind == NO_MATCH) return parser_enter(p, read_content);
    parser_take_markup(p, space + open.size + close.size);
    return parser_enter(p, open.kind == FULL_MATCH ? read_thought : read_after_thought);
}

bool read_thought(parser *p) {
    const char *close = p->dialect->thought_close;
    next_marker next = find_next_marker(p, close, NULL);
    parser_take_thought(p, next.at);
    if (!next.found) return false;
    size_t size = marker_text(next.found).size;
    if (next.found == close) {
        parser_take_markup(p, size);
        events_end_reasoning(&p->queue);
        return parser_enter(p, read_after_thought);
    }
    match_kind calls = next.may_open_call ? parser_match_last_calls(p) : NO_MATCH;
    if (calls == PARTIAL_MATCH) return false;
    if (calls == FULL_MATCH) return parser_enter(p, read_call);
    if (parser_is_stray(p, next.found)) {
        parser_take(p, size);
    } else {
        parser_take_thought(p, size);
    }
    return true;
}
