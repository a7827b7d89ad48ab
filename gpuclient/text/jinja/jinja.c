/* The public calls. Each runs on a machine of its own. */
#include "text/jinja/interpreter.h"
#include "text/jinja/watch.h"

#include <stdlib.h>

struct jinja {
    machine machine; /* owns the tree */
    slice source;    /* only while parsing */
    const node *statements;
};

typedef struct {
    const jinja *template;
    const jinja_input *input;
    jinja_output *out;
    const jinja_watch *lost;
} rendering;

typedef struct {
    const json_t *json;
    buffer *out;
} printing;

static void parse(machine *m, void *argument) {
    jinja *j = argument;
    j->statements = syntax_parse(m, j->source);
}

jinja *jinja_parse(slice source, error *err) {
    if (source.size > JINJA_MOST_SOURCE_BYTES) {
        error_set(err, "the template is longer than %s", size_format(JINJA_MOST_SOURCE_BYTES).text);
        return NULL;
    }
    jinja *j = alloc_zeroed(sizeof *j, err);
    if (!j) return NULL;
    j->source = source;
    if (machine_run(&j->machine, parse, j, err)) return j;
    jinja_destroy(j);
    return NULL;
}

void jinja_destroy(jinja *j) {
    if (!j) return;
    machine_free(&j->machine);
    free(j);
}

static scope *scope_of(machine *m, scope *outer, const json_t *variables, bool is_data, const char *const *words) {
    scope *s = scope_create(m, outer);
    if (variables) s->variables = *value_as_dict(m, value_from_json(m, variables, is_data, words));
    return s;
}

static void render(machine *m, void *argument) {
    rendering *r = argument;
    watcher_start(m, r->input->watches, r->input->watch_count);
    scope *data = scope_of(m, NULL, r->input->data, true, r->input->trusted_words);
    buffer_append(&r->out->text, "", 0); /* so that an empty output is still a string */
    buffer_append(&r->out->is_data, "", 0);
    if (r->out->text.failed || r->out->is_data.failed) machine_fail(m, "out of memory");
    interpreter_print(m, scope_of(m, data, r->input->trusted, false, NULL), r->template->statements, r->out);
    r->lost = watcher_first_lost(m, r->out);
}

bool jinja_render(const jinja *j, const jinja_input *input, jinja_output *out, const jinja_watch **lost, error *err) {
    time_t seconds = time(NULL);
    struct tm local = {0};
    localtime_r(&seconds, &local);
    machine m = {.now = input->now ? input->now : &local};
    *out = (jinja_output){0};
    rendering r = {.template = j, .input = input, .out = out};
    bool ok = machine_run(&m, render, &r, err);
    if (lost) *lost = r.lost;
    machine_free(&m);
    if (!ok) jinja_output_free(out);
    return ok;
}

void jinja_output_free(jinja_output *out) {
    buffer_free(&out->text);
    buffer_free(&out->is_data);
}

static void print_json(machine *m, void *argument) {
    const printing *p = argument;
    json_style style = {.item_separator = text_of(slice_of(", "), ORIGIN_DATA),
                        .key_separator = text_of(slice_of(": "), ORIGIN_DATA)};
    text printed = value_to_json(m, value_from_json(m, p->json, true, NULL), &style);
    buffer_append(p->out, printed.data, printed.size);
}

bool jinja_print_json(const json_t *json, buffer *out, error *err) {
    machine m = {0};
    bool ok = machine_run(&m, print_json, &(printing){.json = json, .out = out}, err);
    machine_free(&m);
    return ok;
}
