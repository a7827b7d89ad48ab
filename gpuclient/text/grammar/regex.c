/* Parses a regular expression straight into a graph. A counted repeat parses its atom again for each copy. */
#include "text/grammar/regex.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { MOST_NODES = 16 * GRAMMAR_MOST_STATES, MOST_GROUPS = 64, MOST_RANGES = 256 };

typedef struct {
    builder *b;
    regex_graph *graph;
    const char *expression, *at;
    uint32_t depth;
} parser;

typedef struct {
    uint32_t low, high;
} range;

typedef struct {
    range ranges[MOST_RANGES + 1];
    uint32_t count;
} character_set;

static uint32_t refuse(parser *p, const char *what) {
    p->at = "";
    return builder_fail(p->b, "'pattern' has %s: %.200s", what, p->expression);
}

static uint32_t add_node(parser *p) {
    uint32_t node = ITEM_COUNT(p->graph->nodes, uint32_t);
    uint32_t no_link = 0;
    if (node >= MOST_NODES) return refuse(p, "too many repeats");
    return builder_append(p->b, &p->graph->nodes, &no_link, sizeof no_link) ? node : 0;
}

static uint32_t add_link(parser *p, uint32_t from, regex_link link) {
    if (p->b->failed) return 0;
    uint32_t *first = &ITEMS(p->graph->nodes, uint32_t)[from];
    link.next = *first;
    if (builder_append(p->b, &p->graph->links, &link, sizeof link)) *first = ITEM_COUNT(p->graph->links, regex_link);
    return link.target;
}

static uint32_t join(parser *p, uint32_t from, uint32_t to) {
    return add_link(p, from, (regex_link){.kind = LINK_FREE, .target = to});
}

static bool take(parser *p, const char *text) {
    if (strncmp(p->at, text, strlen(text)) != 0) return false;
    p->at += strlen(text);
    return true;
}

/* ---- Sets of characters. */

static void add_range(parser *p, character_set *set, uint32_t low, uint32_t high) {
    if (set->count < MOST_RANGES) {
        set->ranges[set->count++] = (range){low, high};
    } else {
        refuse(p, "too large a class");
    }
}

static int compare_ranges(const void *a, const void *b) {
    return (int)((const range *)a)->low - (int)((const range *)b)->low;
}

static void add_ranges(parser *p, character_set *set, const range *sorted, size_t count, bool is_negated) {
    uint32_t next = 0;
    for (size_t i = 0; i < count; i++) {
        if (!is_negated) add_range(p, set, sorted[i].low, sorted[i].high);
        if (is_negated && sorted[i].low > next) add_range(p, set, next, sorted[i].low - 1);
        next = MAX(next, sorted[i].high + 1);
    }
    if (is_negated && next <= LAST_CHARACTER) add_range(p, set, next, LAST_CHARACTER);
}

static bool take_named_class(parser *p, character_set *set) {
    static const range digits[] = {{'0', '9'}}, word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const range spaces[] = {{'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},     {0x1680, 0x1680},
                                   {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f},
                                   {0x3000, 0x3000}, {0xfeff, 0xfeff}};
    if (p->at[0] != '\\' || !p->at[1] || !strchr("dDwWsS", p->at[1])) return false;
    int name = tolower(p->at[1]);
    bool is_negated = name != p->at[1];
    p->at += 2;
    if (name == 'd') add_ranges(p, set, digits, COUNT_OF(digits), is_negated);
    if (name == 'w') add_ranges(p, set, word, COUNT_OF(word), is_negated);
    if (name == 's') add_ranges(p, set, spaces, COUNT_OF(spaces), is_negated);
    return true;
}

static uint32_t take_hex(parser *p, size_t size) {
    char digits[5] = {0};
    if (strspn(p->at, "0123456789abcdefABCDEF") < size) return refuse(p, "a broken escape");
    memcpy(digits, p->at, size);
    p->at += size;
    return (uint32_t)strtoul(digits, NULL, 16);
}

static uint32_t take_character(parser *p) {
    static const char names[] = "tnvfr"; /* the escapes of the characters from '\t' on, in order */
    if (take(p, "\\")) {
        if (take(p, "x")) return take_hex(p, 2);
        if (take(p, "u")) return take_hex(p, 4);
        const char *name = *p->at ? strchr(names, *p->at) : NULL;
        if (name) {
            p->at++;
            return '\t' + (uint32_t)(name - names);
        }
        if (*p->at == '0' && !isdigit((uint8_t)p->at[1])) {
            p->at++;
            return 0;
        }
        if (isalnum((uint8_t)*p->at)) return refuse(p, "a back-reference, a word boundary or another such escape");
    }
    utf8proc_int32_t character;
    utf8proc_ssize_t size = *p->at ? utf8proc_iterate((const uint8_t *)p->at, -1, &character) : 0;
    if (size <= 0) return refuse(p, "an unfinished class or escape");
    p->at += size;
    return (uint32_t)character;
}

static void take_class(parser *p, character_set *out) {
    bool is_negated = take(p, "^");
    character_set set = {0};
    while (!p->b->failed && !take(p, "]")) {
        if (take_named_class(p, &set)) continue;
        uint32_t low = take_character(p);
        uint32_t high = low;
        bool ends_in_class = p->at[0] == '-' && p->at[1] == '\\' && p->at[2] && strchr("dDwWsS", p->at[2]);
        if (p->at[0] == '-' && p->at[1] != ']' && !ends_in_class && take(p, "-")) high = take_character(p);
        if (high < low) refuse(p, "a range that runs backwards");
        add_range(p, &set, low, high);
    }
    qsort(set.ranges, set.count, sizeof *set.ranges, compare_ranges);
    add_ranges(p, out, set.ranges, set.count, is_negated);
}

static uint32_t parse_set(parser *p, uint32_t from) {
    static const range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    character_set set = {0};
    if (take(p, ".")) {
        add_ranges(p, &set, line_ends, COUNT_OF(line_ends), true);
    } else if (take(p, "[")) {
        take_class(p, &set);
    } else if (!take_named_class(p, &set)) {
        uint32_t character = take_character(p);
        add_range(p, &set, character, character);
    }
    uint32_t to = add_node(p);
    for (uint32_t i = 0; i < set.count; i++)
        add_link(
            p, from,
            (regex_link){.kind = LINK_CHARACTER, .low = set.ranges[i].low, .high = set.ranges[i].high, .target = to});
    return to;
}

/* ---- Structure. Each of these adds links that leave `from`, none that enter it, and returns where they end. */

static uint32_t parse_alternatives(parser *p, uint32_t from);

static uint32_t parse_group(parser *p, uint32_t from) {
    if (strncmp(p->at, "?<", 2) == 0 && isalpha((uint8_t)p->at[2]) && strchr(p->at, '>')) {
        p->at = strchr(p->at, '>') + 1;
    } else if (!take(p, "?:") && *p->at == '?') {
        return refuse(p, "look-around or flags");
    }
    p->depth++;
    if (p->depth > MOST_GROUPS) return refuse(p, "groups nested too deeply");
    uint32_t to = parse_alternatives(p, from);
    p->depth--;
    return take(p, ")") ? to : refuse(p, "an unclosed group");
}

static uint32_t parse_atom(parser *p, uint32_t from) {
    if (take(p, "(")) return parse_group(p, from);
    if (take(p, "^")) return add_link(p, from, (regex_link){.kind = LINK_AT_START, .target = add_node(p)});
    if (take(p, "$")) return add_link(p, from, (regex_link){.kind = LINK_AT_END, .target = add_node(p)});
    return strchr("*+?", *p->at) ? refuse(p, "nothing to repeat") : parse_set(p, from);
}

static uint32_t take_count(parser *p) {
    char *end;
    unsigned long long count = strtoull(p->at, &end, 10);
    p->at = end;
    return (uint32_t)MIN(count, (unsigned long long)MOST_NODES);
}

static range take_repeat(parser *p) {
    range counts = {1, 1};
    if (take(p, "*")) {
        counts = (range){0, UNBOUNDED};
    } else if (take(p, "+")) {
        counts.high = UNBOUNDED;
    } else if (take(p, "?")) {
        counts.low = 0;
    } else if (p->at[0] == '{' && isdigit((uint8_t)p->at[1]) && take(p, "{")) {
        counts.low = counts.high = take_count(p);
        if (take(p, ",")) counts.high = isdigit((uint8_t)*p->at) ? take_count(p) : UNBOUNDED;
        if (!take(p, "}") || counts.high < counts.low) refuse(p, "a broken count");
    } else {
        return counts;
    }
    take(p, "?"); /* being lazy changes nothing about whether it matches */
    return counts;
}

static uint32_t parse_repeat(parser *p, uint32_t from) {
    const char *atom = p->at;
    uint32_t start = add_node(p);
    uint32_t end = parse_atom(p, start);
    range counts = take_repeat(p);
    const char *rest = p->at;

    uint32_t to = add_node(p);
    uint32_t copies = counts.high == UNBOUNDED ? MAX(counts.low, 1) : counts.high;
    for (uint32_t i = 0; i < copies && !p->b->failed; i++) {
        if (i) {
            p->at = atom;
            start = add_node(p);
            end = parse_atom(p, start);
        }
        if (i >= counts.low) join(p, from, to);
        join(p, from, start);
        from = end;
    }
    if (counts.high == UNBOUNDED) join(p, end, start);
    p->at = rest;
    return join(p, from, to);
}

static uint32_t parse_alternatives(parser *p, uint32_t from) {
    uint32_t to = add_node(p);
    do {
        uint32_t end = from;
        while (!p->b->failed && *p->at && *p->at != '|' && *p->at != ')') end = parse_repeat(p, end);
        join(p, end, to);
    } while (!p->b->failed && take(p, "|"));
    return to;
}

regex_fragment regex_add(builder *b, regex_graph *graph, const char *expression) {
    parser p = {.b = b, .graph = graph, .expression = expression, .at = expression};
    regex_fragment fragment = {.start = add_node(&p)};
    uint32_t end = parse_alternatives(&p, fragment.start);
    if (*p.at) refuse(&p, "an unopened group");
    fragment.found = join(&p, end, add_node(&p));
    add_link(&p, fragment.start,
             (regex_link){.kind = LINK_CHARACTER, .low = 0, .high = LAST_CHARACTER, .target = fragment.start});
    add_link(&p, fragment.found,
             (regex_link){.kind = LINK_CHARACTER, .low = 0, .high = LAST_CHARACTER, .target = fragment.found});
    return fragment;
}

void patterns_add(buffer *patterns, char sense, const char *expression) {
    buffer_printf(patterns, "%c%s%c", sense, expression ? expression : "", 0);
    patterns->failed |= !expression;
}

void pattern_quote(buffer *expression, slice text) {
    for (size_t i = 0; i < text.size; i++) {
        uint8_t byte = (uint8_t)text.data[i];
        buffer_printf(expression, byte >= 0x80 || isalnum(byte) ? "%c" : "\\x%02x", byte);
    }
}
