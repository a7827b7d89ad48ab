/* Runs the states over the pending text, and finds markers in it. */
#include "text/reply/parser.h"

#include <ctype.h>
#include <string.h>

static void run(parser *p) {
    p->rest = (slice){p->pending.data, p->pending.size};
    while (p->rest.size && !p->queue.is_closed) {
        if (!p->state(p)) break;
    }
    if (p->rest.size) memmove(p->pending.data, p->rest.data, p->rest.size);
    p->pending.size = p->rest.size;
}

void parser_write(parser *p, slice bytes) {
    utf8_stream_write(&p->characters, bytes, &p->pending);
    run(p);
}

void parser_end(parser *p, bool ends_turn) {
    utf8_stream_flush(&p->characters, &p->pending);
    p->is_last = true;
    p->ends_turn = ends_turn;
    run(p);
    events_flush(&p->queue);
}

void parser_free(parser *p) {
    json_decref(p->tools);
    events_free(&p->queue);
    buffer_free(&p->pending);
}

slice parser_take(parser *p, size_t size) {
    slice taken = {p->rest.data, size};
    p->rest = slice_from(p->rest, size);
    return taken;
}

void parser_take_content(parser *p, size_t size) {
    slice text = parser_take(p, size);
    for (size_t i = 0; i < size; i++) p->is_in_code ^= text.data[i] == '`';
    if (size) p->is_in_word = isalnum((uint8_t)text.data[size - 1]);
    events_content(&p->queue, text);
}

void parser_take_markup(parser *p, size_t size) {
    slice text = parser_take(p, size);
    if (p->leaves_thinking_in_content) events_content(&p->queue, text);
}

void parser_take_thought(parser *p, size_t size) {
    slice text = parser_take(p, size);
    if (p->leaves_thinking_in_content) {
        events_content(&p->queue, text);
    } else {
        events_reasoning(&p->queue, text);
    }
}

bool parser_is_in_thought(const parser *p) {
    return p->state == read_thought || p->state == read_channel_thought;
}

bool parser_enter(parser *p, parser_state *state) {
    p->state = state;
    return true;
}

marker_match parser_match(const parser *p, slice text, const char *marker) {
    slice wanted = marker_text(marker);
    if (!wanted.size || memcmp(text.data, wanted.data, MIN(text.size, wanted.size)) != 0)
        return (marker_match){.kind = NO_MATCH};
    if (text.size >= wanted.size) return (marker_match){.kind = FULL_MATCH, .size = wanted.size};
    return (marker_match){.kind = p->is_last ? NO_MATCH : PARTIAL_MATCH};
}

size_t parser_find(const parser *p, slice text, const char *const *markers, size_t count, const char **found) {
    *found = NULL;
    for (size_t at = 0; at < text.size; at++) {
        for (size_t i = 0; i < count; i++) {
            match_kind seen = parser_match(p, slice_from(text, at), markers[i]).kind;
            if (seen == FULL_MATCH) *found = markers[i];
            if (seen != NO_MATCH) return at;
        }
    }
    return text.size;
}
