/* Expressions to values. */
#include "text/jinja/interpreter.h"

scope *scope_create(machine *m, scope *outer) {
    scope *s = machine_alloc(m, sizeof *s);
    s->outer = outer;
    return s;
}

static value look_up(machine *m, scope *s, value name) {
    for (; s; s = s->outer) {
        value found = dict_get(m, &s->variables, name);
        if (found.kind == VALUE_ABSENT) continue;
        s->was_read = true;
        return found;
    }
    value function = builtin_find_function(m, text_bytes(*name.text));
    return function.kind == VALUE_ABSENT ? value_undefined(name) : function;
}

static value make_container(machine *m, scope *s, const node *n) {
    value made = value_container(m, n->constant.kind);
    for (const node *item = n->items; item; item = item->next) {
        value v = interpreter_evaluate(m, s, item);
        if (made.kind == VALUE_DICT) {
            item = item->next;
            dict_set(m, made.list, v, interpreter_evaluate(m, s, item));
        } else {
            list_add(m, made.list, v);
        }
    }
    return made;
}

static value call_macro(machine *m, const closure *macro, const arguments *a) {
    const node *definition = macro->definition;
    slice names[MOST_ARGUMENTS];
    value values[MOST_ARGUMENTS] = {0};
    size_t count = 0;
    for (const node *n = definition->items; n; n = n->next) names[count++] = text_bytes(*n->constant.text);
    arguments_bind(m, a, text_bytes(*definition->constant.text), names, count, values);

    scope *inner = scope_create(m, macro->outer);
    size_t index = 0;
    for (const node *n = definition->items; n; n = n->next) {
        value v = values[index++];
        if (v.kind == VALUE_ABSENT)
            v = n->right ? interpreter_evaluate(m, inner, n->right) : value_undefined(n->constant);
        dict_set(m, &inner->variables, n->constant, v);
    }
    return value_string(m, interpreter_capture(m, inner, definition->body));
}

/* Evaluates a slice, call, filter or test. It is never inlined, so that other nodes recurse without `arguments` on the
 * stack. */
__attribute__((noinline)) static value apply(machine *m, scope *s, const node *n, value left) {
    arguments a = {.self = left};
    for (const node *item = n->items; item; item = item->next) {
        bool is_named = item->kind == NODE_KEYWORD;
        a.names[a.count] = is_named ? item->constant.text : NULL;
        a.values[a.count] = interpreter_evaluate(m, s, is_named ? item->right : item);
        a.count++;
    }
    if (n->kind == NODE_SLICE) return operator_slice(m, left, a.values);
    if (n->kind != NODE_CALL)
        return builtin_apply(m, n->kind == NODE_TEST ? AS_TEST : AS_FILTER, *n->constant.text, &a);
    if (left.kind == VALUE_MACRO) return call_macro(m, left.macro, &a);
    if (left.kind == VALUE_UNDEFINED && n->left->kind == NODE_ATTRIBUTE)
        machine_fail(m, "the method '%.*s' is not supported on this value", SLICE_ARGS(*n->left->constant.text));
    if (left.kind != VALUE_BUILTIN) value_refuse(m, "cannot call", left);
    a.self = left.builtin->self;
    return builtin_call(m, left.builtin->builtin, &a);
}

/* Evaluates a node whose left operand has been evaluated. */
static value continue_from(machine *m, scope *s, const node *n, value left) {
    switch (n->kind) {
    case NODE_ATTRIBUTE:
        return operator_attribute(m, left, n->constant);
    case NODE_INDEX:
        return operator_index(m, left, interpreter_evaluate(m, s, n->right));
    case NODE_BINARY:
        return operator_apply(m, n->op, left, interpreter_evaluate(m, s, n->right));
    case NODE_AND:
        return value_is_true(left) ? interpreter_evaluate(m, s, n->right) : left;
    case NODE_OR:
        return value_is_true(left) ? left : interpreter_evaluate(m, s, n->right);
    case NODE_NOT:
        return value_boolean(!value_is_true(left));
    default:
        return apply(m, s, n, left);
    }
}

static value evaluate(machine *m, scope *s, const node *n) {
    switch (n->kind) {
    case NODE_LITERAL:
        return n->constant;
    case NODE_NAME:
        return look_up(m, s, n->constant);
    case NODE_CONTAINER:
        return make_container(m, s, n);
    case NODE_CAPTURE:
        return value_string(m, interpreter_capture(m, scope_create(m, s), n->body));
    case NODE_CHOICE: {
        const node *chosen = value_is_true(interpreter_evaluate(m, s, n->condition)) ? n->left : n->right;
        return chosen ? interpreter_evaluate(m, s, chosen) : (value){.kind = VALUE_UNDEFINED};
    }
    default:
        return continue_from(m, s, n, interpreter_evaluate(m, s, n->left));
    }
}

value interpreter_evaluate(machine *m, scope *s, const node *expression) {
    uint32_t outer_line = m->line;
    m->line = expression->line;
    machine_enter(m);
    value result = evaluate(m, s, expression);
    machine_leave(m);
    m->line = outer_line;
    return result;
}
