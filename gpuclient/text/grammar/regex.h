/* Regular expressions as a graph that may be in many nodes at once. */
#pragma once

#include "text/grammar/rules.h"

typedef enum { LINK_CHARACTER, LINK_FREE, LINK_AT_START, LINK_AT_END } link_kind;

typedef struct {
    link_kind kind;
    uint32_t low, high, target;
    uint32_t next; /* 1 + the index of another link of the same node, or 0 */
} regex_link;

typedef struct {
    buffer nodes; /* for each, as regex_link.next */
    buffer links;
} regex_graph;

/* Its nodes run from `start` to `found`, which a text never leaves once the expression was found in it. */
typedef struct {
    uint32_t start, found;
    bool is_avoided;
} regex_fragment;

/* ECMAScript's syntax, without look-around, back-references, word boundaries or Unicode properties. */
regex_fragment regex_add(builder *b, regex_graph *graph, const char *expression);
