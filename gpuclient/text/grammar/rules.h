/* A compiled grammar, and the means to build one. Private to this module. */
#pragma once

#include "text/grammar/grammar.h"

#define ITEMS(b, type) ((type *)(void *)(b).data)
#define ITEM_COUNT(b, type) ((uint32_t)((b).size / sizeof(type)))
#define UNBOUNDED UINT32_MAX

enum { LAST_CHARACTER = 0x10ffff, FIRST_SURROGATE = 0xd800, FIRST_LOW_SURROGATE = 0xdc00, LAST_SURROGATE = 0xdfff };

/* ---- Deterministic automata over characters. None takes U+0000 or a surrogate. */

typedef struct {
    uint32_t low, high, target; /* `target` counts from the automaton's first state */
} transition;

typedef struct {
    uint32_t first, count; /* its transitions, ascending */
    uint32_t distance;     /* the fewest characters to an accepting state, or UNBOUNDED */
    uint32_t plain_room;   /* any run of this many plain characters can follow; capped at a token's length */
    uint32_t farthest;     /* the largest distance in its automaton, short of UNBOUNDED */
} automaton_state;

/* A plain character means nothing to any string syntax or marker, and a pattern's dot takes it. Tokens of plain
 * characters can be allowed inside a string without matching them. */
static inline bool character_is_plain(uint32_t c) {
    return c >= ' ' && c != '"' && c != '\\' && c != '<' && c != 0x2028 && c != 0x2029;
}

/* ---- Rules. */

typedef uint32_t rule_id;
enum { NEVER, EMPTY }; /* the first two rules of every grammar: one matches nothing, the other no bytes */

typedef enum {
    RULE_CHOICE,   /* the rule of any one entry */
    RULE_EMPTY,    /* no bytes */
    RULE_SEQUENCE, /* `head`, then `tail` */
    RULE_REPEAT,   /* `head`, which is never empty, `least` to `most` times */
    RULE_TABLE,    /* the text of any one entry, then its rule */
    RULE_MEMBERS,  /* entries as in a table, each at most once, and any number of `tail`; `head` stands between them */
    RULE_TEXT      /* `least` to `most` characters that the automaton at state `first` accepts */
} rule_kind;

typedef struct {
    uint32_t text, size; /* in the grammar's `literals`. A table's entries are in byte order, and none is empty */
    rule_id rule;
    bool is_required;
    uint32_t order;          /* its index before sorting: for a member, in the schema */
    uint32_t least_progress; /* ordered members: 1 + the order of the last required member before this one, or 0 */
} entry;

typedef struct {
    rule_kind kind;
    uint32_t least_frames; /* the shallowest stack with which it can be finished, or UNBOUNDED */
    rule_id head, tail;
    uint32_t first, count; /* its entries */
    uint32_t least, most;
    bool has_escapes;  /* text: as inside a JSON string */
    bool is_ordered;   /* members: a frame's progress is the next order; otherwise a bit for each order seen */
    uint64_t required; /* members: the progress with which they may end */
} rule;

struct grammar {
    buffer rules, entries, literals, states, transitions;
    rule_id start;
};

/* ---- Building. After a failure every call does nothing and returns NEVER, so check `failed` once at the end. */

typedef struct {
    grammar *grammar;
    json_t *automata; /* patterns to the first state of their automaton, or to null if it failed */
    uint64_t steps;
    bool failed;
    error *err;
} builder;

rule_id builder_fail(builder *b, const char *format, ...) PRINTF_LIKE(2);
/* Both count towards GRAMMAR_MOST_STEPS, and return false after any failure. */
bool builder_spend(builder *b, uint64_t steps);
bool builder_append(builder *b, buffer *to, const void *bytes, size_t size);

rule_id rule_add(builder *b, rule r);
rule_id rule_sequence(builder *b, rule_id head, rule_id tail);
rule_id rule_either(builder *b, rule_id one, rule_id other);
rule_id rule_repeat(builder *b, rule_id item, uint32_t least, uint32_t most);
/* `text`, which may be empty or NULL, then `next`. */
rule_id rule_after(builder *b, const char *text, rule_id next);

/* Adds an entry to `list`, and frees `text` unless that is NULL. */
void entries_add(builder *b, buffer *list, buffer *text, rule_id next, bool is_required);
/* Makes a choice, table or members of `list`, and frees it. */
rule_id rule_of_entries(builder *b, rule r, buffer *list);
/* Sets the `least_frames` of the rules from `first` on. */
void rules_measure(grammar *g, rule_id first);

/* A list of patterns: for each a byte, MATCHING or AVOIDING, then a regular expression, then a NUL. */
enum { MATCHING = '+', AVOIDING = '-' };
void patterns_add(buffer *patterns, char sense, const char *expression);
/* Appends `text` as an expression that stands for itself. */
void pattern_quote(buffer *expression, slice text);
/* Text in which every MATCHING pattern is found and no AVOIDING one. `shape` gives least, most and has_escapes. If it
 * has a `least`, the patterns must let any text grow longer. Frees `patterns`. */
rule_id rule_text(builder *b, rule shape, buffer *patterns);

/* Text of any length, under one pattern. */
rule_id rule_matching(builder *b, char sense, const char *expression);

/* Sets distance, plain_room and farthest in the last automaton, whose states start at `first`. */
void automaton_measure(builder *b, uint32_t first);

/* ---- Matching text. A frame's `state` is the automaton's state. */

bool text_step(const grammar *g, const rule *r, matcher_frame *f, uint8_t byte);
bool text_may_end(const grammar *g, const rule *r, const matcher_frame *f);
/* How many plain characters `m` is sure to take, whichever they are. */
uint32_t matcher_plain_room(const matcher *m);
uint32_t text_plain_room(const grammar *g, const rule *r, const matcher_frame *f);
