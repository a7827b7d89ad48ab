/* Expressions, by recursive descent, from the tightest binding at the top to the loosest at the bottom. */
#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

static const lexeme *take(parser *p) {
    const lexeme *l = p->at;
    p->at = l->next;
    p->m->line = l->line;
    return l;
}

__attribute__((noreturn)) static void fail_expecting(parser *p, const char *quote, const char *wanted) {
    const lexeme *l = take(p);
    const char *mark = l->kind == LEXEME_END ? "" : "'";
    machine_fail(p->m, "expected %s%s%s, found %s%.*s%s", quote, wanted, quote, mark, SLICE_ARGS(l->spelling), mark);
}

static bool lexeme_is(const lexeme *l, const char *spelling) {
    return (l->kind == LEXEME_WORD || l->kind == LEXEME_SYMBOL) && slice_is(l->spelling, spelling);
}

bool parser_sees(const parser *p, const char *spelling) {
    return lexeme_is(p->at, spelling);
}

bool parser_accept(parser *p, const char *spelling) {
    if (!parser_sees(p, spelling)) return false;
    take(p);
    return true;
}

void parser_expect(parser *p, const char *spelling) {
    if (!parser_accept(p, spelling)) fail_expecting(p, "'", spelling);
}

value parser_expect_name(parser *p) {
    if (p->at->kind != LEXEME_WORD) fail_expecting(p, "", "a name");
    return take(p)->constant;
}

node *parser_node(parser *p, node_kind kind, node *left) {
    node made = {.kind = kind, .line = p->m->line, .left = left};
    return machine_keep(p->m, &made, sizeof made);
}

static node *literal(parser *p, value constant) {
    node *n = parser_node(p, NODE_LITERAL, NULL);
    n->constant = constant;
    return n;
}

static node *binary(parser *p, node_kind kind, binary_op op, node *left, node *(*operand)(parser *p)) {
    node *n = parser_node(p, kind, left);
    n->op = op;
    n->right = operand(p);
    return n;
}

static node *container(parser *p, value_kind kind, node *items) {
    node *n = parser_node(p, NODE_CONTAINER, NULL);
    n->constant.kind = kind;
    n->items = items;
    return n;
}

/* Elements separated by commas, with an optional last one, up to and including `closing`. An element may be a chain. */
static node *parse_list(parser *p, node *(*element)(parser *p), const char *closing) {
    node *first = NULL;
    node **tail = &first;
    while (!parser_sees(p, closing)) {
        *tail = element(p);
        while (*tail) tail = &(*tail)->next;
        if (!parser_accept(p, ",")) break;
    }
    parser_expect(p, closing);
    return first;
}

node *parse_arguments(parser *p, node *(*element)(parser *p)) {
    node *first = parse_list(p, element, ")");
    size_t count = 0;
    for (const node *n = first; n; n = n->next) {
        count++;
        if (count > MOST_ARGUMENTS) machine_fail(p->m, "more than %d arguments", MOST_ARGUMENTS);
        if (n->kind == NODE_KEYWORD && n->next && n->next->kind != NODE_KEYWORD)
            machine_fail(p->m, "a positional argument follows a named one");
    }
    return first;
}

static node *parse_argument(parser *p) {
    if (!lexeme_is(p->at->next, "=")) return parse_expression(p);
    node *n = parser_node(p, NODE_KEYWORD, NULL);
    n->constant = parser_expect_name(p);
    parser_expect(p, "=");
    n->right = parse_expression(p);
    return n;
}

static node *parse_member(parser *p) {
    node *key = parse_expression(p);
    parser_expect(p, ":");
    key->next = parse_expression(p);
    return key;
}

node *parse_tuple(parser *p, node *(*element)(parser *p)) {
    node *first = element(p);
    node *last = first;
    if (!parser_sees(p, ",")) return first;
    while (parser_accept(p, ",") && !parser_sees(p, ")") && !parser_sees(p, "}}") && !parser_sees(p, "%}")) {
        last->next = element(p);
        last = last->next;
    }
    return container(p, VALUE_TUPLE, first);
}

static node *parse_primary(parser *p) {
    if (p->at->kind == LEXEME_NUMBER) return literal(p, take(p)->constant);
    if (p->at->kind == LEXEME_STRING) {
        text joined = *take(p)->constant.text;
        while (p->at->kind == LEXEME_STRING) joined = text_join(p->m, joined, *take(p)->constant.text);
        joined.owner = NULL; /* or a render would append to the parsed template */
        return literal(p, value_string(p->m, joined));
    }
    if (parser_accept(p, "true") || parser_accept(p, "True")) return literal(p, value_boolean(true));
    if (parser_accept(p, "false") || parser_accept(p, "False")) return literal(p, value_boolean(false));
    if (parser_accept(p, "none") || parser_accept(p, "None")) return literal(p, (value){.kind = VALUE_NONE});
    if (parser_accept(p, "[")) return container(p, VALUE_LIST, parse_list(p, parse_expression, "]"));
    if (parser_accept(p, "{")) return container(p, VALUE_DICT, parse_list(p, parse_member, "}"));
    if (parser_accept(p, "(")) {
        node *inner = parser_sees(p, ")") ? container(p, VALUE_TUPLE, NULL) : parse_tuple(p, parse_expression);
        parser_expect(p, ")");
        return inner;
    }
    if (p->at->kind != LEXEME_WORD) fail_expecting(p, "", "an expression");
    node *name = literal(p, take(p)->constant);
    name->kind = NODE_NAME;
    return name;
}

static node *parse_bound(parser *p) {
    return parser_sees(p, ":") || parser_sees(p, "]") ? literal(p, (value){.kind = VALUE_NONE}) : parse_expression(p);
}

static node *parse_subscript(parser *p, node *object) {
    node *n = parser_node(p, NODE_INDEX, object);
    n->right = parser_sees(p, ":") ? parse_bound(p) : parse_expression(p);
    if (parser_accept(p, ":")) {
        n->kind = NODE_SLICE;
        n->items = n->right;
        n->items->next = parse_bound(p);
        if (parser_accept(p, ":")) n->items->next->next = parse_bound(p);
    }
    parser_expect(p, "]");
    return n;
}

static node *parse_postfix(parser *p) {
    node *n = parse_primary(p);
    for (;;) {
        if (parser_accept(p, "[")) {
            n = parse_subscript(p, n);
        } else if (parser_accept(p, "(")) {
            n = parser_node(p, NODE_CALL, n);
            n->items = parse_arguments(p, parse_argument);
        } else if (!parser_accept(p, ".")) {
            return n;
        } else if (p->at->kind == LEXEME_NUMBER) {
            n = binary(p, NODE_INDEX, 0, n, parse_primary);
        } else {
            n = parser_node(p, NODE_ATTRIBUTE, n);
            n->constant = parser_expect_name(p);
        }
    }
}

static node *parse_signed(parser *p) {
    bool is_negative = parser_accept(p, "-");
    if (!is_negative && !parser_accept(p, "+")) return parse_postfix(p);
    machine_enter(p->m);
    node *n = binary(p, NODE_BINARY, is_negative ? OP_SUBTRACT : OP_ADD, literal(p, value_integer(0)), parse_signed);
    machine_leave(p->m);
    return n;
}

node *parse_filters(parser *p, node *subject) {
    do {
        subject = parser_node(p, NODE_FILTER, subject);
        subject->constant = parser_expect_name(p);
        if (parser_accept(p, "(")) subject->items = parse_arguments(p, parse_argument);
    } while (parser_accept(p, "|"));
    return subject;
}

/* A test takes one argument without brackets: `x is divisibleby 3`. */
static bool sees_bare_argument(const parser *p) {
    if (p->at->kind == LEXEME_SYMBOL) return parser_sees(p, "[") || parser_sees(p, "{");
    return !parser_sees(p, "and") && !parser_sees(p, "or") && !parser_sees(p, "if") && !parser_sees(p, "else");
}

static node *parse_test(parser *p, node *subject) {
    bool is_negated = parser_accept(p, "not");
    node *n = parser_node(p, NODE_TEST, subject);
    n->constant = parser_expect_name(p);
    if (parser_accept(p, "(")) {
        n->items = parse_arguments(p, parse_argument);
    } else if (sees_bare_argument(p)) {
        n->items = parse_postfix(p);
    }
    return is_negated ? parser_node(p, NODE_NOT, n) : n;
}

static node *parse_filtered(parser *p) {
    node *n = parse_signed(p);
    for (;;) {
        if (parser_accept(p, "|")) {
            n = parse_filters(p, n);
        } else if (parser_accept(p, "is")) {
            n = parse_test(p, n);
        } else {
            return n;
        }
    }
}

enum { LEVEL_COMPARISON, LEVEL_SUM, LEVEL_CONCATENATION, LEVEL_PRODUCT, LEVEL_POWER, LEVEL_OPERAND };

static bool accept_operator(parser *p, int level, binary_op *op) {
    static const struct {
        const char *spelling;
        int level;
    } operators[] = {
        [OP_ADD] = {"+", LEVEL_SUM},
        [OP_SUBTRACT] = {"-", LEVEL_SUM},
        [OP_MULTIPLY] = {"*", LEVEL_PRODUCT},
        [OP_DIVIDE] = {"/", LEVEL_PRODUCT},
        [OP_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
        [OP_REMAINDER] = {"%", LEVEL_PRODUCT},
        [OP_POWER] = {"**", LEVEL_POWER},
        [OP_CONCATENATE] = {"~", LEVEL_CONCATENATION},
        [OP_EQUAL] = {"==", LEVEL_COMPARISON},
        [OP_UNEQUAL] = {"!=", LEVEL_COMPARISON},
        [OP_LESS] = {"<", LEVEL_COMPARISON},
        [OP_AT_MOST] = {"<=", LEVEL_COMPARISON},
        [OP_GREATER] = {">", LEVEL_COMPARISON},
        [OP_AT_LEAST] = {">=", LEVEL_COMPARISON},
        [OP_IN] = {"in", LEVEL_COMPARISON},
        [OP_NOT_IN] = {"not", LEVEL_COMPARISON},
    };
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].level != level || !parser_accept(p, operators[i].spelling)) continue;
        *op = (binary_op)i;
        if (*op == OP_NOT_IN) parser_expect(p, "in");
        return true;
    }
    return false;
}

/* All operators group to the left, `**` too. Comparisons chain: a < b < c becomes a < b and b < c. */
static node *parse_operators(parser *p, int level) {
    if (level == LEVEL_OPERAND) return parse_filtered(p);
    node *whole = parse_operators(p, level + 1);
    node *compared = NULL;
    binary_op op;
    while (accept_operator(p, level, &op)) {
        node *n = parser_node(p, NODE_BINARY, compared ? compared : whole);
        n->op = op;
        n->right = parse_operators(p, level + 1);
        if (compared) {
            whole = parser_node(p, NODE_AND, whole);
            whole->right = n;
        } else {
            whole = n;
        }
        if (level == LEVEL_COMPARISON) compared = n->right;
    }
    return whole;
}

/* Every recursion of the grammar passes through here, parse_signed or an `else`, so those three bound its depth. */
static node *parse_negation(parser *p) {
    machine_enter(p->m);
    node *n =
        parser_accept(p, "not") ? parser_node(p, NODE_NOT, parse_negation(p)) : parse_operators(p, LEVEL_COMPARISON);
    machine_leave(p->m);
    return n;
}

static node *parse_conjunction(parser *p) {
    node *n = parse_negation(p);
    while (parser_accept(p, "and")) n = binary(p, NODE_AND, 0, n, parse_negation);
    return n;
}

node *parse_disjunction(parser *p) {
    node *n = parse_conjunction(p);
    while (parser_accept(p, "or")) n = binary(p, NODE_OR, 0, n, parse_conjunction);
    return n;
}

node *parse_expression(parser *p) {
    node *n = parse_disjunction(p);
    while (parser_accept(p, "if")) {
        n = parser_node(p, NODE_CHOICE, n);
        n->condition = parse_disjunction(p);
        machine_enter(p->m);
        if (parser_accept(p, "else")) n->right = parse_expression(p);
        machine_leave(p->m);
    }
    return n;
}
