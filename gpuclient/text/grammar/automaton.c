/* Joins patterns into one deterministic automaton. Each state stands for a set of the graph's nodes. */
#include "text/grammar/regex.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    builder *b;
    regex_graph graph;
    buffer parts;
    const char *blamed; /* the first pattern, for an error */

    uint32_t first_state;
    json_t *numbers; /* each set, as bytes, to its state */
    buffer sets, set_ends;

    uint32_t *set, set_size; /* the one being gathered */
    uint32_t *stamps, stamp; /* a node is in it when it has the stamp */
} joiner;

static int compare_numbers(const void *a, const void *b) {
    return (int)*(const uint32_t *)a - (int)*(const uint32_t *)b;
}

static const regex_link *link_at(const joiner *j, uint32_t next) {
    return next ? &ITEMS(j->graph.links, regex_link)[next - 1] : NULL;
}

static const regex_link *first_link(const joiner *j, uint32_t node) {
    return link_at(j, ITEMS(j->graph.nodes, uint32_t)[node]);
}

static void begin_set(joiner *j) {
    j->stamp++;
    j->set_size = 0;
}

static void add_to_set(joiner *j, uint32_t node) {
    if (j->stamps[node] != j->stamp) j->set[j->set_size++] = node;
    j->stamps[node] = j->stamp;
}

/* Follows free links, and those of one more kind. */
static void close_set(joiner *j, link_kind also) {
    for (uint32_t i = 0; i < j->set_size; i++) {
        for (const regex_link *l = first_link(j, j->set[i]); l; l = link_at(j, l->next), j->b->steps++) {
            if (l->kind == LINK_FREE || l->kind == also) add_to_set(j, l->target);
        }
    }
}

/* Keeps only the nodes that the future depends on, so that fewer sets differ. False when it has none. */
static bool reduce_set(joiner *j) {
    qsort(j->set, j->set_size, sizeof *j->set, compare_numbers);
    const regex_part *part = ITEMS(j->parts, regex_part);
    uint32_t kept = 0;
    for (uint32_t i = 0; i < j->set_size; i++) {
        uint32_t node = j->set[i];
        while (node > part->found) part++;
        bool was_found = j->stamps[part->found] == j->stamp, waits = false;
        if (was_found && part->is_avoided) return false;
        for (const regex_link *l = first_link(j, node); l && !waits; l = link_at(j, l->next))
            waits = l->kind == LINK_CHARACTER || l->kind == LINK_AT_END;
        if (was_found ? node == part->found : waits) j->set[kept++] = node;
    }
    j->set_size = kept;
    return true;
}

static uint32_t state_of_set(joiner *j) {
    size_t bytes = j->set_size * sizeof *j->set;
    const json_t *known = json_object_getn(j->numbers, (const char *)j->set, bytes);
    if (known) return (uint32_t)json_integer_value(known);

    uint32_t number = ITEM_COUNT(j->set_ends, uint32_t), end = ITEM_COUNT(j->sets, uint32_t) + j->set_size;
    if (number == GRAMMAR_MOST_STATES)
        builder_fail(j->b, "'pattern' needs more than %d states: %.200s", GRAMMAR_MOST_STATES, j->blamed);
    if (json_object_setn_new_nocheck(j->numbers, (const char *)j->set, bytes, json_integer(number)))
        builder_fail(j->b, "out of memory");
    builder_append(j->b, &j->sets, j->set, bytes);
    builder_append(j->b, &j->set_ends, &end, sizeof end);
    return number;
}

/* Makes it the set being gathered. */
static void recall_set(joiner *j, uint32_t number) {
    const uint32_t *ends = ITEMS(j->set_ends, uint32_t);
    begin_set(j);
    for (uint32_t i = number ? ends[number - 1] : 0; i < ends[number]; i++) add_to_set(j, ITEMS(j->sets, uint32_t)[i]);
}

static bool set_accepts(joiner *j) {
    close_set(j, LINK_AT_END);
    for (uint32_t i = 0; i < ITEM_COUNT(j->parts, regex_part); i++) {
        const regex_part *part = &ITEMS(j->parts, regex_part)[i];
        if ((j->stamps[part->found] == j->stamp) == part->is_avoided) return false;
    }
    return true;
}

static void add_transition(joiner *j, automaton_state *state, transition t) {
    buffer *all = &j->b->grammar->transitions;
    transition *last = state->count ? &ITEMS(*all, transition)[state->first + state->count - 1] : NULL;
    if (last && last->target == t.target && last->high + 1 == t.low) {
        last->high = t.high;
    } else if (builder_append(j->b, all, &t, sizeof t)) {
        state->count++;
    }
}

/* Between two neighbouring cuts, all characters take the same links. */
static void add_transitions(joiner *j, automaton_state *state, const buffer *links, buffer *cut_list) {
    uint32_t *cuts = ITEMS(*cut_list, uint32_t), cut_count = ITEM_COUNT(*cut_list, uint32_t);
    qsort(cuts, cut_count, sizeof *cuts, compare_numbers);
    for (uint32_t i = 0; i + 1 < cut_count; i++) {
        uint32_t low = cuts[i];
        if (low == cuts[i + 1] || !low || (low >= FIRST_SURROGATE && low <= LAST_SURROGATE)) continue;
        if (!builder_spend(j->b, 20 + ITEM_COUNT(*links, regex_link))) return;
        begin_set(j);
        for (uint32_t k = 0; k < ITEM_COUNT(*links, regex_link); k++) {
            const regex_link *l = &ITEMS(*links, regex_link)[k];
            if (l->low <= low && low <= l->high) add_to_set(j, l->target);
        }
        close_set(j, LINK_FREE);
        builder_spend(j->b, (uint64_t)4 * j->set_size);
        if (reduce_set(j)) add_transition(j, state, (transition){low, cuts[i + 1] - 1, state_of_set(j)});
    }
}

static void add_state(joiner *j, uint32_t number) {
    static const uint32_t limits[] = {1, FIRST_SURROGATE, LAST_SURROGATE + 1, LAST_CHARACTER + 1};
    grammar *g = j->b->grammar;
    buffer links = {0}, cuts = {0};
    builder_append(j->b, &cuts, limits, sizeof limits);
    recall_set(j, number);
    for (uint32_t i = 0; i < j->set_size; i++) {
        for (const regex_link *l = first_link(j, j->set[i]); l; l = link_at(j, l->next)) {
            if (l->kind != LINK_CHARACTER) continue;
            builder_append(j->b, &links, l, sizeof *l);
            builder_append(j->b, &cuts, (uint32_t[]){l->low, l->high + 1}, 2 * sizeof(uint32_t));
        }
    }
    automaton_state state = {ITEM_COUNT(g->transitions, transition), .distance = set_accepts(j) ? 0 : UNBOUNDED};
    if (!j->b->failed) add_transitions(j, &state, &links, &cuts);
    builder_append(j->b, &g->states, &state, sizeof state);
    buffer_free(&links);
    buffer_free(&cuts);
}

static void join_parts(joiner *j) {
    uint32_t node_count = ITEM_COUNT(j->graph.nodes, uint32_t);
    j->set = alloc_array(node_count, sizeof *j->set, j->b->err);
    j->stamps = alloc_array(node_count, sizeof *j->stamps, j->b->err);
    if (!j->set || !j->stamps) {
        builder_fail(j->b, "out of memory");
        return;
    }
    begin_set(j);
    for (uint32_t i = 0; i < ITEM_COUNT(j->parts, regex_part); i++) add_to_set(j, ITEMS(j->parts, regex_part)[i].start);
    close_set(j, LINK_AT_START);
    state_of_set(j);
    for (uint32_t number = 0; !j->b->failed && number < ITEM_COUNT(j->set_ends, uint32_t); number++)
        add_state(j, number);
    if (!j->b->failed) automaton_measure(j->b, j->first_state);
}

/* Returns its first state. */
static uint32_t add_automaton(builder *b, slice patterns) {
    joiner j = {b, .blamed = patterns.data + 1, .first_state = ITEM_COUNT(b->grammar->states, automaton_state),
                .numbers = json_object()};
    size_t transition_bytes = b->grammar->transitions.size;
    for (const char *at = patterns.data; at < patterns.data + patterns.size; at += strlen(at) + 1) {
        regex_part part = regex_add(b, &j.graph, at + 1);
        part.is_avoided = *at == AVOIDING;
        builder_append(b, &j.parts, &part, sizeof part);
    }
    if (!b->failed) join_parts(&j);
    if (b->failed) {
        b->grammar->states.size = j.first_state * sizeof(automaton_state);
        b->grammar->transitions.size = transition_bytes;
    }
    buffer *buffers[] = {&j.graph.nodes, &j.graph.links, &j.parts, &j.sets, &j.set_ends};
    for (size_t i = 0; i < COUNT_OF(buffers); i++) buffer_free(buffers[i]);
    json_decref(j.numbers);
    free(j.set);
    free(j.stamps);
    return j.first_state;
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
