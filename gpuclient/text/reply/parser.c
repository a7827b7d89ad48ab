/* Runs the states over the pending text, and finds marks in it. */
#include "text/reply/parser.h"

#include <ctype.h>
#include <string.h>

static void run(parser *p) {
    p->rest = (slice){p->pending.data, p->pending.size};
    while (p->rest.size && !p->queue.is_closed && p->state(p)) continue;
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

bool parser_go(parser *p, parser_state *state) {
    p->state = state;
    return true;
}

sighting parser_look(const parser *p, slice text, const char *mark) {
    slice wanted = mark_text(mark);
    if (!wanted.size || memcmp(text.data, wanted.data, MIN(text.size, wanted.size)) != 0)
        return (sighting){.sight = ABSENT};
    if (text.size >= wanted.size) return (sighting){.sight = PRESENT, .size = wanted.size};
    return (sighting){.sight = p->is_last ? ABSENT : UNSETTLED};
}

size_t parser_find(const parser *p, slice text, const char *const *marks, size_t count, const char **found) {
    *found = NULL;
    for (size_t at = 0; at < text.size; at++) {
        for (size_t i = 0; i < count; i++) {
            sight seen = parser_look(p, slice_from(text, at), marks[i]).sight;
            if (seen == PRESENT) *found = marks[i];
            if (seen != ABSENT) return at;
        }
    }
    return text.size;
}
