/* Regular expressions as a nondeterministic automaton (NFA), which automaton.c makes deterministic. Private to this
 * module. */
#pragma once

#include "text/grammar/rules.h"

/* A link takes a character from `low` to `high`; or none, either always or only at the text's start or end. */
typedef enum { LINK_CHARACTER, LINK_FREE, LINK_AT_START, LINK_AT_END } link_kind;

typedef struct {
    link_kind kind;
    uint32_t low, high, target;
    uint32_t next; /* 1 + the index of another link of the same node, or 0 */
} regex_link;

typedef struct {
    buffer nodes; /* for each node, 1 + the index of its first link, or 0 */
    buffer links;
} regex_graph;

/* One expression's nodes, numbered from `start` to `found`. A text that reaches `found` has matched, for good. */
typedef struct {
    uint32_t start, found;
    bool is_avoided;
} regex_fragment;

/* ECMAScript's syntax, without look-around, back-references, word boundaries or Unicode properties. */
regex_fragment regex_add(builder *b, regex_graph *graph, const char *expression);
