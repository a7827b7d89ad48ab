/* The input is a JSON schema, for an answer and for a tool. A random walk through its grammar must never be stuck, and
 * a finished answer must be JSON. */
#include "fuzz/fuzz.h"
#include "unit/call_fixture.h"

enum { MOST_WALKED_BYTES = 96 };

/* Tries the bytes from a random one on. Half the time those that close something come first. */
static bool take_byte(matcher *m, uint64_t *seed, buffer *text) {
    static const char closers[] = "\"}]";
    uint64_t choice = random_next(seed);
    for (size_t i = choice & 256 ? 0 : strlen(closers); i < strlen(closers) + 256; i++) {
        char byte = (char)(i < strlen(closers) ? closers[i] : (int)(uint8_t)(choice + i));
        if (!matcher_advance(m, (slice){&byte, 1})) continue;
        buffer_append(text, &byte, 1);
        return true;
    }
    return false;
}

static void walk(const grammar_source *source, uint64_t seed) {
    error err;
    grammar *g = grammar_compile(source, &err);
    if (!g) return;
    static matcher m;
    buffer text = {0};
    matcher_start(&m, g);
    while (text.size < MOST_WALKED_BYTES && !matcher_may_end(&m)) CHECK(take_byte(&m, &seed, &text));
    if (source->schema && matcher_may_end(&m)) {
        json_error_t fault;
        json_t *value =
            json_loadb(text.data, text.size, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &fault);
        enum json_error_code code = value ? json_error_unknown : json_error_code(&fault);
        /* Both are JSON, though not to jansson. */
        bool is_json = value || code == json_error_null_byte_in_key || code == json_error_numeric_overflow;
        if (!is_json) FAIL("%s: %s", text.data, fault.text);
        json_decref(value);
    }
    buffer_free(&text);
    grammar_destroy(g);
}

void fuzz_one(slice input) {
    json_t *schema = json_loadb(input.data, input.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    if (!schema) return;
    walk(&(grammar_source){.schema = schema}, input.size);
    json_t *tools = json_pack("{so}", "f", schema);
    walk(&(grammar_source){.tools = tools, .syntax = &dialects[input.size % dialect_count]->calls}, input.size);
    json_decref(tools);
}
