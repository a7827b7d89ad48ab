/* Matches text byte by byte. Inside a character or an escape, the bytes so far stand for a range of characters, and a
 * byte is taken only if one of those leads on to an end.
 *
 *   state      the automaton's state
 *   offset     0 between characters; size << 4 | bytes to come, inside UTF-8; ESCAPE + the bytes of it so far
 *   progress   characters so far << 32 | the bits so far of this one */
#include "text/grammar/rules.h"

#include <ctype.h>
#include <string.h>

enum { ESCAPE = 0x100, UNIT_BYTES = 6 /* of \uXXXX */ };

static const automaton_state *state_at(const grammar *g, const rule *r, uint32_t number) {
    return &ITEMS(g->states, automaton_state)[r->first + number];
}

static uint32_t count_of(const matcher_frame *f) {
    return (uint32_t)(f->progress >> 32);
}

/* A transition on some character from `low` to `high`, after which the text can still end within r->most. Or NULL. */
static const transition *find_transition(const grammar *g, const rule *r, const matcher_frame *f, uint32_t low,
                                         uint32_t high) {
    const automaton_state *state = state_at(g, r, f->state);
    for (uint32_t i = 0; low <= high && i < state->count; i++) {
        const transition *t = &ITEMS(g->transitions, transition)[state->first + i];
        if (t->low > high) break;
        if (t->high >= low && (uint64_t)count_of(f) + 1 + state_at(g, r, t->target)->distance <= r->most) return t;
    }
    return NULL;
}

static bool take_character(const grammar *g, const rule *r, matcher_frame *f, uint32_t character) {
    const transition *t = find_transition(g, r, f, character, character);
    if (!t) return false;
    /* A count that no longer matters stays put, so that frames which only differ in it become equal. */
    uint64_t count = count_of(f) + (r->most != UNBOUNDED || count_of(f) < r->least);
    *f = (matcher_frame){.rule = f->rule, .state = (uint16_t)t->target, .offset = 0, .progress = count << 32};
    return true;
}

/* Stores the state of an unfinished character, and returns true. */
static bool hold(matcher_frame *f, uint32_t offset, uint32_t bits) {
    f->offset = (uint16_t)offset;
    f->progress = (uint64_t)count_of(f) << 32 | bits;
    return true;
}

static bool take_utf8(const grammar *g, const rule *r, matcher_frame *f, uint32_t size, uint32_t left, uint32_t bits) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (!left) return take_character(g, r, f, bits);
    uint32_t low = bits << 6 * left;
    uint32_t high = low + (1u << 6 * left) - 1;
    return find_transition(g, r, f, MAX(low, least[size]), high) && hold(f, size << 4 | left, bits);
}

static uint32_t pair_of(uint32_t high, uint32_t low) {
    return 0x10000 + ((high - FIRST_SURROGATE) << 10) + (low - FIRST_LOW_SURROGATE);
}

/* `bits` are the hex digits of one or two \u escapes, of which `size` bytes have come. */
static bool take_unit(const grammar *g, const rule *r, matcher_frame *f, uint32_t size, uint32_t bits) {
    bool is_second = size > UNIT_BYTES;
    uint32_t missing = 4 * MIN((is_second ? 2 : 1) * UNIT_BYTES - size, 4);
    uint32_t low = bits << missing;
    uint32_t high = low + (1u << missing) - 1;
    if (is_second) {
        uint32_t first = low >> 16;
        low = MAX(low & 0xffff, FIRST_LOW_SURROGATE);
        high = MIN(high & 0xffff, LAST_SURROGATE);
        if (low > high) return false;
        if (!missing) return take_character(g, r, f, pair_of(first, low));
        return find_transition(g, r, f, pair_of(first, low), pair_of(first, high)) && hold(f, ESCAPE + size, bits);
    }
    uint32_t first = MAX(low, FIRST_SURROGATE);
    uint32_t last = MIN(high, FIRST_LOW_SURROGATE - 1);
    if (first <= last && find_transition(g, r, f, pair_of(first, FIRST_LOW_SURROGATE), pair_of(last, LAST_SURROGATE)))
        return hold(f, ESCAPE + size, bits);
    return missing ? find_transition(g, r, f, low, high) && hold(f, ESCAPE + size, bits)
                   : take_character(g, r, f, bits);
}

static bool take_escape(const grammar *g, const rule *r, matcher_frame *f, uint8_t byte) {
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    uint32_t before = f->offset - ESCAPE;
    uint32_t bits = (uint32_t)f->progress;
    const char *name = before == 1 ? memchr(names, byte, sizeof names - 1) : NULL;
    if (name) return take_character(g, r, f, (uint8_t)meanings[name - names]);
    if (before % UNIT_BYTES < 2) {
        uint8_t expected = before % UNIT_BYTES == 0 ? '\\' : 'u';
        return byte == expected && take_unit(g, r, f, before + 1, bits);
    }
    if (!isxdigit(byte)) return false;
    uint32_t digit = (uint32_t)(isdigit(byte) ? byte - '0' : tolower(byte) - 'a' + 10);
    return take_unit(g, r, f, before + 1, bits << 4 | digit);
}

bool text_step(const grammar *g, const rule *r, matcher_frame *f, uint8_t byte) {
    if (f->offset >= ESCAPE) return take_escape(g, r, f, byte);
    if (f->offset) {
        uint32_t bits = (uint32_t)f->progress << 6 | (byte & 0x3f);
        return byte >> 6 == 2 && take_utf8(g, r, f, f->offset >> 4, (f->offset & 15) - 1, bits);
    }
    if (byte >= 0x80) {
        uint32_t size = byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : 2;
        return byte >= 0xc0 && byte < 0xf8 && take_utf8(g, r, f, size, size - 1, byte & (0x7f >> size));
    }
    if (r->has_escapes && byte == '\\') return find_transition(g, r, f, 0, LAST_CHARACTER) && hold(f, ESCAPE + 1, 0);
    if (r->has_escapes && (byte < ' ' || byte == '"')) return false;
    return take_character(g, r, f, byte);
}

bool text_may_end(const grammar *g, const rule *r, const matcher_frame *f) {
    return !f->offset && count_of(f) >= r->least && state_at(g, r, f->state)->distance == 0;
}

uint32_t text_plain_room(const grammar *g, const rule *r, const matcher_frame *f) {
    const automaton_state *state = state_at(g, r, f->state);
    uint32_t left = r->most - count_of(f);
    return f->offset || left < state->farthest ? 0 : MIN(state->plain_room, left - state->farthest);
}
