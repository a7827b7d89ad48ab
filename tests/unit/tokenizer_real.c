/* The tokenizer on real vocabularies, against llama.cpp's answers. */
#include "unit/tokenizer_fixture.h"

#include <stdio.h>
#include <stdlib.h>

static const char *shared_path(const char *prefix, const char *name, const char *suffix) {
    char relative[256];
    snprintf(relative, sizeof relative, "data/%s%s%s", prefix, name, suffix);
    return test_shared_path(relative);
}

static void check_line(const token_list *tokens, const char *line) {
    for (size_t i = 0; i < tokens->count; i++) {
        CHECK(line[strspn(line, " ")] != '\n');
        char *end;
        CHECK_EQ(tokens->ids[i], strtol(line, &end, 10));
        line = end;
    }
    CHECK_EQ(line[strspn(line, " ")], '\n');
}

static void check_pair(fixture *f, const char *input_name, const char *output_prefix, const char *name) {
    static const char separator[] = "\n__ggml_vocab_test__\n";
    buffer input = {0}, output = {0};
    CHECK_OK(buffer_read_file(&input, shared_path("tokenizer-tests/", input_name, ".inp"), MIB, &f->err), f->err);
    CHECK_OK(buffer_read_file(&output, shared_path(output_prefix, name, ".out"), MIB, &f->err), f->err);

    const char *line = output.data;
    for (size_t at = 0, number = 1; at < input.size; number++, line = strchr(line, '\n') + 1) {
        test_context("%s on %s.inp, case %zu", name, input_name, number);
        const char *start = input.data + at, *end = memmem(start, input.size - at, separator, strlen(separator));
        slice text = {start, end ? (size_t)(end - start) : input.size - at};
        token_list tokens = {0};
        CHECK_OK(tokenizer_encode(f->t, text, 0, &tokens, &f->err), f->err);
        check_line(&tokens, line);
        token_list_free(&tokens);
        at += text.size + strlen(separator);
    }
    CHECK_TEXT_EQ(line, "");
    buffer_free(&input);
    buffer_free(&output);
}

static void check_vocabulary(const char *name, const char *ends) {
    const char *path = decompress_vocabulary(name);
    size_t before = heap_in_use();
    fixture f = fixture_open(path);
    CHECK_OK(f.t, f.err);
    CHECK_LE(heap_in_use() - before, gguf_measure_shard(f.file, 0).header_bytes + tokenizer_heap_bytes(f.file));
    CHECK_LE(tokenizer_heap_bytes(f.file), 10 * MIB);

    check_pair(&f, name, "tokenizer-tests/", name);
    check_pair(&f, "extra", "tokenizer-tests/extra.", name);

    token_list found = {0};
    for (uint32_t token = 0; token < tokenizer_facts(f.t)->token_count; token++) {
        if (tokenizer_is_end(f.t, token)) token_list_append(&found, token);
    }
    check_spellings(f.t, &found, ends);
    fixture_close(&f);
}

TEST(the_qwen2_vocabulary_gives_the_recorded_tokens) {
    check_vocabulary("qwen2", "<|endoftext|>|<|im_end|>|");
}

TEST(the_qwen35_vocabulary_gives_the_recorded_tokens) {
    check_vocabulary("qwen35", "<|endoftext|>|<|im_end|>|");
}

TEST(the_refact_vocabulary_gives_the_recorded_tokens) {
    check_vocabulary("refact", "<|endoftext|>|");
}

TEST(the_llama_sentencepiece_vocabulary_gives_the_recorded_tokens) {
    check_vocabulary("llama-spm", "</s>|");
}

TEST(the_gemma4_vocabulary_gives_the_recorded_tokens) {
    check_vocabulary("gemma4", "<eos>|<|tool_response>|<turn|>|");
}
