/* A template's lexemes and its tree. Private to this module. */
#pragma once

#include "text/jinja/operators.h"

typedef enum {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_WORD,
    LEXEME_SYMBOL, /* an operator, or a tag's opening or closing */
    LEXEME_STRING,
    LEXEME_NUMBER
} lexeme_kind;

typedef struct lexeme {
    lexeme_kind kind;
    uint32_t line;
    slice spelling;
    value constant; /* a literal's value, or else the spelling */
    const struct lexeme *next;
} lexeme;

/* The last one is LEXEME_END, and is its own `next`. */
const lexeme *syntax_scan(machine *m, slice source);

/* Beside each kind is how it uses a node's members. `items`, `body` and `otherwise` are chained by `next`. */
typedef enum {
    NODE_LITERAL,   /* constant */
    NODE_NAME,      /* constant */
    NODE_CONTAINER, /* items, in a value of constant's kind */
    NODE_ATTRIBUTE, /* left.constant */
    NODE_INDEX,     /* left[right] */
    NODE_SLICE,     /* left[items] */
    NODE_CALL,      /* left(items) */
    NODE_FILTER,    /* left | constant(items) */
    NODE_TEST,      /* left is constant(items) */
    NODE_KEYWORD,   /* constant=right; a parameter may have no `right` */
    NODE_BINARY,    /* left op right */
    NODE_AND,       /* left and right */
    NODE_OR,        /* left or right */
    NODE_NOT,       /* not left */
    NODE_CHOICE,    /* left if condition else right, which may be NULL */
    NODE_CAPTURE,   /* what body prints */

    NODE_PRINT, /* {{ right }} */
    NODE_SET,   /* set left = right */
    NODE_IF,    /* if condition, body, else otherwise */
    NODE_FOR,   /* for left in right if condition, body, else otherwise */
    NODE_MACRO, /* macro constant(items), body */
    NODE_BREAK,
    NODE_CONTINUE
} node_kind;

typedef struct node {
    node_kind kind;
    uint32_t line;
    binary_op op;
    value constant;
    struct node *left, *right, *condition, *items, *body, *otherwise, *next;
} node;

/* The template's statements. */
node *syntax_parse(machine *m, slice source);

/* ---- Shared by the parsers of statements and of expressions. */

typedef struct {
    machine *m;
    const lexeme *at;
    bool is_in_loop;
} parser;

/* These take a word or a symbol. */
bool parser_sees(const parser *p, const char *spelling);
bool parser_accept(parser *p, const char *spelling);
void parser_expect(parser *p, const char *spelling);
value parser_expect_name(parser *p);
node *parser_node(parser *p, node_kind kind, node *left);

node *parse_expression(parser *p);
/* An expression without a trailing `if`, which in a `for` tag belongs to the loop. */
node *parse_disjunction(parser *p);
/* One element, or a tuple of several without brackets. */
node *parse_tuple(parser *p, node *(*element)(parser *p));
/* The arguments after an opening parenthesis, chained by `next`. */
node *parse_arguments(parser *p, node *(*element)(parser *p));
/* A filter whose `|` has been read, and any filters after it. */
node *parse_filters(parser *p, node *subject);
