/* Finds a template's dialect by having it print a call, and reading that back. Tags in its text prove little: many
 * families share <tool_call>, and write different things inside it. */
#include "text/reply/reader.h"

#include <string.h>

/* reply.cmake defines DIALECTS as EACH(NAME) for each file in formats/. */
#define EACH(name) extern const dialect name##_dialect;
DIALECTS
#undef EACH
#define EACH(name) &name##_dialect,
const dialect *const dialects[] = {DIALECTS};
#undef EACH
const size_t dialect_count = COUNT_OF(dialects);

static const dialect plain_dialect = {.name = "plain", THINK_TAGS, .forced_close = "\n</think>\n\n"};

#define FUNCTION "probe_function"
#define QUESTION "probe question"
#define ANSWER "probe answer"
#define VALUE "probe, value"

typedef struct {
    json_t *arguments;
    json_t *schemas;       /* as the grammar and the parser take tools */
    json_t *variables;     /* with the tools as clients send them */
    jinja_output answered; /* a question and a plain answer, as the template prints them */
    jinja_output called;   /* the same question and a call */
    size_t answer_offset;  /* where the answer stands in `answered`, or 0 */
    slice turn;            /* of `called`, from the question to the end of the call's turn */
} probe;

static size_t find_text(const jinja_output *out, size_t from, const char *text) {
    const char *found = out->text.data ? strstr(out->text.data + from, text) : NULL;
    return found ? (size_t)(found - out->text.data) : SIZE_MAX;
}

/* Releases `messages`. The output is empty if the template refuses them. */
static jinja_output render(const chat *c, const probe *p, json_t *messages) {
    jinja_output out = {0};
    error refusal;
    if (messages) chat_render(c, &(chat_request){.messages = messages, .variables = p->variables}, &out, &refusal);
    json_decref(messages);
    return out;
}

static json_t *message_of(const char *role, const char *content) {
    return json_pack("{ss ss}", "role", role, "content", content);
}

/* Cuts `text` at `end`, if it holds that. */
static void cut_at(slice *text, slice end) {
    const char *found = end.size ? memmem(text->data, text->size, end.data, end.size) : NULL;
    if (found) text->size = (size_t)(found - text->data);
}

static void find_turn(probe *p, const tokenizer *t) {
    size_t answer = find_text(&p->answered, 0, ANSWER);
    size_t value = find_text(&p->called, 0, VALUE);
    size_t question = find_text(&p->called, 0, QUESTION);
    if (answer != SIZE_MAX) p->answer_offset = answer;
    if (value == SIZE_MAX || question > value) return;

    slice rest = slice_from(slice_of_buffer(&p->called.text), value);
    if (p->answer_offset) cut_at(&rest, slice_trimmed(slice_of(p->answered.text.data + answer + strlen(ANSWER))));
    const token_list *ends = &tokenizer_facts(t)->ends;
    for (size_t i = 0; i < ends->count; i++) cut_at(&rest, tokenizer_spelling(t, ends->ids[i]));
    p->turn = (slice){.data = p->called.text.data + question, .size = value - question + rest.size};
}

static probe probe_open(const chat *c, const tokenizer *t) {
    probe p = {.arguments = json_pack("{si s[ss] ss}", "count", 2, "items", "a", "b", "text", VALUE)};
    json_t *schema =
        json_pack("{ss s{s{ss ss} s{ss ss s{ss}} s{ss ss}} s[s]}", "type", "object", "properties", "count", "type",
                  "integer", "description", "A count.", "items", "type", "array", "description", "Items.", "items",
                  "type", "string", "text", "type", "string", "description", "A text.", "required", "text");
    p.schemas = json_pack("{so}", FUNCTION, schema);
    p.variables =
        json_pack("{sb s[{ss s{ss ss sO}}]}", "add_generation_prompt", false, "tools", "type", "function", "function",
                  "name", FUNCTION, "description", "Probes.", "parameters", json_object_get(p.schemas, FUNCTION));
    p.answered = render(c, &p, json_pack("[oo]", message_of("user", QUESTION), message_of("assistant", ANSWER)));
    /* Mistral's templates refuse an id that is not nine letters and digits. */
    json_t *caller = json_pack("{ss ss s[{ss ss s{ss sO}}]}", "role", "assistant", "content", "", "tool_calls", "id",
                               "probe0001", "type", "function", "function", "name", FUNCTION, "arguments", p.arguments);
    p.called = render(c, &p, json_pack("[oo]", message_of("user", QUESTION), caller));
    find_turn(&p, t);
    return p;
}

static void probe_close(probe *p) {
    json_decref(p->arguments);
    json_decref(p->schemas);
    json_decref(p->variables);
    jinja_output_free(&p->answered);
    jinja_output_free(&p->called);
}

/* Some templates list the tools only in a system message that the client gave, or before a prompt to answer. */
static bool offers_tools(const chat *c, probe *p) {
    if (find_text(&p->answered, 0, FUNCTION) != SIZE_MAX) return true;
    json_object_set_new(p->variables, "add_generation_prompt", json_true());
    jinja_output out = render(c, p, json_pack("[oo]", message_of("system", "Help."), message_of("user", QUESTION)));
    bool offers = find_text(&out, 0, FUNCTION) != SIZE_MAX;
    jinja_output_free(&out);
    return offers;
}

/* ---- Reading the call back. */

/* How well a dialect fits the printed call, worst first. With the best, a forced call is spelt as the template spells
 * it. */
typedef enum { NO_FIT, READS_BACK, MATCHES_GRAMMAR } fit;

static bool grammar_writes(const probe *p, const dialect *d, slice text) {
    error refusal;
    grammar *g = grammar_compile(&(grammar_source){.tools = p->schemas, .syntax = &d->calls}, &refusal);
    if (!g) return false;
    matcher m;
    matcher_start(&m, g);
    const char *open = d->calls.group_open; /* `text` starts after its white space */
    if (open) matcher_advance(&m, (slice){.data = open, .size = leading_space(slice_of(open))});
    for (size_t i = 0; i < text.size && !matcher_may_end(&m); i++) {
        if (!matcher_advance(&m, (slice){.data = text.data + i, .size = 1})) break;
    }
    bool writes = matcher_may_end(&m);
    grammar_destroy(g);
    return writes;
}

/* Reads the call at offset `at` of p->turn. One with no opening marker must start where a plain answer would, or the
 * template has wrapped it in something unknown. */
static fit read_back_at(const probe *p, const dialect *d, size_t at) {
    slice text = slice_from(p->turn, at);
    bool stands_as_answer = text.data == p->called.text.data + p->answer_offset;
    call c = call_read(&(call_text){.dialect = d, .tools = p->schemas, .text = text, .ends_turn = true});
    json_t *arguments = c.is_call && !c.failed ? json_loadb(c.arguments.data, c.arguments.size, 0, NULL) : NULL;
    bool is_same = slice_is(slice_of_buffer(&c.name), FUNCTION) && json_equal(arguments, p->arguments);
    json_decref(arguments);
    call_free(&c);
    if (!is_same || !c.is_native) return NO_FIT;
    if (!c.is_opened && (d->calls.group_open || d->calls.call_open || !stands_as_answer)) return NO_FIT;
    if (grammar_writes(p, d, text)) return MATCHES_GRAMMAR;
    return c.is_opened ? READS_BACK : NO_FIT;
}

/* Where `part` last starts in `text`, or else the end. */
static size_t find_last(slice text, slice part) {
    for (slice before = text; before.size; before.size--) {
        if (slice_ends_with(before, part)) return before.size - part.size;
    }
    return text.size;
}

/* Tools may be described between the question and the call, so the markers that are tried are the last before the
 * name. */
static fit read_back(const probe *p, const dialect *d) {
    const char *openers[MOST_OPENERS];
    call_list_openers(&d->calls, openers);
    slice head = p->turn;
    cut_at(&head, slice_of(VALUE));
    head.size = find_last(head, slice_of(FUNCTION));
    fit best = NO_FIT;
    for (size_t i = 0; i < MOST_OPENERS; i++) {
        size_t at = find_last(head, marker_text(openers[i]));
        fit own = at < head.size ? read_back_at(p, d, at) : NO_FIT;
        best = MAX(best, own);
    }
    return best;
}

static const dialect *find_by_call(const probe *p) {
    const dialect *found = NULL;
    fit best = NO_FIT;
    for (size_t i = 0; i < dialect_count; i++) {
        fit own = read_back(p, dialects[i]);
        if (own <= best) continue;
        best = own;
        found = dialects[i];
    }
    return found;
}

/* ---- A template that prints no call. */

static bool mentions(const chat *c, const probe *p, const char *text) {
    return text && (slice_holds(chat_source(c), slice_of(text)) || find_text(&p->answered, 0, text) != SIZE_MAX);
}

static const dialect *find_by_hints(const chat *c, const probe *p) {
    for (size_t i = 0; i < dialect_count; i++) {
        if (mentions(c, p, dialects[i]->template_hints[0]) && mentions(c, p, dialects[i]->template_hints[1]))
            return dialects[i];
    }
    return NULL;
}

/* A template whose calls are unknown may still think as a known family does. */
static dialect find_by_thought(const chat *c, const probe *p) {
    for (size_t i = 0; i < dialect_count; i++) {
        dialect d = *dialects[i];
        if (!mentions(c, p, d.thought_open) || strcmp(d.thought_open, plain_dialect.thought_open) == 0) continue;
        d.name = plain_dialect.name;
        d.calls = plain_dialect.calls;
        return d;
    }
    return plain_dialect;
}

dialect dialect_recognise(const chat *c, const tokenizer *t, const char **tool_fault) {
    if (!c) {
        *tool_fault = "the model has no chat template";
        return (dialect){.name = plain_dialect.name};
    }
    probe p = probe_open(c, t);
    const dialect *found = p.turn.size ? find_by_call(&p) : find_by_hints(c, &p);
    dialect d = found ? *found : find_by_thought(c, &p);
    if (!mentions(c, &p, d.thought_open) && !mentions(c, &p, d.thought_close)) d.thought_open = d.thought_close = NULL;

    *tool_fault = NULL;
    if (!found) *tool_fault = "the chat template has no known way to make a tool call, so calls stay in the content";
    if (!offers_tools(c, &p)) *tool_fault = "the chat template does not show tools to the model";
    probe_close(&p);
    return d;
}
