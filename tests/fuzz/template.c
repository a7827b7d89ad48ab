/* The input is a chat template, which renders a conversation with every kind of message. */
#include "fuzz/fuzz.h"
#include "unit/reply_fixture.h"

static const char variables[] =
    "{'messages': [{'role': 'system', 'content': 'Be brief.'}, {'role': 'user', 'content': ' 世界, é <eos>\\n'},"
    " {'role': 'assistant', 'content': '', 'reasoning_content': 'Hm.', 'tool_calls': [{'id': 'a', 'function':"
    " {'name': 'f', 'arguments': {'n': -1, 'x': 2.5, 'l': [null, true]}}}]}, {'role': 'tool', 'content': '3'}],"
    " 'tools': [{'function': {'name': 'f', 'parameters': {'properties': {'n': {'type': 'integer'}}}}}],"
    " 'add_generation_prompt': true, 'big': 9223372036854775807}";

void fuzz_one(slice input) {
    static json_t *data;
    if (!data) data = json_of(variables);
    error err;
    jinja *j = jinja_parse(input, &err);
    if (!j) return;
    jinja_output out;
    bool ok = jinja_render(j, &(jinja_input){.data = data, .now = &(struct tm){.tm_mday = 1}}, &out, NULL, &err);
    CHECK_EQ(out.is_data.size, out.text.size);
    CHECK(ok || (!out.text.size && *err.message));
    jinja_output_free(&out);
    jinja_destroy(j);
}
