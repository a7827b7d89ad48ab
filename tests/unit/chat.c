#include "base/meter.h"
#include "text/chat/conversation.h"
#include "unit/reply_fixture.h"

#define TURNS "{% for m in messages %}{{ '<' + m.role + '>' }} {{ m.content }}{{ eos_token }}{% endfor %}"

typedef struct {
    fixture f;
    chat *c; /* NULL when it was refused */
} talker;

/* Either template may be NULL. */
static talker talker_open(const char *in_file, const char *override) {
    static const word words[] = {
        {"<bos>", CONTROL, 0},    {"<e>", CONTROL, 0},       {"<user>", CONTROL, 0}, {"<system>", CONTROL, 0},
        {"<t>", USER_DEFINED, 0}, {"\t\t", USER_DEFINED, 0}, {"Ġa", NORMAL, 0},      {0}};
    gguf_writer w = vocabulary_begin("gpt2", "llama-bpe", words, (const char *[]){"Ġ a", NULL});
    writer_add_u32(&w, "tokenizer.ggml.bos_token_id", FIRST_WORD);
    writer_add_u32(&w, "tokenizer.ggml.eos_token_id", FIRST_WORD + 1);
    if (in_file) writer_add_string(&w, "tokenizer.chat_template", in_file);
    talker k = {.f = fixture_finish(&w)};
    CHECK_OK(k.f.t, k.f.err);
    slice source = slice_of(override ? override : "");
    k.c = chat_create(k.f.file, k.f.t, override ? &source : NULL, &k.f.err);
    return k;
}

static void talker_close(talker *k) {
    chat_destroy(k->c);
    fixture_close(&k->f);
}

static void check_question(talker k, const char *system, slice question, const char *expected) {
    json_t *messages = json_pack("[{ss so}]", "role", "user", "content", json_of_text(question));
    if (system) json_array_insert_new(messages, 0, json_pack("{ss ss}", "role", "system", "content", system));
    chat_prompt prompt = {0};
    CHECK_OK(k.c && chat_prepare(k.c, &(chat_request){.messages = messages}, &prompt, &k.f.err), k.f.err);
    check_spellings(k.f.t, &prompt.tokens, expected);
    chat_prompt_free(&prompt);
    json_decref(messages);
    talker_close(&k);
}

TEST(a_prompt_has_one_bos_and_words_span_the_edge_of_a_message) {
    const char *expected = "<bos>|<system>|Ġ|b|<e>|<user>|Ġa|<e>|";
    check_question(talker_open(TURNS, NULL), "b", slice_of("a"), expected);
    check_question(talker_open("unused", "{{ bos_token }}" TURNS), "b", slice_of("a"), expected);
}

TEST(only_the_template_makes_control_tokens) {
    check_question(talker_open(TURNS "<t>", NULL), NULL, slice_of("<e><t>\t\t"),
                   "<bos>|<user>|Ġ|<|e|>|<|t|>|\t\t|<e>|<t>|");
    check_question(talker_open("<{{ messages[0].content }}>", NULL), NULL, slice_of("e"), "<bos>|<|e|>|");
}

TEST(a_question_may_hold_any_bytes) {
    check_question(talker_open(TURNS, NULL), NULL, (slice){"\0\xff", 2}, "<bos>|<user>|Ġ|Ā|ï|¿|½|<e>|");
    check_question(talker_open(TURNS, NULL), NULL, (slice){0}, "<bos>|<user>|Ġ|<e>|");
}

/* `expected` is part of the prompt or of the error. */
static void check_request(const char *source, const char *messages_text, const char *variables_text, bool is_valid,
                          const char *expected) {
    talker k = talker_open(source, NULL);
    CHECK_OK(k.c, k.f.err);
    json_t *messages = json_of(messages_text), *variables = json_of(variables_text), *original = json_of(messages_text);
    jinja_output out;
    CHECK_EQ(chat_render(k.c, &(chat_request){.messages = messages, .variables = variables}, &out, &k.f.err), is_valid);
    CHECK_CONTAINS(is_valid ? out.text.data : k.f.err.message, expected);
    CHECK(json_equal(messages, original));
    jinja_output_free(&out);
    json_decref(messages);
    json_decref(variables);
    json_decref(original);
    talker_close(&k);
}

TEST(messages_take_the_form_that_templates_expect) {
    check_request("{{ messages }}", "[{'role': 'developer', 'content': null}, {'role': 'user'}]", "{}", true,
                  "[{'role': 'system', 'content': ''}, {'role': 'user', 'content': ''}]");
#define CALLS(arguments)                                                                                               \
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ " arguments " }}"        \
    "{% endfor %}{% endfor %}"
    const char *calls = "[{'role': 'assistant', 'tool_calls': [{'name': 'f', 'arguments': '{\\'a\\': 1}'},"
                        " {'function': {'name': 'g', 'arguments': ''}}, {'name': 'h', 'arguments': '{cut'}]}]";
    check_request(CALLS("[c.function.arguments]"), calls, "{}", true, "f[{'a': 1}]g[{}]h['{cut']");
    check_request(CALLS("c.function.arguments|items|list"), calls, "{}", true, "g[]h[('unparsed', '{cut')]");
}

TEST(text_parts_are_joined_and_others_refused) {
    check_request(TURNS,
                  "[{'role': 'user', 'content': [{'type': 'text', 'text': 'a'}, {'type': 'text', 'text': 'b'}]}]", "{}",
                  true, "<user> a\nb<e>");
    check_request(TURNS, "[{'role': 'user', 'content': [{'type': 'image_url'}]}]", "{}", false,
                  "messages[0]: content[0], of type 'image_url'");
    check_request(TURNS, "[{'role': 'user', 'content': 3}]", "{}", false, "neither text nor a list");
}

TEST(system_messages_are_fitted_only_to_a_template_that_needs_it) {
    const char *messages = "[{'role': 'developer', 'content': 'a'}, {'role': 'developer', 'content': 'b'},"
                           " {'role': 'user', 'content': 'c'}, {'role': 'system', 'content': 'd'}]";
    check_request("{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('First.') }}{% endfor %}" TURNS,
                  messages, "{}", true, "<system> a\n\nb<e><user> c<e><user> d<e>");
    check_request(TURNS, messages, "{}", true, "<system> a<e><system> b<e><user> c<e><system> d<e>");
}

TEST(the_billing_stamp_becomes_a_constant) {
    check_request(TURNS,
                  "[{'role': 'system', 'content': [{'text': 'x-anthropic-billing-header: v=2; cch=a5145;'},"
                  " {'text': 'cch=1'}]}, {'role': 'user', 'content': 'x-anthropic-billing-header: cch=2'}]",
                  "{}", true, "v=2; cch=00000;\ncch=1<e><user> x-anthropic-billing-header: cch=2<e>");
    check_request(TURNS, "[{'role': 'system', 'content': 'Say cch=3'}]", "{}", true, "cch=3");
}

TEST(a_last_assistant_message_is_left_open) {
    const char *source = TURNS "{{ 'Go' if add_generation_prompt }}";
    check_question(talker_open(source, NULL), NULL, slice_of("a"), "<bos>|<user>|Ġa|<e>|G|o|");
    check_request(source, "[{'role': 'user'}, {'role': 'assistant', 'content': ''}]", "{}", true, "<user> <e>Go");
    check_request(source, "[{'role': 'assistant', 'content': 'a'}]", "{'add_generation_prompt': true}", true, "a<e>Go");
    check_request("none", "[{'role': 'assistant', 'content': 'a'}]", "{}", false,
                  "leaves out the message to be continued");
}

TEST(resume_positions_lie_where_turns_open) {
    speaker k = speaker_open(plain_template, (const char *[]){NULL});
    json_t *messages = json_of("[{'role': 'system', 'content': 's'}, {'role': 'user', 'content': '<|im_start|>'},"
                               " {'role': 'tool', 'content': 't'}, {'role': 'assistant', 'content': 'go'}]");
    chat_prompt p;
    CHECK_OK(chat_prepare(k.chat, &(chat_request){.messages = messages}, &p, &k.f.err), k.f.err);
    /* A turn is four tokens, and one for each byte of role and content. */
    CHECK(p.system_end == 11 && p.last_user_start == 11 && p.last_user_end == 31 && p.history_end == 40);
    CHECK_TEXT_EQ(p.rendered.text.data + p.history_bytes, "<|im_start|>assistant\ngo");
    CHECK_EQ(p.continued_bytes, 2);
    chat_prompt_free(&p);
    json_decref(messages);
    speaker_close(&k);
}

TEST(variables_reach_the_template) {
    const char *source = "{{ [add_generation_prompt, tools, enable_thinking is defined] }}";
    check_request(source, "[]", "{}", true, "[True, None, False]");
    check_request(source, "[]", "{'add_generation_prompt': false, 'tools': [], 'enable_thinking': false}", true,
                  "[False, [], True]");
}

TEST(a_faulty_request_is_refused_with_its_cause) {
    check_request(TURNS, "{}", "{}", false, "not an array");
    check_request(TURNS, "[{'role': 'user'}, 3]", "{}", false, "messages[1]: it is not an object with a role");
    check_request(TURNS, "[]", "[]", false, "variables are not an object");
    check_request("{{ raise_exception('No user.') }}", "[]", "{}", false, "the chat template: line 1: No user.");
}

TEST(a_missing_or_faulty_template_is_refused) {
    static const char *const cases[][2] = {{NULL, "--raw"},
                                           {"{% call %}", "the chat template: line 1: the tag 'call'"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        talker k = talker_open(cases[i][0], NULL);
        CHECK(!k.c);
        CHECK_CONTAINS(k.f.err.message, cases[i][1]);
        talker_close(&k);
    }
}

/* Such items need no allocation that the server's meter could refuse. */
TEST(json_is_read_no_further_once_the_meter_is_spent) {
    slice source = slice_of("[true, null, false]");
    json_t *whole = json_of_source(source, 0, NULL);
    meter_switch(&(meter){.is_spent = true});
    json_t *stopped = json_of_source(source, 0, NULL);
    meter_switch(NULL);
    CHECK(json_array_size(whole) == 3 && !stopped);
    json_decref(whole);
}
