/* The parser's states that hold text back while it may be a call. Nothing of a call comes out before all of it has been
 * read, since a stream cannot take back half a call that then turns out to be broken or cut off. */
#include "text/reply/parser.h"

#include <ctype.h>
#include <string.h>

/* Held text is read again each time it has grown by 1 / RETRY_DIVISOR, so a long call costs linear time. */
enum { RETRY_DIVISOR = 64 };

static bool is_worth_reading(const parser *p) {
    return p->is_last || p->rest.size >= p->retry_bytes;
}

static void wait_for_more(parser *p) {
    p->retry_bytes = p->rest.size + p->rest.size / RETRY_DIVISOR;
}

static call read_at(parser *p, slice text, call_predecessor follows) {
    call c = call_read(&(call_text){.dialect = p->dialect,
                                    .tools = p->tools,
                                    .text = text,
                                    .follows = follows,
                                    .ends_turn = p->ends_turn,
                                    .is_constrained = p->is_constrained && p->state == read_call});
    p->failed |= c.failed;
    return c;
}

/* White space, or a closing marker that no call took. */
static marker_match match_padding(const parser *p, slice text) {
    if (leading_space(text)) return (marker_match){.kind = FULL_MATCH, .size = leading_space(text)};
    marker_match close = parser_match(p, text, p->dialect->calls.call_close);
    return close.kind == NO_MATCH ? parser_match(p, text, p->dialect->calls.group_close) : close;
}

static bool read_after_call(parser *p) {
    marker_match padding = match_padding(p, p->rest);
    parser_take(p, padding.size);
    if (padding.kind != NO_MATCH) return padding.kind == FULL_MATCH;
    return parser_enter(p, p->follows == FOLLOWS_NO_CALL ? read_content : read_call);
}

/* The rest of a call that cannot be read is content, markers and all. A call that it quotes must not be run. */
bool read_broken_call(parser *p) {
    const call_syntax *s = &p->dialect->calls;
    const char *found;
    const char *close = s->call_close ? s->call_close : s->group_close;
    if (p->dialect->has_channels) close = p->dialect->thought_close;
    size_t size = parser_find(p, p->rest, &close, 1, &found);
    parser_take_content(p, size + marker_text(found).size);
    if (!found) return false;
    return parser_enter(p, read_content);
}

/* The opening marker that starts `rest`, or NULL for a call that has none. */
static const char *find_opener(const parser *p) {
    const char *openers[MOST_OPENERS];
    call_list_openers(&p->dialect->calls, openers);
    for (size_t i = 0; i + 1 < MOST_OPENERS; i++) {
        if (parser_match(p, p->rest, openers[i]).kind == FULL_MATCH) return openers[i];
    }
    return NULL;
}

/* Passes on a marker that starts no call as content, or drops it if it is a stray. */
static bool take_mention(parser *p) {
    const char *opener = find_opener(p);
    if (opener && parser_is_stray(p, opener)) {
        parser_take(p, marker_text(opener).size);
    } else {
        parser_take_content(p, MAX(marker_text(opener).size, 1));
    }
    return parser_enter(p, read_content);
}

/* For text that began like a call and is none. */
static bool take_no_call(parser *p, const call *c) {
    p->follows = FOLLOWS_NO_CALL;
    if (c->reached_end && !p->ends_turn && (c->is_opened || c->size)) {
        p->has_cut_call = true;
        return parser_enter(p, read_verbatim);
    }
    if (p->has_schema) return parser_enter(p, read_verbatim);
    if (!c->size) return take_mention(p);
    parser_take_content(p, c->size);
    return parser_enter(p, c->is_opened ? read_broken_call : read_content);
}

/* Text that only looks like a call, with no opening marker, is an example when it stands in code or inside a word. */
static bool is_example(const parser *p) {
    bool continues_word = p->is_in_word && isalnum((uint8_t)*p->rest.data);
    return p->follows == FOLLOWS_NO_CALL && !p->has_schema && !find_opener(p) && (p->is_in_code || continues_word);
}

bool read_call(parser *p) {
    if (is_example(p)) return take_mention(p);
    if (!is_worth_reading(p)) return false;
    call c = read_at(p, p->rest, p->follows);
    const call_syntax *s = &p->dialect->calls;
    /* Under a schema the grammar writes every call with its opening marker. JSON without one is the value. */
    if (p->has_schema && !c.is_opened && (s->group_open || s->call_open)) c.is_call = false;

    bool is_settled = (p->is_last || !c.reached_end) && !c.failed;
    p->retry_bytes = 0;
    if (!is_settled) {
        wait_for_more(p);
    } else if (c.is_call) {
        events_call(&p->queue, (slice){.data = c.name.data, .size = c.name.size},
                    (slice){.data = c.arguments.data, .size = c.arguments.size});
        parser_take(p, c.size);
        p->follows = c.next_follows;
        p->is_in_word = p->is_in_code = false;
        parser_enter(p, read_after_call);
    } else {
        take_no_call(p, &c);
    }
    call_free(&c);
    return is_settled;
}

static slice skip_padding(const parser *p, slice text) {
    for (;;) {
        size_t size = match_padding(p, text).size;
        if (!size) return text;
        text = slice_from(text, size);
    }
}

static match_kind read_to_end_of_turn(parser *p) {
    call_predecessor follows = FOLLOWS_NO_CALL;
    for (slice text = p->rest; text.size;) {
        call c = read_at(p, text, follows);
        call_free(&c);
        if (c.reached_end && !p->is_last) return PARTIAL_MATCH;
        if (!c.is_call) return NO_MATCH;
        follows = c.next_follows;
        text = skip_padding(p, slice_from(text, c.size));
        if (text.size && match_padding(p, text).kind == PARTIAL_MATCH) return PARTIAL_MATCH;
    }
    if (!p->is_last) return PARTIAL_MATCH;
    return p->ends_turn ? FULL_MATCH : NO_MATCH;
}

match_kind parser_match_last_calls(parser *p) {
    const char *close = p->dialect->thought_close;
    bool thought_ends = memmem(p->rest.data, p->rest.size, close, strlen(close)) != NULL;
    if (!thought_ends && !is_worth_reading(p)) return PARTIAL_MATCH;
    match_kind calls = thought_ends ? NO_MATCH : read_to_end_of_turn(p);
    p->retry_bytes = 0;
    if (calls == PARTIAL_MATCH) wait_for_more(p);
    return calls;
}
