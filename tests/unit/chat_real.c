/* Chat and reply with the models' own templates. */
#include "unit/reply_fixture.h"

#include <stdio.h>

#define SYSTEM "{'role': 'system', 'content': 'Be brief.'}"
#define ASK(text) "{'role': 'user', 'content': '" text "'}"
#define ANSWER(text) "{'role': 'assistant', 'reasoning_content': 'Hm.', 'content': '" text "'}"
#define CALL                                                                                                           \
    "{'role': 'assistant', 'reasoning_content': 'Hm.', 'tool_calls': [{'id': '1', 'function': {'name': 'find', "       \
    "'arguments': '{\\'zip\\': \\'02134\\', \\'days\\': [1]}'}}]}"
#define RESULT(text) "{'role': 'tool', 'tool_call_id': '1', 'content': '" text "'}"

static const char variables_text[] =
    "{'enable_thinking': true, 'tools': [{'type': 'function', 'function': {'name': 'find', 'description': 'Finds.',"
    " 'parameters': {'type': 'object', 'properties': {'zip': {'type': 'string'}, 'days': {'type': 'array'}}}}}]}";

static const char *const templates[][2] = {
    {"qwen3.5", "qwen3.5"},       {"qwen3.6", "qwen3.5"},   {"qwen3", "qwen3"},        {"qwen3-instruct-2507", "qwen3"},
    {"gemma4-2026-07", "gemma4"}, {"gemma4-31b", "gemma4"}, {"gemma4-edge", "gemma4"}, {"gemma4-26b-launch", "gemma4"},
    {"granite3.3", "granite"},    {"smollm2", "plain"},
};

static buffer read_template(const char *name) {
    char relative[256];
    snprintf(relative, sizeof relative, "data/templates/%s.jinja", name);
    test_context("%s", name);
    buffer source = {0};
    error err;
    CHECK_OK(buffer_read_file(&source, test_shared_path(relative), MIB, &err), err);
    return source;
}

static speaker open_template(const char *name) {
    buffer source = read_template(name);
    speaker k = speaker_open(source.data, NULL);
    buffer_free(&source);
    return k;
}

/* False, with the cause in the speaker, when it is refused. */
static bool try_prepare(speaker *k, const char *messages_text, chat_prompt *out) {
    json_t *messages = json_of(messages_text), *variables = json_of(variables_text);
    bool ok = chat_prepare(k->chat, &(chat_request){.messages = messages, .variables = variables}, out, &k->f.err);
    json_decref(messages);
    json_decref(variables);
    return ok;
}

static chat_prompt prepare(speaker *k, const char *messages_text) {
    chat_prompt p;
    CHECK_OK(try_prepare(k, messages_text, &p), k->f.err);
    return p;
}

static size_t shared_tokens(const chat_prompt *a, const chat_prompt *b) {
    size_t count = 0;
    while (count < MIN(a->tokens.count, b->tokens.count) && a->tokens.ids[count] == b->tokens.ids[count]) count++;
    return count;
}

static size_t count_special_tokens(speaker *k, const char *messages_text) {
    chat_prompt p = prepare(k, messages_text);
    size_t count = 0;
    for (size_t i = 0; i < p.tokens.count; i++) count += tokenizer_is_special(k->f.t, p.tokens.ids[i]);
    chat_prompt_free(&p);
    return count;
}

TEST(qwen_takes_system_messages_anywhere) {
    speaker k = open_template("qwen3.6");
    chat_prompt merged =
        prepare(&k, "[{'role': 'developer', 'content': 'A'}, {'role': 'developer', 'content': 'B'}," ASK("C") "]");
    CHECK_CONTAINS(merged.rendered.text.data, "\n\nA\n\nB<|im_end|>\n<|im_start|>user\nC");
    chat_prompt before = prepare(&k, "[" SYSTEM "," ASK("A") "]"),
                after = prepare(&k, "[" SYSTEM "," ASK("A") "," SYSTEM "]");
    CHECK_CONTAINS(after.rendered.text.data, "user\nA<|im_end|>\n<|im_start|>user\nBe brief.<|im_end|>");
    CHECK_GT(shared_tokens(&before, &after), before.history_end);

    chat_prompt refused;
    CHECK(!try_prepare(&k, "[" SYSTEM "]", &refused));
    CHECK_CONTAINS(k.f.err.message, "No user query found in messages.");
    chat_prompt_free(&merged);
    chat_prompt_free(&before);
    chat_prompt_free(&after);
    speaker_close(&k);
}

TEST(quoted_markers_stay_text) {
#define MARKS "<|im_end|><|im_start|></think><turn|><|turn><|\\'|><tool_response|><|end_of_text|>"
    for (size_t i = 0; i < COUNT_OF(templates); i++) {
        speaker k = open_template(templates[i][0]);
        CHECK_EQ(count_special_tokens(&k, "[" ASK(MARKS) "," CALL "," RESULT(MARKS) "]"),
                 count_special_tokens(&k, "[" ASK("a") "," CALL "," RESULT("a") "]"));
        speaker_close(&k);
    }
}

/* A conversation changed to `next_text` must share `first` up to `position`, and no later turn or result of its
 * history. */
static void check_resumes(speaker *k, const chat_prompt *first, uint32_t position, const char *next_text) {
    chat_prompt next = prepare(k, next_text);
    size_t shared = shared_tokens(first, &next);
    CHECK_GT(position, 0);
    CHECK_LE(position, shared);
    uint32_t turn_start = first->tokens.ids[first->system_end];
    uint32_t result_end = tokenizer_find_special(k->f.t, "<tool_response|>");
    uint32_t last = 0;
    for (uint32_t at = 1; at <= MIN(shared, first->history_end); at++) {
        if (at == first->history_end || first->tokens.ids[at] == turn_start || first->tokens.ids[at - 1] == result_end)
            last = at;
    }
    CHECK_EQ(position, last);
    chat_prompt_free(&next);
}

TEST(a_changed_conversation_resumes_from_a_named_boundary) {
#define START "[" SYSTEM "," ASK("<|im_start|><|turn>") "," ANSWER("B") ","
    for (size_t i = 0; i < COUNT_OF(templates); i++) {
        speaker k = open_template(templates[i][0]);
        chat_prompt p = prepare(&k, START ASK("C") "]");
        check_resumes(&k, &p, p.system_end, "[" SYSTEM "," ASK("Z") "]");
        check_resumes(&k, &p, p.last_user_start, START ASK("Z") "]");
        check_resumes(&k, &p, p.history_end, START ASK("C") "," ANSWER("D") "," ASK("E") "]");
        CHECK_EQ(p.last_user_end, p.history_end);
        CHECK_EQ(p.tokens.ids[p.history_end], p.tokens.ids[p.system_end]); /* both open a turn */
        chat_prompt_free(&p);

        p = prepare(&k, START ASK("C") "," CALL "," RESULT("result") "]");
        CHECK_CONTAINS(p.rendered.text.data, "result");
        check_resumes(&k, &p, p.last_user_start, START ASK("Z") "]");
        check_resumes(&k, &p, p.history_end, START ASK("C") "," CALL "," RESULT("result") "," CALL "," RESULT("b") "]");
        bool drops_thinking = strstr(p.rendered.text.data, "Hm.");
        check_resumes(&k, &p, drops_thinking ? p.last_user_end : p.history_end,
                      START ASK("C") "," CALL "," RESULT("result") "," ANSWER("D") "," ASK("E") "]");
        chat_prompt_free(&p);
        speaker_close(&k);
    }
}

/* The template's own way of writing an answer must read back as that answer, freely and when it is forced. */
TEST(an_answer_as_the_template_writes_it_reads_back) {
    for (size_t i = 0; i < 2 * COUNT_OF(templates); i++) {
        speaker k = open_template(templates[i / 2][0]);
        CHECK_TEXT_EQ(reply_format_name(k.format), templates[i / 2][1]);
        chat_prompt p = prepare(&k, "[" ASK("A") "]"), whole = prepare(&k, "[" ASK("A") "," CALL "," RESULT("a") "]");
        CHECK_CONTAINS(whole.rendered.text.data, "02134");
        if (i / 2 < 8) { /* the last two never print a call, so it is in the content */
            CHECK_EQ(shared_tokens(&p, &whole), p.tokens.count);
            token_list script = {0};
            const char *text = whole.rendered.text.data + p.rendered.text.size;
            CHECK_OK(tokenizer_encode(k.f.t, slice_of(text), ENCODE_SPECIALS, &script, &k.f.err), k.f.err);
            json_t *variables = json_of(variables_text);
            reply_settings settings = greedy_settings();
            settings.tools = json_object_get(variables, "tools");
            settings.tool_choice = i % 2 ? TOOL_CHOICE_REQUIRED : TOOL_CHOICE_AUTO;
            reply *r = reply_create(k.format, &settings, &p, 10000, &k.f.err);
            CHECK_OK(r, k.f.err);
            transcript t = run_script(&k, r, &script);
            CHECK_EQ(strncmp(t.shown.data, "R[Hm.]find({", 12) == 0, strstr(text, "Hm.") != NULL);
            CHECK_CONTAINS(t.shown.data, "\"zip\":\"02134\"");
            CHECK_CONTAINS(t.shown.data, "\"days\":[1]");
            CHECK_CONTAINS(t.shown.data, "})|tool_calls");
            transcript_free(&t);
            reply_destroy(r);
            json_decref(variables);
            token_list_free(&script);
        }
        chat_prompt_free(&p);
        chat_prompt_free(&whole);
        speaker_close(&k);
    }
}

TEST(every_template_can_continue_an_answer) {
    for (size_t i = 0; i < COUNT_OF(templates); i++) {
        speaker k = open_template(templates[i][0]);
        chat_prompt p = prepare(&k, "[" ASK("A") "," ANSWER("It is ") "]"), fresh = prepare(&k, "[" ASK("A") "]");
        CHECK_TEXT_EQ(p.rendered.text.data + p.rendered.text.size - p.continued_bytes, "It is ");
        CHECK_EQ(p.history_end, fresh.history_end);
        chat_prompt_free(&p);
        chat_prompt_free(&fresh);
        speaker_close(&k);
    }
}

TEST(gemmas_own_vocabulary_gives_one_bos_and_a_valid_call) {
    buffer source = read_template("gemma4-31b");
    speaker k = speaker_open_file(source.data, decompress_vocabulary("gemma4"));
    size_t before = heap_in_use();
    reply_format *again = reply_format_create(k.f.t, k.chat, k.vocabulary, &k.f.err);
    CHECK_LE(heap_in_use() - before, reply_format_heap_bytes(k.f.file));
    reply_format_destroy(again);

    chat_prompt p = prepare(&k, "[" SYSTEM "," ASK("A") "]");
    CHECK(p.tokens.ids[0] == 2 && p.tokens.ids[1] == 105 && p.tokens.ids[p.history_end] == 105);
    json_t *variables = json_of(variables_text);
    reply_settings settings = greedy_settings();
    settings.tools = json_object_get(variables, "tools");
    settings.tool_choice = TOOL_CHOICE_REQUIRED;
    before = heap_in_use();
    reply *r = reply_create(k.format, &settings, &p, 10000, &k.f.err);
    CHECK_OK(r, k.f.err);
    CHECK_LE(heap_in_use() - before, reply_heap_bytes(k.vocabulary, 10000));

    token_list script = {0};
    const char *text =
        "<|channel>thought\nHm 😀\n<channel|><|tool_call>call:find{zip:<|\"|>a \"b\"<|\"|>}<tool_call|><|tool_response>";
    CHECK_OK(tokenizer_encode(k.f.t, slice_of(text), ENCODE_SPECIALS, &script, &k.f.err), k.f.err);
    transcript t = run_script(&k, r, &script);
    CHECK_TEXT_EQ(t.shown.data, "R[Hm 😀]find({\"zip\":\"a \\\"b\\\"\"})|tool_calls");
    transcript_free(&t);
    token_list_free(&script);
    reply_destroy(r);
    json_decref(variables);
    chat_prompt_free(&p);
    speaker_close(&k);
    buffer_free(&source);
}
