/* The tests that follow `is`. */
#include "text/jinja/builtins.h"

#define KIND(name) (1 << VALUE_##name)

/* Undefined counts, since it has a length of 0. */
enum { SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT) };

static value has_kind(machine *m, const arguments *a) {
    (void)m;
    return value_boolean(a->variant >> a->self.kind & 1);
}

static value is_constant(machine *m, const arguments *a) {
    (void)m;
    return value_boolean(a->self.kind == VALUE_BOOLEAN && a->self.integer == a->variant);
}

static value operand(machine *m, const arguments *a) {
    if (a->values[0].kind == VALUE_ABSENT) machine_fail(m, "the test needs an argument");
    return a->values[0];
}

static value compares(machine *m, const arguments *a) {
    return operator_apply(m, (binary_op)a->variant, a->self, operand(m, a));
}

static value is_same(machine *m, const arguments *a) {
    return value_boolean(a->self.kind == operand(m, a).kind && value_equals(m, a->self, a->values[0]));
}

/* The tests `even`, `odd` and `divisibleby`. The variant is the remainder wanted. */
static value has_remainder(machine *m, const arguments *a) {
    value remainder = operator_apply(m, OP_REMAINDER, a->self, a->count ? operand(m, a) : value_integer(2));
    return value_boolean(value_equals(m, remainder, value_integer(a->variant)));
}

#define KIND_TEST(test, kinds)                                                                                         \
    { .name = (test), .uses = AS_TEST, .function = has_kind, .variant = (kinds) }
#define COMPARISON(test, op)                                                                                           \
    {                                                                                                                  \
        .name = (test), .uses = AS_TEST, .function = compares, .variant = (op), .parameters = { "other" }              \
    }

const builtin predicate_builtins[] = {
    KIND_TEST("defined", ~KIND(UNDEFINED)),
    KIND_TEST("undefined", KIND(UNDEFINED)),
    KIND_TEST("none", KIND(NONE)),
    KIND_TEST("boolean", KIND(BOOLEAN)),
    KIND_TEST("integer", KIND(INTEGER)),
    KIND_TEST("float", KIND(REAL)),
    KIND_TEST("number", KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL)),
    KIND_TEST("string", KIND(STRING)),
    KIND_TEST("mapping", KIND(DICT)),
    KIND_TEST("sequence", SEQUENCES),
    KIND_TEST("iterable", SEQUENCES | KIND(GENERATOR)),
    KIND_TEST("callable", KIND(UNDEFINED) | KIND(MACRO) | KIND(BUILTIN)),
    {.name = "true", .uses = AS_TEST, .function = is_constant, .variant = true},
    {.name = "false", .uses = AS_TEST, .function = is_constant, .variant = false},
    {.name = "even", .uses = AS_TEST, .function = has_remainder, .variant = 0},
    {.name = "odd", .uses = AS_TEST, .function = has_remainder, .variant = 1},
    {.name = "divisibleby", .uses = AS_TEST, .function = has_remainder, .parameters = {"num"}},
    {.name = "sameas", .uses = AS_TEST, .function = is_same, .parameters = {"other"}},
    COMPARISON("in", OP_IN),
    COMPARISON("eq", OP_EQUAL),
    COMPARISON("==", OP_EQUAL),
    COMPARISON("equalto", OP_EQUAL),
    COMPARISON("ne", OP_UNEQUAL),
    COMPARISON("!=", OP_UNEQUAL),
    COMPARISON("lt", OP_LESS),
    COMPARISON("<", OP_LESS),
    COMPARISON("lessthan", OP_LESS),
    COMPARISON("le", OP_AT_MOST),
    COMPARISON("<=", OP_AT_MOST),
    COMPARISON("gt", OP_GREATER),
    COMPARISON(">", OP_GREATER),
    COMPARISON("greaterthan", OP_GREATER),
    COMPARISON("ge", OP_AT_LEAST),
    COMPARISON(">=", OP_AT_LEAST),
    {0},
};
