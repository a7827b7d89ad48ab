/* Filters, tests, methods and functions, and how a call's arguments reach them. Private to this module. */
#pragma once

#include "text/jinja/operators.h"

enum { MOST_ARGUMENTS = 32, MOST_PARAMETERS = 4 };

typedef struct {
    value self; /* what is filtered or tested, or whose method this is */
    size_t count;
    value values[MOST_ARGUMENTS];
    const text *names[MOST_ARGUMENTS]; /* NULL for a positional argument; those come first */
    int variant;                       /* copied from the builtin that is called */
} arguments;

enum {
    AS_FILTER = 1,
    AS_TEST = 2,
    AS_FUNCTION = 4,
    ON_STRING = 8,
    ON_DICT = 16,
    ON_LOOP = 32,
    ON_LIST = 64,
    VARIADIC = 128
};

/* `function` finds its arguments in the order of `parameters`, absent where not passed. A VARIADIC one gets them as
 * they were written. `variant` lets one function serve several names. A table ends with a NULL name. */
typedef struct {
    const char *name;
    unsigned uses;
    value (*function)(machine *m, const arguments *a);
    int variant;
    const char *parameters[MOST_PARAMETERS];
} builtin;

typedef struct bound_builtin {
    const builtin *builtin;
    value self;
} bound_builtin;

extern const builtin string_builtins[], sequence_builtins[], predicate_builtins[], general_builtins[];

/* Both return VALUE_ABSENT for an unknown name. */
value builtin_find_function(machine *m, slice name);
value builtin_find_method(machine *m, value self, slice name);
/* Calls a filter or a test by name. */
value builtin_apply(machine *m, unsigned use, text name, const arguments *a);
value builtin_call(machine *m, const builtin *b, const arguments *a);
/* Puts each argument at its parameter's index in `out`, which must start as all VALUE_ABSENT. */
void arguments_bind(machine *m, const arguments *a, slice callee, const slice *parameters, size_t count, value *out);

value builtin_join(machine *m, const list *items, text separator);
