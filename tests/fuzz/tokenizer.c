/* The input is text, for a vocabulary of each family. Its tokens must spell it again, and as data make no mark. */
#include "fuzz/fuzz.h"
#include "unit/tokenizer_fixture.h"

#include <stdlib.h>

static fixture open_family(const char *model, const char *pre) {
    static const word marks_and_pairs[] = {{"<s>", CONTROL},
                                           {"<think>", USER_DEFINED},
                                           {"ab", NORMAL, -1},
                                           {"aa", NORMAL, -2},
                                           {"aaab", NORMAL, -3},
                                           {"12", NORMAL, -4},
                                           {0}};
    static const word with_letters[] = {{"<s>", CONTROL},     {"<think>", USER_DEFINED},
                                        {"ab", NORMAL, -1},   {"aa", NORMAL, -2},
                                        {"aaab", NORMAL, -3}, {"12", NORMAL, -4},
                                        {"a", NORMAL},        {"b", NORMAL},
                                        {"1", NORMAL},        {"2", NORMAL},
                                        {"▁", NORMAL},        {0}};
    gguf_writer w = vocabulary_begin(model, pre, pre ? marks_and_pairs : with_letters,
                                     (const char *[]){"a b", "a a", "aa ab", "1 2", NULL});
    writer_add_u32(&w, "tokenizer.ggml.add_bos_token", false);
    writer_add_u32(&w, "tokenizer.ggml.add_space_prefix", false);
    fixture f = fixture_finish(&w);
    CHECK_OK(f.t, f.err);
    return f;
}

static void check_family(const tokenizer *t, slice text, bool keeps_bytes) {
    error err;
    token_list tokens = {0};
    CHECK_OK(tokenizer_encode(t, text, ENCODE_BOS | ENCODE_SPECIALS, &tokens, &err), err);
    tokens.count = 0;

    uint8_t *is_data = malloc(text.size + 1);
    CHECK(is_data);
    CHECK_OK(tokenizer_encode_marked(t, text, memset(is_data, 1, text.size), &tokens, &err), err);
    buffer spelt = {0};
    for (size_t i = tokenizer_facts(t)->adds_bos; i < tokens.count; i++) {
        CHECK(!tokenizer_is_special(t, tokens.ids[i]));
        tokenizer_decode(t, tokens.ids[i], &spelt);
    }
    if (keeps_bytes) CHECK(spelt.size == text.size && (!text.size || memcmp(spelt.data, text.data, text.size) == 0));
    buffer_free(&spelt);
    token_list_free(&tokens);
    free(is_data);
}

void fuzz_one(slice input) {
    static const char *const families[][2] = {
        {"gpt2", "qwen2"},  {"gpt2", "qwen35"},  {"gpt2", "refact"},      {"gpt2", "llama-bpe"}, {"gpt2", "smollm"},
        {"gpt2", "gpt-4o"}, {"gpt2", "kimi-k2"}, {"gpt2", "deepseek-v3"}, {"gpt2", "flint"},     {"gemma4"},
        {"llama"}};
    static fixture opened[COUNT_OF(families)];
    bool has_space_mark = memmem(input.data, input.size, "▁", strlen("▁")); /* the last two give a space for it */
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (!opened[i].t) opened[i] = open_family(families[i][0], families[i][1]);
        check_family(opened[i].t, input, families[i][1] || !has_space_mark);
    }
}
