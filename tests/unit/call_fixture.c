#include "unit/call_fixture.h"

static void take_events(parser *p, reply_finish finish, transcript *t) {
    reply_token output = {.finish = finish};
    CHECK(!p->failed && !events_failed(&p->queue));
    events_publish(&p->queue, &output);
    if (output.event_count || finish) transcript_add(t, &output);
    events_clear(&p->queue);
}

transcript hear(hearing h, slice text) {
    parser p = {
        .dialect = h.dialect, .tools = json_incref(h.tools), .is_constrained = h.is_forced, .state = read_content};
    if (h.dialect->has_channels) p.state = read_header;
    p.queue.holds_space = true;
    transcript t = {0};
    while (text.size) {
        size_t size = h.token_bytes ? MIN(h.token_bytes, text.size) : text.size;
        parser_write(&p, (slice){.data = text.data, .size = size});
        take_events(&p, FINISH_NONE, &t);
        text = slice_from(text, size);
    }
    parser_end(&p, !h.is_cut);
    take_events(&p, h.is_cut ? FINISH_LENGTH : p.queue.call_count ? FINISH_TOOL_CALLS : FINISH_EOS, &t);
    parser_free(&p);
    return t;
}

transcript hear_both_ways(hearing h, slice text) {
    transcript streamed = hear(h, text);
    h.token_bytes = 0;
    transcript whole = hear(h, text);
    if (!json_equal(streamed.events, whole.events))
        FAIL("streamed: %s\nwhole: %s", streamed.shown.data, whole.shown.data);
    transcript_free(&streamed);
    return whole;
}

char event_kind(const transcript *t, size_t i) {
    return *json_string_value(json_array_get(json_array_get(t->events, i), 0));
}

slice event_text(const transcript *t, size_t i) {
    const json_t *text = json_array_get(json_array_get(t->events, i), 1);
    return (slice){.data = json_string_value(text), .size = json_string_length(text)};
}
