/* What lies ahead of each state of an automaton: how near an end is, and how much plain text is sure to fit. */
#include "text/grammar/rules.h"

/* Updates a state from those that it leads to, and says whether that changed it. */
typedef bool refinement(automaton_state *s, const automaton_state *states, const transition *transitions);

static bool refine_distance(automaton_state *s, const automaton_state *states, const transition *transitions) {
    uint32_t before = s->distance;
    for (uint32_t i = 0; i < s->count; i++) {
        uint32_t beyond = states[transitions[s->first + i].target].distance;
        if (beyond != UNBOUNDED) s->distance = MIN(s->distance, beyond + 1);
    }
    return s->distance != before;
}

static uint32_t plain_from(uint32_t character) {
    while (!character_is_plain(character)) character++;
    return character == FIRST_SURROGATE ? LAST_SURROGATE + 1 : character;
}

static bool refine_room(automaton_state *s, const automaton_state *states, const transition *transitions) {
    uint32_t before = s->plain_room;
    uint32_t uncovered = plain_from(0);
    for (uint32_t i = 0; s->plain_room && i < s->count; i++) {
        const transition *t = &transitions[s->first + i];
        const automaton_state *next = &states[t->target];
        if (t->high < uncovered) continue;
        if (t->low > uncovered || next->distance == UNBOUNDED) break;
        s->plain_room = MIN(s->plain_room, next->plain_room + 1);
        uncovered = plain_from(t->high + 1);
    }
    if (uncovered <= LAST_CHARACTER) s->plain_room = 0;
    return s->plain_room != before;
}

/* Refines the states until none changes. They were numbered breadth first, so going backwards settles most of them in
 * one pass. */
static void settle(builder *b, automaton_state *states, uint32_t count, refinement *refine) {
    for (bool changed = true; changed && builder_spend(b, count);) {
        changed = false;
        for (uint32_t i = count; i-- > 0;) {
            changed |= refine(&states[i], states, ITEMS(b->grammar->transitions, transition));
            b->steps += states[i].count;
        }
    }
}

void automaton_measure(builder *b, uint32_t first) {
    automaton_state *states = ITEMS(b->grammar->states, automaton_state) + first;
    uint32_t count = ITEM_COUNT(b->grammar->states, automaton_state) - first;
    uint32_t farthest = 0;
    settle(b, states, count, refine_distance);
    for (uint32_t i = 0; i < count; i++) {
        if (states[i].distance != UNBOUNDED) farthest = MAX(farthest, states[i].distance);
    }
    for (uint32_t i = 0; i < count; i++) {
        states[i].farthest = farthest;
        states[i].plain_room = INDEX_MOST_TOKEN_BYTES;
    }
    settle(b, states, count, refine_room);
}
