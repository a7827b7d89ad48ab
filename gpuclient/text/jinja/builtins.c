/* Finds a builtin by name, and binds its arguments. */
#include "text/jinja/builtins.h"

static const builtin *find(machine *m, unsigned use, slice name) {
    static const builtin *const tables[] = {predicate_builtins, string_builtins, sequence_builtins, general_builtins};
    machine_spend(m, 4);
    for (size_t i = 0; name.size && i < COUNT_OF(tables); i++) {
        for (const builtin *b = tables[i]; b->name; b++) {
            if ((b->uses & use) && *b->name == *name.data && slice_is(name, b->name)) return b;
        }
    }
    return NULL;
}

static value find_bound(machine *m, unsigned use, slice name, value self) {
    bound_builtin bound = {.builtin = use ? find(m, use, name) : NULL, .self = self};
    if (!bound.builtin) return (value){.kind = VALUE_ABSENT};
    return (value){.kind = VALUE_BUILTIN, .builtin = machine_keep(m, &bound, sizeof bound)};
}

value builtin_find_function(machine *m, slice name) {
    return find_bound(m, AS_FUNCTION, name, (value){.kind = VALUE_NONE});
}

value builtin_find_method(machine *m, value self, slice name) {
    static const unsigned uses[VALUE_BUILTIN + 1] = {
        [VALUE_STRING] = ON_STRING, [VALUE_LIST] = ON_LIST, [VALUE_DICT] = ON_DICT, [VALUE_LOOP] = ON_LOOP};
    return find_bound(m, uses[self.kind], name, self);
}

/* An unknown name fails here and not in the parser, so that a branch which is never taken does no harm. */
value builtin_apply(machine *m, unsigned use, text name, const arguments *a) {
    const builtin *b = find(m, use, text_bytes(name));
    if (!b) machine_fail(m, "the %s '%.*s' is not supported", use == AS_TEST ? "test" : "filter", SLICE_ARGS(name));
    return builtin_call(m, b, a);
}

void arguments_bind(machine *m, const arguments *a, slice callee, const slice *parameters, size_t count, value *out) {
    for (size_t i = 0; i < a->count; i++) {
        const text *name = a->names[i];
        size_t index = name ? 0 : i;
        while (name && index < count && text_compare(m, *name, text_of(parameters[index], false)) != 0) index++;
        if (index >= count && name)
            machine_fail(m, "'%.*s' has no parameter '%.*s'", SLICE_ARGS(callee), SLICE_ARGS(*name));
        if (index >= count) machine_fail(m, "'%.*s' takes at most %zu arguments", SLICE_ARGS(callee), count);
        if (out[index].kind != VALUE_ABSENT) machine_fail(m, "'%.*s' got an argument twice", SLICE_ARGS(callee));
        out[index] = a->values[i];
    }
}

value builtin_call(machine *m, const builtin *b, const arguments *a) {
    arguments bound = {.self = a->self};
    if (b->uses & VARIADIC) {
        bound = *a;
    } else {
        slice parameters[MOST_PARAMETERS];
        while (bound.count < MOST_PARAMETERS && b->parameters[bound.count]) {
            parameters[bound.count] = slice_of(b->parameters[bound.count]);
            bound.count++;
        }
        arguments_bind(m, a, slice_of(b->name), parameters, bound.count, bound.values);
    }
    bound.variant = b->variant;
    machine_enter(m);
    value result = b->function(m, &bound);
    machine_leave(m);
    return result;
}
