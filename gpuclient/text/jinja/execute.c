/* Statements to text. */
#include "text/jinja/interpreter.h"

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static flow execute_all(machine *m, scope *s, const node *statements, builder *out);

static void assign(machine *m, scope *s, const node *target, value v) {
    if (target->kind == NODE_NAME) {
        dict_set(m, &s->variables, target->constant, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        value object = interpreter_evaluate(m, s, target->left);
        if (object.kind != VALUE_NAMESPACE)
            value_refuse(m, "only a namespace's members can be set, not those of", object);
        dict_set(m, object.list, target->constant, v);
        m->writes++;
    } else {
        const list *items = value_items(m, v);
        const node *part = target->items;
        size_t count = 0;
        for (; part && count < items->count; part = part->next) assign(m, s, part, items->items[count++]);
        if (part || count < items->count) machine_fail(m, "cannot unpack %zu values into these names", items->count);
    }
}

static const list *items_to_visit(machine *m, scope *inner, const node *n) {
    value visited = interpreter_evaluate(m, inner, n->right);
    /* value_items would count a step for each item of a list, though the loop may end early. */
    const list *items = value_is_list(visited) ? visited.list : value_items(m, visited);
    if (!n->condition) return items;
    list *kept = value_container(m, VALUE_LIST).list;
    for (size_t i = 0; i < items->count; i++) {
        assign(m, inner, n->left, items->items[i]);
        if (value_is_true(interpreter_evaluate(m, inner, n->condition))) list_add(m, kept, items->items[i]);
    }
    return kept;
}

/* An iteration that reads no variable of the loop and changes nothing would be the same for every later item, so it
 * ends the loop. Templates that cannot count on `break` set a flag and idle through the rest, which takes quadratic
 * time. */
static flow execute_for(machine *m, scope *s, const node *n, builder *out) {
    static const text loop_name = {.data = "loop", .size = 4};
    scope *inner = scope_create(m, s);
    loop_state *loop = machine_alloc(m, sizeof *loop);
    loop->items = items_to_visit(m, inner, n);
    if (!loop->items->count) return execute_all(m, scope_create(m, s), n->otherwise, out);

    for (size_t i = 0; i < loop->items->count; i++) {
        m->line = n->line;
        loop->index = i;
        inner->variables.count = 0;
        dict_set(m, &inner->variables, (value){.kind = VALUE_STRING, .text = &loop_name},
                 (value){.kind = VALUE_LOOP, .loop = loop});
        assign(m, inner, n->left, loop->items->items[i]);

        size_t printed_bytes = out->size;
        uint64_t writes = m->writes;
        inner->was_read = false;
        if (execute_all(m, inner, n->body, out) == FLOW_BREAK) break;
        bool has_effect = out->size != printed_bytes || m->writes != writes;
        if (!has_effect && !inner->was_read && n->left->kind == NODE_NAME) break;
    }
    return FLOW_ON;
}

static flow execute(machine *m, scope *s, const node *n, builder *out) {
    m->line = n->line;
    switch (n->kind) {
    case NODE_PRINT:
        builder_add(m, out, value_to_text(m, interpreter_evaluate(m, s, n->right)));
        return FLOW_ON;
    case NODE_SET:
        assign(m, s, n->left, interpreter_evaluate(m, s, n->right));
        return FLOW_ON;
    case NODE_MACRO: {
        closure macro = {.definition = n, .outer = s};
        dict_set(m, &s->variables, n->constant,
                 (value){.kind = VALUE_MACRO, .macro = machine_keep(m, &macro, sizeof macro)});
        return FLOW_ON;
    }
    case NODE_IF:
        return execute_all(m, s, value_is_true(interpreter_evaluate(m, s, n->condition)) ? n->body : n->otherwise, out);
    case NODE_FOR:
        return execute_for(m, s, n, out);
    default:
        return n->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static flow execute_all(machine *m, scope *s, const node *statements, builder *out) {
    machine_enter(m);
    flow next = FLOW_ON;
    for (const node *n = statements; n && next == FLOW_ON; n = n->next) next = execute(m, s, n, out);
    machine_leave(m);
    return next;
}

void interpreter_print(machine *m, scope *s, const node *statements, jinja_output *out) {
    execute_all(m, s, statements, &(builder){.sink = out});
}

text interpreter_capture(machine *m, scope *s, const node *statements) {
    builder out = {0};
    execute_all(m, s, statements, &out);
    return builder_text(&out);
}
