/* The input is what a model says, in each family's syntax of thoughts and calls. The fixture checks that events are
 * valid UTF-8 and in order. Every call must be whole, with a JSON object for its arguments, and the events must not
 * depend on how the text is cut into tokens. */
#include "fuzz/fuzz.h"
#include "unit/call_fixture.h"

static const char tools[] =
    "[{'function': {'name': 'f', 'parameters': {'properties': {'s': {'type': 'string'}, 'n': {'type': 'number'},"
    " 'l': {'type': 'array'}, 'o': {'type': ['object', 'null']}, 'b': {'type': 'boolean'}}}}}]";

typedef struct {
    speaker speaker;
    chat_prompt prompt;
    json_t *tools;
} family;

static void open_family(family *f, const char *template_source) {
    f->speaker = speaker_open(template_source, NULL);
    f->tools = json_of(tools);
    json_t *messages = json_of("[{'role': 'user', 'content': 'Hi'}]");
    error err;
    CHECK_OK(chat_prepare(f->speaker.chat, &(chat_request){.messages = messages}, &f->prompt, &err), err);
    json_decref(messages);
}

static void check_arguments(const transcript *t) {
    for (size_t i = 0; i < json_array_size(t->events); i++) {
        if (event_kind(t, i) != 'B') continue;
        CHECK(i + 2 < json_array_size(t->events) && event_kind(t, i + 2) == 'E');
        slice text = event_text(t, i + 1);
        json_error_t fault;
        json_t *value = json_loadb(text.data, text.size, JSON_ALLOW_NUL, &fault);
        enum json_error_code code = value ? json_error_unknown : json_error_code(&fault);
        /* These are JSON, though not to jansson. */
        bool is_unusual = code == json_error_null_byte_in_key || code == json_error_numeric_overflow;
        if (!json_is_object(value) && !is_unusual) FAIL("%s: %s", text.data, fault.text);
        json_decref(value);
    }
}

static void hear_as_tokens(const family *f, slice text) {
    error err;
    token_list script = {0};
    CHECK_OK(tokenizer_encode(f->speaker.f.t, text, ENCODE_SPECIALS, &script, &err), err);
    reply_settings settings = greedy_settings();
    settings.tools = f->tools;
    settings.stops = &(slice){"STOP", 4};
    settings.stop_count = 1;
    reply *r = reply_create(f->speaker.format, &settings, &f->prompt, f->prompt.tokens.count + script.count + 2, &err);
    CHECK_OK(r, err);

    static float logits[FIRST_WORD + MOST_WORDS];
    transcript t = {0};
    for (size_t at = 0; !t.finish; at++) {
        uint32_t token = at < script.count ? script.ids[at] : tokenizer_facts(f->speaker.f.t)->eos;
        reply_token output;
        logits[token] = 1;
        reply_pick_row(r, logits, &output);
        logits[token] = 0;
        transcript_add(&t, &output);
    }
    CHECK(t.finish != FINISH_ERROR);
    check_arguments(&t);
    transcript_free(&t);
    reply_destroy(r);
    token_list_free(&script);
}

static void hear_in_chunks(const family *f, slice text) {
    const json_t *function = json_object_get(json_array_get(f->tools, 0), "function");
    hearing h = {.dialect = &f->speaker.format->dialect,
                 .tools = json_pack("{sO}", "f", json_object_get(function, "parameters")),
                 .is_cut = text.size % 4 == 0,
                 .token_bytes = 1 + text.size % 3};
    transcript t = hear_both_ways(h, text);
    check_arguments(&t);
    transcript_free(&t);
    json_decref(h.tools);
}

/* The first line's length picks the family. */
void fuzz_one(slice input) {
    static family families[FAMILY_TEMPLATE_COUNT];
    size_t which = take_line(&input).size % COUNT_OF(families);
    if (!families[which].tools) open_family(&families[which], family_templates[which]);
    hear_as_tokens(&families[which], input);
    hear_in_chunks(&families[which], input);
}
