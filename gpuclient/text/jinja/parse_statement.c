/* Parses statements. Each function starts after its tag's name, and stops before the `%}` of its last tag. */
#include "text/jinja/syntax.h"

#include <string.h>

static node *parse_statements(parser *p);

/* Stops at the name of the tag that ends the body. */
static node *parse_body(parser *p) {
    parser_accept(p, ":"); /* Jinja allows Python's colon */
    parser_expect(p, "%}");
    machine_enter(p->m);
    node *body = parse_statements(p);
    machine_leave(p->m);
    return body;
}

/* Parses a body in which `break` and `continue` are allowed only if `is_in_loop`, whatever surrounds it. */
static node *parse_body_apart(parser *p, bool is_in_loop) {
    bool was_in_loop = p->is_in_loop;
    p->is_in_loop = is_in_loop;
    node *body = parse_body(p);
    p->is_in_loop = was_in_loop;
    return body;
}

static node *parse_if(parser *p) {
    node *n = parser_node(p, NODE_IF, NULL);
    node *branch = n;
    for (;;) {
        branch->condition = parse_tuple(p, parse_expression);
        branch->body = parse_body(p);
        if (!parser_accept(p, "elif")) break;
        branch->otherwise = parser_node(p, NODE_IF, NULL);
        branch = branch->otherwise;
    }
    if (parser_accept(p, "else")) branch->otherwise = parse_body(p);
    parser_expect(p, "endif");
    return n;
}

static node *parse_target(parser *p) {
    if (parser_accept(p, "(")) {
        machine_enter(p->m);
        node *inner = parse_tuple(p, parse_target);
        machine_leave(p->m);
        parser_expect(p, ")");
        return inner;
    }
    node *n = parser_node(p, NODE_NAME, NULL);
    n->constant = parser_expect_name(p);
    if (!parser_accept(p, ".")) return n;
    n = parser_node(p, NODE_ATTRIBUTE, n);
    n->constant = parser_expect_name(p);
    return n;
}

static node *parse_for(parser *p) {
    node *n = parser_node(p, NODE_FOR, parse_tuple(p, parse_target));
    parser_expect(p, "in");
    n->right = parse_tuple(p, parse_disjunction);
    if (parser_accept(p, "if")) n->condition = parse_expression(p);
    n->body = parse_body_apart(p, true);
    if (parser_accept(p, "else")) n->otherwise = parse_body(p);
    parser_expect(p, "endfor");
    return n;
}

/* A body as an expression, under any filters that come before it. */
static node *parse_capture(parser *p, bool has_filters, const char *ending) {
    node *capture = parser_node(p, NODE_CAPTURE, NULL);
    node *filtered = has_filters ? parse_filters(p, capture) : capture;
    capture->body = parse_body_apart(p, false);
    parser_expect(p, ending);
    return filtered;
}

static node *parse_set(parser *p) {
    node *n = parser_node(p, NODE_SET, parse_tuple(p, parse_target));
    if (parser_accept(p, "=")) {
        n->right = parse_tuple(p, parse_expression);
    } else {
        bool has_filters = parser_accept(p, "|");
        n->right = parse_capture(p, has_filters, "endset");
    }
    return n;
}

static node *parse_parameter(parser *p) {
    node *n = parser_node(p, NODE_KEYWORD, NULL);
    n->constant = parser_expect_name(p);
    if (parser_accept(p, "=")) n->right = parse_expression(p);
    return n;
}

static node *parse_macro(parser *p) {
    node *n = parser_node(p, NODE_MACRO, NULL);
    n->constant = parser_expect_name(p);
    parser_expect(p, "(");
    n->items = parse_arguments(p, parse_parameter);
    n->body = parse_body_apart(p, false);
    parser_expect(p, "endmacro");
    return n;
}

static node *parse_tag(parser *p) {
    slice name = text_bytes(*parser_expect_name(p).text);
    if (slice_is(name, "if")) return parse_if(p);
    if (slice_is(name, "for")) return parse_for(p);
    if (slice_is(name, "set")) return parse_set(p);
    if (slice_is(name, "macro")) return parse_macro(p);
    if (slice_is(name, "break") || slice_is(name, "continue")) {
        if (!p->is_in_loop) machine_fail(p->m, "'%.*s' is outside a loop", SLICE_ARGS(name));
        return parser_node(p, slice_is(name, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
    }
    /* `generation` marks what the assistant wrote, for training, and changes no output. */
    bool is_filter = slice_is(name, "filter");
    if (!is_filter && !slice_is(name, "generation"))
        machine_fail(p->m, "the tag '%.*s' is not supported", SLICE_ARGS(name));
    node *n = parser_node(p, NODE_PRINT, NULL);
    n->right = parse_capture(p, is_filter, is_filter ? "endfilter" : "endgeneration");
    return n;
}

static bool sees_ending(const parser *p) {
    slice name = p->at->spelling;
    return parser_sees(p, "else") || parser_sees(p, "elif") || (name.size > 3 && memcmp(name.data, "end", 3) == 0);
}

static node *parse_statements(parser *p) {
    node *first = NULL;
    for (node **tail = &first; p->at->kind != LEXEME_END; tail = &(*tail)->next) {
        if (parser_accept(p, "{%")) {
            if (sees_ending(p)) break;
            *tail = parse_tag(p);
            parser_expect(p, "%}");
        } else if (parser_accept(p, "{{")) {
            *tail = parser_node(p, NODE_PRINT, NULL);
            (*tail)->right = parse_tuple(p, parse_expression);
            parser_expect(p, "}}");
        } else {
            *tail = parser_node(p, NODE_PRINT, NULL);
            (*tail)->right = parser_node(p, NODE_LITERAL, NULL);
            (*tail)->right->constant = p->at->constant;
            p->at = p->at->next;
        }
    }
    return first;
}

node *syntax_parse(machine *m, slice source) {
    parser p = {.m = m, .at = syntax_scan(m, source)};
    m->line = 1;
    node *statements = parse_statements(&p);
    if (p.at->kind != LEXEME_END) machine_fail(m, "unexpected '%.*s'", SLICE_ARGS(p.at->spelling));
    return statements;
}
