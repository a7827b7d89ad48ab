/* Runs a grammar on bytes. A matcher holds a stack for each way to read the text, one after another: a header frame
 * whose `rule` is the stack's depth, then its frames, bottom first. A stack is stored as it was when it took its last
 * byte, and its rules are expanded only when the next byte comes. No rule is entered unless its least_frames fit, so
 * every stack can be finished.
 *
 * In a frame of a table or of members, `offset` bytes of entry number `state` have come. Between members `offset` is 0
 * and `state` is BEFORE_FIRST, AFTER_MEMBER or AFTER_SEPARATOR. A repeat counts its items in `progress`. */
#include "text/grammar/rules.h"

#include <string.h>

enum { BEFORE_FIRST, AFTER_MEMBER, AFTER_SEPARATOR };
enum { NO_BYTE = -1 }; /* fed to learn whether the text may end */

typedef struct {
    const grammar *g;
    const rule *rules;
    int byte;
    matcher *out;
    bool may_end;
    matcher_frame stack[GRAMMAR_MOST_DEPTH];
} walk;

static void feed(walk *w, uint32_t depth);

/* Adds the first `depth` frames to the output, as a stack that took the byte, unless an equal one is there. */
static void keep(walk *w, uint32_t depth) {
    matcher *m = w->out;
    size_t bytes = depth * sizeof *w->stack;
    for (uint32_t at = 0; at < m->used; at += 1 + m->frames[at].rule) {
        if (m->frames[at].rule == depth && memcmp(&m->frames[at + 1], w->stack, bytes) == 0) return;
    }
    if (m->used + 1 + depth > MATCHER_FRAMES) return;
    m->frames[m->used] = (matcher_frame){.rule = depth};
    memcpy(&m->frames[m->used + 1], w->stack, bytes);
    m->used += 1 + depth;
}

static bool fits(const walk *w, uint32_t depth, rule_id id) {
    return w->rules[id].least_frames <= GRAMMAR_MOST_DEPTH - depth;
}

/* Feeds the byte to rule `id`, on top of `depth` frames. */
static void enter(walk *w, uint32_t depth, rule_id id) {
    if (!fits(w, depth, id)) return;
    w->stack[depth] = (matcher_frame){.rule = id};
    feed(w, depth + 1);
}

static const entry *entry_at(const walk *w, const rule *r, uint32_t i) {
    return &ITEMS(w->g->entries, entry)[r->first + i];
}

static bool may_come(const walk *w, uint32_t depth, const rule *r, const entry *e, uint64_t seen) {
    if (r->kind == RULE_TABLE) return fits(w, depth - 1, e->rule);
    bool is_next = r->is_ordered ? e->least_progress <= seen && seen <= e->order : !(seen >> e->order & 1);
    return is_next && fits(w, depth, e->rule);
}

static void finish_entry(walk *w, uint32_t depth, const rule *r, const entry *e, matcher_frame f) {
    if (r->kind == RULE_TABLE) {
        depth--;
    } else {
        uint64_t seen = r->is_ordered ? e->order + 1 : f.progress | (uint64_t)1 << e->order;
        w->stack[depth - 1] = (matcher_frame){.rule = f.rule, .state = AFTER_MEMBER, .offset = 0, .progress = seen};
    }
    w->stack[depth] = (matcher_frame){.rule = e->rule};
    keep(w, depth + (e->rule != EMPTY));
}

/* Entries are sorted, so those that start with the bytes so far are neighbours, and any that end with this byte come
 * first among them. */
static void feed_entries(walk *w, uint32_t depth, const rule *r, matcher_frame f) {
    const uint8_t *literals = ITEMS(w->g->literals, uint8_t);
    for (uint32_t i = f.offset ? f.state : 0; w->byte != NO_BYTE && i < r->count; i++) {
        const entry *e = entry_at(w, r, i);
        const uint8_t *text = literals + e->text;
        if (e->size <= f.offset || text[f.offset] > w->byte) return;
        if (text[f.offset] < w->byte) continue;
        if (f.offset && memcmp(text, literals + entry_at(w, r, f.state)->text, f.offset) != 0) return;
        if (!may_come(w, depth, r, e, f.progress)) continue;
        if (e->size > f.offset + 1u) {
            w->stack[depth - 1] = (matcher_frame){
                .rule = f.rule, .state = (uint16_t)i, .offset = (uint16_t)(f.offset + 1), .progress = f.progress};
            keep(w, depth);
            return;
        }
        finish_entry(w, depth, r, e, f);
    }
}

static void feed_members(walk *w, uint32_t depth, const rule *r, matcher_frame f) {
    bool has_required = r->is_ordered ? f.progress >= r->required : (f.progress & r->required) == r->required;
    bool allows_other = has_required && fits(w, depth, r->tail);
    if (f.state == AFTER_MEMBER) {
        bool goes_on = allows_other;
        for (uint32_t i = 0; !goes_on && i < r->count; i++)
            goes_on = may_come(w, depth, r, entry_at(w, r, i), f.progress);
        w->stack[depth - 1].state = AFTER_SEPARATOR;
        if (goes_on) enter(w, depth, r->head);
    } else {
        feed_entries(w, depth, r, f);
        w->stack[depth - 1] =
            (matcher_frame){.rule = f.rule, .state = AFTER_MEMBER, .offset = 0, .progress = f.progress};
        if (allows_other) enter(w, depth, r->tail);
    }
    if (has_required && f.state != AFTER_SEPARATOR) feed(w, depth - 1);
}

/* Feeds the byte to the stack of `depth` frames in every way that it can be read, and leaves those frames unchanged. */
static void feed(walk *w, uint32_t depth) {
    if (!depth) {
        w->may_end = true;
        return;
    }
    matcher_frame *top = &w->stack[depth - 1];
    matcher_frame f = *top;
    const rule *r = &w->rules[f.rule];
    switch (r->kind) {
    case RULE_EMPTY:
        feed(w, depth - 1);
        break;
    case RULE_CHOICE:
        for (uint32_t i = 0; i < r->count; i++) enter(w, depth - 1, entry_at(w, r, i)->rule);
        break;
    case RULE_SEQUENCE:
        *top = (matcher_frame){.rule = r->tail};
        enter(w, depth, r->head);
        break;
    case RULE_REPEAT:
        if (r->most != UNBOUNDED || f.progress < r->least) top->progress++;
        if (f.progress < r->most) enter(w, depth, r->head);
        if (f.progress >= r->least) feed(w, depth - 1);
        break;
    case RULE_TEXT:
        if (w->byte != NO_BYTE && text_step(w->g, r, top, (uint8_t)w->byte)) keep(w, depth);
        if (text_may_end(w->g, r, &f)) feed(w, depth - 1);
        break;
    case RULE_TABLE:
        feed_entries(w, depth, r, f);
        break;
    case RULE_MEMBERS:
        if (f.offset) {
            feed_entries(w, depth, r, f);
        } else {
            feed_members(w, depth, r, f);
        }
        break;
    }
    *top = f;
}

/* True when some stack could have ended before the byte. */
static bool feed_all(matcher *to, const matcher *from, int byte) {
    walk w; /* not zeroed: this runs for every byte of every token of a mask */
    w.g = from->grammar;
    w.rules = ITEMS(w.g->rules, rule);
    w.byte = byte;
    w.out = to;
    w.may_end = false;
    for (uint32_t at = 0; at < from->used; at += 1 + from->frames[at].rule) {
        memcpy(w.stack, &from->frames[at + 1], from->frames[at].rule * sizeof *w.stack);
        feed(&w, from->frames[at].rule);
    }
    return w.may_end;
}

void matcher_start(matcher *m, const grammar *g) {
    m->grammar = g;
    m->used = 2;
    m->frames[0] = (matcher_frame){.rule = 1};
    m->frames[1] = (matcher_frame){.rule = g->start};
}

static void matcher_copy(matcher *to, const matcher *from) {
    memcpy(to, from, offsetof(matcher, frames) + from->used * sizeof *from->frames);
}

bool matcher_step(matcher *to, const matcher *from, uint8_t byte) {
    to->grammar = from->grammar;
    to->used = 0;
    feed_all(to, from, byte);
    return to->used > 0;
}

bool matcher_advance(matcher *m, slice bytes) {
    matcher alternating[2];
    const matcher *from = m;
    for (size_t i = 0; i < bytes.size; i++) {
        matcher *to = &alternating[i % 2];
        if (!matcher_step(to, from, (uint8_t)bytes.data[i])) return false;
        from = to;
    }
    if (from != m) matcher_copy(m, from);
    return true;
}

bool matcher_may_end(const matcher *m) {
    return feed_all(NULL, m, NO_BYTE);
}

bool matcher_must_end(const matcher *m) {
    if (!matcher_may_end(m)) return false;
    matcher next;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        if (matcher_step(&next, m, (uint8_t)byte)) return false;
    }
    return true;
}

/* Only the first stack is sure not to be dropped for lack of room. */
uint32_t matcher_plain_room(const matcher *m) {
    if (!m->used || !m->frames[0].rule) return 0;
    const rule *rules = ITEMS(m->grammar->rules, rule);
    matcher_frame top = m->frames[m->frames[0].rule];
    while (rules[top.rule].kind == RULE_SEQUENCE) top = (matcher_frame){.rule = rules[top.rule].head};
    return rules[top.rule].kind == RULE_TEXT ? text_plain_room(m->grammar, &rules[top.rule], &top) : 0;
}
