/* Binary operators, as in Python, except that integers have 64 bits and overflow is an error. */
#include "text/jinja/operators.h"

#include <math.h>

static bool power_overflows(int64_t base, int64_t exponent, int64_t *out) {
    for (*out = 1; exponent; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*out, base, out)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Division rounds down, so a remainder takes the divisor's sign. */
static bool integer_overflows(binary_op op, int64_t a, int64_t b, int64_t *out) {
    if (op == OP_ADD) return __builtin_add_overflow(a, b, out);
    if (op == OP_SUBTRACT) return __builtin_sub_overflow(a, b, out);
    if (op == OP_MULTIPLY) return __builtin_mul_overflow(a, b, out);
    if (op == OP_POWER) return power_overflows(a, b, out);
    if (!b || (a == INT64_MIN && b == -1)) return true;
    bool rounded_up = a % b && (a < 0) != (b < 0);
    *out = op == OP_REMAINDER ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return false;
}

static double real_result(binary_op op, double a, double b) {
    if (op == OP_ADD) return a + b;
    if (op == OP_SUBTRACT) return a - b;
    if (op == OP_MULTIPLY) return a * b;
    if (op == OP_DIVIDE) return a / b;
    if (op == OP_POWER) return pow(a, b);
    double remainder = fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    return op == OP_REMAINDER ? remainder : round((a - remainder) / b);
}

static value calculate(machine *m, binary_op op, value a, value b) {
    double x = value_as_real(m, a);
    double y = value_as_real(m, b);
    if (op >= OP_DIVIDE && op <= OP_REMAINDER && y == 0) machine_fail(m, "division by zero");
    value result = value_integer(0);
    if (!value_is_whole(a) || !value_is_whole(b) || op == OP_DIVIDE || (op == OP_POWER && y < 0)) {
        result = value_real(real_result(op, x, y));
    } else if (integer_overflows(op, a.integer, b.integer, &result.integer)) {
        machine_fail(m, "the result does not fit in 64 bits");
    }
    result.is_data = a.is_data || b.is_data;
    return result;
}

static void extend(machine *m, list *l, const list *more) {
    for (size_t i = 0; i < more->count; i++) list_add(m, l, more->items[i]);
}

static value add_lists(machine *m, value a, value b) {
    if (a.kind != b.kind) value_refuse(m, "cannot add a sequence and", b);
    value sum = value_container(m, a.kind);
    extend(m, sum.list, a.list);
    extend(m, sum.list, b.list);
    return sum;
}

static value repeat(machine *m, value item, int64_t count) {
    bool is_string = item.kind == VALUE_STRING;
    value items = value_container(m, item.kind);
    builder out = {0};
    for (int64_t i = 0; i < count; i++) {
        machine_spend(m, 1);
        if (is_string) {
            builder_add(m, &out, *item.text);
        } else {
            extend(m, items.list, item.list);
        }
    }
    return is_string ? value_string(m, builder_text(&out)) : items;
}

static bool contains(machine *m, value container, value item) {
    if (container.kind == VALUE_STRING) return text_find(m, *container.text, 0, value_as_text(m, item)) != NOT_FOUND;
    if (container.kind == VALUE_DICT) return dict_get(m, container.list, item).kind != VALUE_ABSENT;
    const list *items = value_items(m, container);
    for (size_t i = 0; i < items->count; i++) {
        if (value_equals(m, items->items[i], item)) return true;
    }
    return false;
}

static bool holds(machine *m, binary_op op, value a, value b) {
    if (op == OP_EQUAL || op == OP_UNEQUAL) return value_equals(m, a, b) == (op == OP_EQUAL);
    if (op == OP_IN || op == OP_NOT_IN) return contains(m, b, a) == (op == OP_IN);
    int order = value_compare(m, a, b);
    if (order == 0) return op == OP_AT_MOST || op == OP_AT_LEAST;
    return (order < 0) == (op == OP_LESS || op == OP_AT_MOST);
}

static bool can_repeat(value v) {
    return v.kind == VALUE_STRING || value_is_list(v);
}

value operator_apply(machine *m, binary_op op, value a, value b) {
    if (op >= OP_EQUAL) return value_boolean(holds(m, op, a, b));
    if (op == OP_CONCATENATE) return value_string(m, text_join(m, value_to_text(m, a), value_to_text(m, b)));
    if (op == OP_ADD && a.kind == VALUE_STRING) return value_string(m, text_join(m, *a.text, value_as_text(m, b)));
    if (op == OP_ADD && value_is_list(a)) return add_lists(m, a, b);
    if (op == OP_MULTIPLY && can_repeat(a)) return repeat(m, a, value_as_integer(m, b));
    if (op == OP_MULTIPLY && can_repeat(b)) return repeat(m, b, value_as_integer(m, a));
    if (op == OP_REMAINDER && a.kind == VALUE_STRING) machine_fail(m, "formatting with %% is not supported");
    return calculate(m, op, a, b);
}
