/* Joins patterns into one deterministic automaton, by the subset construction: each state stands for a set of the NFA's
 * nodes. */
#include "text/grammar/regex.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    builder *b;
    regex_graph graph;
    buffer fragments;
    const char *blamed; /* the first pattern, for an error */

    uint32_t first_state;
    json_t *numbers;       /* from each set, as bytes, to its state's number */
    buffer sets, set_ends; /* the states' sets, one after another, and where each ends */

    uint32_t *set, set_size; /* the set being gathered */
    uint32_t *stamps, stamp; /* a node is in that set when stamps[node] equals `stamp` */
} determiniser;

static int compare_numbers(const void *a, const void *b) {
    return (int)*(const uint32_t *)a - (int)*(const uint32_t *)b;
}

static const regex_link *link_at(const determiniser *d, uint32_t next) {
    return next ? &ITEMS(d->graph.links, regex_link)[next - 1] : NULL;
}

static const regex_link *first_link(const determiniser *d, uint32_t node) {
    return link_at(d, ITEMS(d->graph.nodes, uint32_t)[node]);
}

static void begin_set(determiniser *d) {
    d->stamp++;
    d->set_size = 0;
}

static void add_to_set(determiniser *d, uint32_t node) {
    if (d->stamps[node] != d->stamp) d->set[d->set_size++] = node;
    d->stamps[node] = d->stamp;
}

/* Adds the nodes that free links lead to, and links of the kind `also`. */
static void close_set(determiniser *d, link_kind also) {
    for (uint32_t i = 0; i < d->set_size; i++) {
        for (const regex_link *l = first_link(d, d->set[i]); l; l = link_at(d, l->next)) {
            d->b->steps++;
            if (l->kind == LINK_FREE || l->kind == also) add_to_set(d, l->target);
        }
    }
}

/* Keeps only the nodes that later characters depend on, so that fewer sets differ. False for a dead end: an AVOIDING
 * pattern has been found. */
static bool reduce_set(determiniser *d) {
    qsort(d->set, d->set_size, sizeof *d->set, compare_numbers);
    const regex_fragment *fragment = ITEMS(d->fragments, regex_fragment);
    uint32_t kept = 0;
    for (uint32_t i = 0; i < d->set_size; i++) {
        uint32_t node = d->set[i];
        while (node > fragment->found) fragment++;
        bool was_found = d->stamps[fragment->found] == d->stamp;
        bool waits = false;
        if (was_found && fragment->is_avoided) return false;
        for (const regex_link *l = first_link(d, node); l && !waits; l = link_at(d, l->next))
            waits = l->kind == LINK_CHARACTER || l->kind == LINK_AT_END;
        if (was_found ? node == fragment->found : waits) d->set[kept++] = node;
    }
    d->set_size = kept;
    return true;
}

static uint32_t state_of_set(determiniser *d) {
    size_t bytes = d->set_size * sizeof *d->set;
    const json_t *known = json_object_getn(d->numbers, (const char *)d->set, bytes);
    if (known) return (uint32_t)json_integer_value(known);

    uint32_t number = ITEM_COUNT(d->set_ends, uint32_t);
    uint32_t end = ITEM_COUNT(d->sets, uint32_t) + d->set_size;
    if (number == GRAMMAR_MOST_STATES)
        builder_fail(d->b, "'pattern' needs more than %d states: %.200s", GRAMMAR_MOST_STATES, d->blamed);
    if (json_object_setn_new_nocheck(d->numbers, (const char *)d->set, bytes, json_integer(number)))
        builder_fail(d->b, "out of memory");
    builder_append(d->b, &d->sets, d->set, bytes);
    builder_append(d->b, &d->set_ends, &end, sizeof end);
    return number;
}

/* Makes the set of state `number` the one being gathered. */
static void recall_set(determiniser *d, uint32_t number) {
    const uint32_t *ends = ITEMS(d->set_ends, uint32_t);
    begin_set(d);
    for (uint32_t i = number ? ends[number - 1] : 0; i < ends[number]; i++) add_to_set(d, ITEMS(d->sets, uint32_t)[i]);
}

static bool set_accepts(determiniser *d) {
    close_set(d, LINK_AT_END);
    for (uint32_t i = 0; i < ITEM_COUNT(d->fragments, regex_fragment); i++) {
        const regex_fragment *fragment = &ITEMS(d->fragments, regex_fragment)[i];
        if ((d->stamps[fragment->found] == d->stamp) == fragment->is_avoided) return false;
    }
    return true;
}

static void add_transition(determiniser *d, automaton_state *state, transition t) {
    buffer *all = &d->b->grammar->transitions;
    transition *last = state->count ? &ITEMS(*all, transition)[state->first + state->count - 1] : NULL;
    if (last && last->target == t.target && last->high + 1 == t.low) {
        last->high = t.high;
    } else if (builder_append(d->b, all, &t, sizeof t)) {
        state->count++;
    }
}

/* The cuts are the ends of the links' ranges, so between two neighbouring cuts all characters take the same links. */
static void add_transitions(determiniser *d, automaton_state *state, const buffer *links, buffer *cut_list) {
    uint32_t *cuts = ITEMS(*cut_list, uint32_t);
    uint32_t cut_count = ITEM_COUNT(*cut_list, uint32_t);
    qsort(cuts, cut_count, sizeof *cuts, compare_numbers);
    for (uint32_t i = 0; i + 1 < cut_count; i++) {
        uint32_t low = cuts[i];
        if (low == cuts[i + 1] || !low || (low >= FIRST_SURROGATE && low <= LAST_SURROGATE)) continue;
        if (!builder_spend(d->b, 20 + ITEM_COUNT(*links, regex_link))) return;
        begin_set(d);
        for (uint32_t k = 0; k < ITEM_COUNT(*links, regex_link); k++) {
            const regex_link *l = &ITEMS(*links, regex_link)[k];
            if (l->low <= low && low <= l->high) add_to_set(d, l->target);
        }
        close_set(d, LINK_FREE);
        builder_spend(d->b, (uint64_t)4 * d->set_size);
        if (!reduce_set(d)) continue;
        add_transition(d, state, (transition){.low = low, .high = cuts[i + 1] - 1, .target = state_of_set(d)});
    }
}

static void add_state(determiniser *d, uint32_t number) {
    static const uint32_t limits[] = {1, FIRST_SURROGATE, LAST_SURROGATE + 1, LAST_CHARACTER + 1};
    grammar *g = d->b->grammar;
    buffer links = {0}, cuts = {0};
    builder_append(d->b, &cuts, limits, sizeof limits);
    recall_set(d, number);
    for (uint32_t i = 0; i < d->set_size; i++) {
        for (const regex_link *l = first_link(d, d->set[i]); l; l = link_at(d, l->next)) {
            if (l->kind != LINK_CHARACTER) continue;
            builder_append(d->b, &links, l, sizeof *l);
            builder_append(d->b, &cuts, (uint32_t[]){l->low, l->high + 1}, 2 * sizeof(uint32_t));
        }
    }
    automaton_state state = {.first = ITEM_COUNT(g->transitions, transition),
                             .distance = set_accepts(d) ? 0 : UNBOUNDED};
    if (!d->b->failed) add_transitions(d, &state, &links, &cuts);
    builder_append(d->b, &g->states, &state, sizeof state);
    buffer_free(&links);
    buffer_free(&cuts);
}

static void determinise(determiniser *d) {
    uint32_t node_count = ITEM_COUNT(d->graph.nodes, uint32_t);
    d->set = alloc_array(node_count, sizeof *d->set, d->b->err);
    d->stamps = alloc_array(node_count, sizeof *d->stamps, d->b->err);
    if (!d->set || !d->stamps) {
        builder_fail(d->b, "out of memory");
        return;
    }
    begin_set(d);
    for (uint32_t i = 0; i < ITEM_COUNT(d->fragments, regex_fragment); i++)
        add_to_set(d, ITEMS(d->fragments, regex_fragment)[i].start);
    close_set(d, LINK_AT_START);
    state_of_set(d);
    for (uint32_t number = 0; !d->b->failed && number < ITEM_COUNT(d->set_ends, uint32_t); number++)
        add_state(d, number);
    if (!d->b->failed) automaton_measure(d->b, d->first_state);
}

/* Returns the new automaton's first state. */
static uint32_t add_automaton(builder *b, slice patterns) {
    determiniser d = {.b = b,
                      .blamed = patterns.data + 1,
                      .first_state = ITEM_COUNT(b->grammar->states, automaton_state),
                      .numbers = json_object()};
    size_t transition_bytes = b->grammar->transitions.size;
    for (const char *at = patterns.data; at < patterns.data + patterns.size; at += strlen(at) + 1) {
        regex_fragment fragment = regex_add(b, &d.graph, at + 1);
        fragment.is_avoided = *at == AVOIDING;
        builder_append(b, &d.fragments, &fragment, sizeof fragment);
    }
    if (!b->failed) determinise(&d);
    if (b->failed) {
        b->grammar->states.size = d.first_state * sizeof(automaton_state);
        b->grammar->transitions.size = transition_bytes;
    }
    buffer_free(&d.graph.nodes);
    buffer_free(&d.graph.links);
    buffer_free(&d.fragments);
    buffer_free(&d.sets);
    buffer_free(&d.set_ends);
    json_decref(d.numbers);
    free(d.set);
    free(d.stamps);
    return d.first_state;
}

rule_id rule_text(builder *b, rule shape, buffer *patterns) {
    if (!patterns->size) patterns_add(patterns, MATCHING, "");
    if (patterns->failed) builder_fail(b, "out of memory");
    if (builder_spend(b, patterns->size)) {
        const json_t *known = json_object_getn(b->automata, patterns->data, patterns->size);
        shape.kind = RULE_TEXT;
        shape.first =
            known ? (uint32_t)json_integer_value(known) : add_automaton(b, (slice){patterns->data, patterns->size});
        if (json_is_null(known)) builder_fail(b, "'pattern' cannot be enforced: %.200s", patterns->data + 1);
        json_object_setn_new_nocheck(b->automata, patterns->data, patterns->size,
                                     b->failed ? json_null() : json_integer(shape.first));
    }
    buffer_free(patterns);
    return rule_add(b, shape);
}
