/* Runs a template's tree. Private to this module. */
#pragma once

#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

/* A `set` writes to the innermost scope. The template, an iteration of a loop, a macro and a captured body each have
 * one. */
typedef struct scope {
    struct scope *outer;
    list variables;
    bool was_read; /* one of its variables was looked up; see execute_for */
} scope;

typedef struct closure {
    const node *definition;
    scope *outer;
} closure;

scope *scope_create(machine *m, scope *outer);
value interpreter_evaluate(machine *m, scope *s, const node *expression);
void interpreter_print(machine *m, scope *s, const node *statements, jinja_output *out);
/* What a chain of statements prints. */
text interpreter_capture(machine *m, scope *s, const node *statements);
