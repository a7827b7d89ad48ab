/* Operators and subscripts. Private to this module. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_REMAINDER,
    OP_POWER,
    OP_CONCATENATE,
    OP_EQUAL, /* comparisons from here on */
    OP_UNEQUAL,
    OP_LESS,
    OP_AT_MOST,
    OP_GREATER,
    OP_AT_LEAST,
    OP_IN,
    OP_NOT_IN
} binary_op;

value operator_apply(machine *m, binary_op op, value a, value b);

/* `object.name` prefers a method to a key, and `object[key]` a key to a method. */
value operator_attribute(machine *m, value object, value name);
value operator_index(machine *m, value object, value key);
/* The bounds are start, stop and step, each of which may be none. */
value operator_slice(machine *m, value object, const value bounds[3]);
