/* The tokenizer on vocabularies made here. */
#include "unit/tokenizer_fixture.h"

#include <math.h>

static const word gpt2_words[] = {{"<bos>", CONTROL, 0},    {"<eos>", CONTROL, 0},     {"</s>", NORMAL, 0},
                                  {"<t>", USER_DEFINED, 0}, {"t>>>", USER_DEFINED, 0}, {"ab", NORMAL, 0},
                                  {"bc", NORMAL, 0},        {"aa", NORMAL, 0},         {"Ġa", NORMAL, 0},
                                  {"12", NORMAL, 0},        {"xyz", NORMAL, 0},        {"ĠĠ", NORMAL, 0},
                                  {"eÌ", NORMAL, 0},        {"<<", CONTROL, 0},        {0}};
static const char *const gpt2_merges[] = {"b c", "a b", "a a", "Ġ a", "1 2", "Ġ Ġ", "e Ì", "< <", NULL};
static const word spaced_words[] = {
    {"<s>", CONTROL, 0}, {"</s>", CONTROL, 0}, {"▁", NORMAL, 0},   {"a", NORMAL, 0},      {"b", NORMAL, 0},
    {"▁a", NORMAL, -2},  {"ab", NORMAL, -1},   {"aa", NORMAL, -3}, {"\n\n\n", NORMAL, 0}, {0}};
static const char *const spaced_merges[] = {"▁ a", "a b", "a a", NULL};
static const char *const families[][2] = {{"gpt2", "qwen2"},       {"gpt2", "qwen35"},    {"gpt2", "refact"},
                                          {"gpt2", "smollm"},      {"gpt2", "llama-bpe"}, {"gemma4", NULL},
                                          {"llama", NULL},         {"gpt2", "gpt-4o"},    {"gpt2", "kimi-k2"},
                                          {"gpt2", "deepseek-v3"}, {"gpt2", "flint"}};

static gguf_writer begin_family(const char *model, const char *pre) {
    bool is_gpt2 = strcmp(model, "gpt2") == 0;
    gguf_writer w =
        vocabulary_begin(model, pre, is_gpt2 ? gpt2_words : spaced_words, is_gpt2 ? gpt2_merges : spaced_merges);
    writer_add_u32(&w, "tokenizer.ggml.bos_token_id", FIRST_WORD);
    return w;
}

static fixture open_family(const char *model, const char *pre) {
    gguf_writer w = begin_family(model, pre);
    fixture f = fixture_finish(&w);
    CHECK_OK(f.t, f.err);
    return f;
}

static void check_encoding(gguf_writer w, const char *text, unsigned flags, const char *expected) {
    fixture f = fixture_finish(&w);
    token_list tokens = {0};
    CHECK_OK(f.t && tokenizer_encode(f.t, slice_of(text), flags, &tokens, &f.err), f.err);
    check_spellings(f.t, &tokens, expected);
    fixture_close(&f);
}

TEST(the_earliest_merge_wins_and_the_leftmost_on_a_tie) {
    check_encoding(begin_family("gpt2", "qwen2"), "abc aaa", 0, "a|bc|Ġ|aa|a|");
    check_encoding(begin_family("gemma4", NULL), "ab ab\n\n\né", 0, "ab|▁a|b|\n\n\n|<0xC3>|<0xA9>|");
}

TEST(sentencepiece_joins_by_score_and_starts_each_run_with_a_space) {
    check_encoding(begin_family("llama", NULL), "ab a</s>aa", ENCODE_SPECIALS, "▁|ab|▁a|</s>|▁a|a|");
    gguf_writer w = begin_family("llama", NULL);
    writer_add_u32(&w, "tokenizer.ggml.add_space_prefix", 0);
    check_encoding(w, "aa", 0, "aa|");
}

TEST(each_pattern_splits_in_its_own_way) {
    const char *text = "xyz,12e\xcc\x81  1";
    check_encoding(begin_family("gpt2", "qwen2"), text, 0, "x|y|z|,|1|2|e|Ì|ģ|Ġ|Ġ|1|");
    check_encoding(begin_family("gpt2", "qwen35"), text, 0, "x|y|z|,|1|2|eÌ|ģ|Ġ|Ġ|1|");
    check_encoding(begin_family("gpt2", "smollm"), text, 0, "x|y|z|,|1|2|e|Ì|ģ|ĠĠ|1|");
    check_encoding(begin_family("gpt2", "llama-bpe"), text, 0, "xyz|,|12|e|Ì|ģ|Ġ|Ġ|1|");
}

TEST(control_tokens_come_only_when_asked_for_and_the_longest_goes_first) {
    check_encoding(begin_family("gpt2", "qwen2"), "<eos><t><<", 0, "<|e|o|s|>|<t>|<|<|");
    check_encoding(begin_family("gpt2", "qwen2"), "<eos>a<t>>>", ENCODE_SPECIALS, "<eos>|a|<|t>>>|");
}

TEST(there_is_one_bos_where_the_vocabulary_wants_it) {
    unsigned both = ENCODE_BOS | ENCODE_SPECIALS;
    check_encoding(begin_family("gpt2", "qwen2"), "a", both, "a|");
    check_encoding(begin_family("gpt2", "llama-bpe"), "<bos>a", both, "<bos>|a|");
    check_encoding(begin_family("llama", NULL), "", both, "<s>|");
    for (int is_gemma = 0; is_gemma < 2; is_gemma++) {
        gguf_writer w = begin_family(is_gemma ? "gemma4" : "llama", NULL);
        writer_add_u32(&w, "tokenizer.ggml.add_bos_token", 0);
        check_encoding(w, "", both, is_gemma ? "<s>|" : "");
    }
}

TEST(ends_come_from_keys_and_from_spellings) {
    gguf_writer w = begin_family("gpt2", "qwen2");
    writer_add_u32(&w, "tokenizer.ggml.eot_token_id", '!');
    writer_add_array(&w, "tokenizer.ggml.suppress_tokens", GGUF_I32, (int32_t[]){7, 9}, 2);
    fixture f = fixture_finish(&w);
    CHECK_OK(f.t, f.err);
    const vocabulary_facts *facts = tokenizer_facts(f.t);
    CHECK(tokenizer_is_end(f.t, '!') && tokenizer_is_end(f.t, FIRST_WORD + 1));
    CHECK_EQ(facts->ends.count, 2); /* and so not the ordinary "</s>" */
    CHECK(facts->suppressed.count == 2 && facts->suppressed.ids[1] == 9);

    buffer text = {0};
    for (uint32_t token = FIRST_WORD; token < FIRST_WORD + 4; token++) tokenizer_decode(f.t, token, &text);
    tokenizer_decode(f.t, facts->token_count, &text);
    CHECK_TEXT_EQ(text.data, "</s><t>");
    buffer_free(&text);
    fixture_close(&f);
}

TEST(harmonys_end_of_a_message_ends_no_turn_though_a_key_says_so) {
    static const word words[] = {{"<|end|>", CONTROL, 0}, {"<|return|>", CONTROL, 0}, {"<|call|>", CONTROL, 0}, {0}};
    gguf_writer w = vocabulary_begin("gpt2", "gpt-4o", words, (const char *[]){NULL});
    writer_add_u32(&w, "tokenizer.ggml.eot_token_id", FIRST_WORD);
    fixture f = fixture_finish(&w);
    CHECK_OK(f.t, f.err);
    CHECK(!tokenizer_is_end(f.t, FIRST_WORD) && tokenizer_is_end(f.t, FIRST_WORD + 1) &&
          tokenizer_is_end(f.t, FIRST_WORD + 2));
    fixture_close(&f);
}

static void check_round_trip(fixture *f, const char *model, const buffer *text) {
    token_list tokens = {0};
    buffer decoded = {0};
    CHECK_OK(tokenizer_encode(f->t, (slice){text->data, text->size}, 0, &tokens, &f->err), f->err);
    for (size_t i = 0; i < tokens.count; i++) tokenizer_decode(f->t, tokens.ids[i], &decoded);
    size_t prefix = strcmp(model, "llama") == 0;
    CHECK_EQ(decoded.size, prefix + text->size);
    CHECK(decoded.data && text->data);
    CHECK_BYTES_EQ(decoded.data + prefix, text->data, text->size);
    token_list_free(&tokens);
    buffer_free(&decoded);
}

TEST(any_bytes_survive_a_round_trip) {
    static const char *const parts[] = {"a", "b",   "c",     " ",    "\n", "12",       "é",
                                        "😀", "<t>", "<eos>", "</s>", "'s", "\xe2\x96", ""};
    for (size_t family = 0; family < COUNT_OF(families); family++) {
        fixture f = open_family(families[family][0], families[family][1]);
        for (uint64_t seed = 0; seed < 300; seed++) {
            test_context("family %zu, seed %" PRIu64, family, seed);
            buffer text = {0};
            for (uint64_t random = seed; text.size <= seed % 60;) {
                const char *part = parts[random_next(&random) % COUNT_OF(parts)];
                uint8_t byte = (uint8_t)random_next(&random);
                if (byte == 0x81) byte = 0; /* it would complete U+2581, which stands for a space */
                buffer_append(&text, *part ? part : (const char *)&byte, *part ? strlen(part) : 1);
            }
            check_round_trip(&f, families[family][0], &text);
            buffer_free(&text);
        }
        fixture_close(&f);
    }
}

/* Quadratic work on any of these takes hours. */
TEST(a_megabyte_of_one_character_takes_near_linear_time) {
    static const struct {
        size_t family;
        char character;
    } cases[] = {{0, 'a'}, {0, ' '}, {2, '1'}, {5, 'a'}, {6, '\xff'}, {7, 'A'}, {8, 'A'}, {9, ' '}, {10, '\xff'}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        test_context("case %zu", i);
        const char *const *family = families[cases[i].family];
        fixture f = open_family(family[0], family[1]);
        buffer text = {0};
        while (text.size < MIB) buffer_append(&text, &cases[i].character, 1);
        uint64_t start_ns = clock_now_ns();
        check_round_trip(&f, family[0], &text);
        CHECK_LE(clock_seconds_since(start_ns), 60);
        buffer_free(&text);
        fixture_close(&f);
    }
}

static void check_refused(gguf_writer w, const char *cause) {
    test_context("%s", cause);
    fixture f = fixture_finish(&w);
    CHECK(!f.t);
    CHECK_CONTAINS(f.err.message, cause);
    fixture_close(&f);
}

static gguf_writer with_number(gguf_writer w, const char *key, uint32_t number) {
    writer_add_u32(&w, key, number);
    return w;
}

static gguf_writer with_word(const char *model, word w) {
    return vocabulary_begin(model, "qwen2", (word[]){w, {0}}, (const char *[]){NULL});
}

static gguf_writer two_tokens(void) {
    gguf_writer w = {0};
    writer_add_string(&w, "tokenizer.ggml.model", "llama");
    writer_add_array(&w, "tokenizer.ggml.tokens", GGUF_STRING, (const char *[]){"a", "b"}, 2);
    return w;
}

TEST(a_faulty_vocabulary_is_refused_with_its_cause) {
    check_refused(with_number((gguf_writer){0}, "other", 1), "has no tokenizer");
    check_refused(begin_family("none", NULL), "has no tokenizer");
    check_refused(begin_family("bert", NULL), "model 'bert' is not supported");
    check_refused(begin_family("gpt2", "tekken"), "pre 'tekken' is not supported");
    check_refused(begin_family("gpt2", NULL), "pre is missing");
    check_refused(vocabulary_begin("gpt2", "qwen2", gpt2_words, NULL), "merges is missing");
    check_refused(vocabulary_begin("gpt2", "qwen2", gpt2_words, (const char *[]){"ab ", NULL}), "is not a pair");
    check_refused(vocabulary_begin("gpt2", "qwen2", gpt2_words, (const char *[]){"q r", NULL}), "makes no token");
    check_refused(with_word("gpt2", (word){.spelling = "a", .type = NORMAL, .score = 0}),
                  "tokens 97 and 256 are both 'a'");
    check_refused(with_word("gpt2", (word){.spelling = "ab", .type = 7, .score = 0}), "token_type of token 256");
    check_refused(with_word("llama", (word){.spelling = "<0xZZ>", .type = BYTE, .score = 0}), "not <0xHH>");
    check_refused(with_word("llama", (word){.spelling = "ab", .type = NORMAL, .score = NAN}), "scores of token 256");
    check_refused(with_word("gemma4", (word){.spelling = "ab", .type = NORMAL, .score = 0}), "bos_token_id is missing");
    check_refused(two_tokens(), "scores is missing");
    check_refused(with_number(two_tokens(), "tokenizer.ggml.scores", 1), "scores has 1 entries for 2 tokens");
    check_refused(with_number(two_tokens(), "tokenizer.ggml.token_type", 1), "token_type has 1 entries");
    check_refused(with_number(begin_family("llama", NULL), "tokenizer.ggml.eos_token_id", 999), "eos_token_id is not");
    check_refused(with_number(begin_family("llama", NULL), "tokenizer.ggml.suppress_tokens", 999), "suppress_tokens");
    check_refused(with_number(begin_family("llama", NULL), "tokenizer.ggml.add_bos_token", 2), "neither true nor");
}

TEST(a_stream_holds_split_characters_and_replaces_broken_ones) {
    /* The bytes; what has come out after the last; and after the flush. */
    static const char *const cases[][3] = {
        {"a😀é", "a😀é", "a😀é"},
        {"a\xf0\x9f\x98", "a", "a�"},
        {"\xff!\x80", "�!�", "�!�"},
        {"\xf0\x9f!\xe2\xc3\xa9", "�!�é", "�!�é"},
        {"\xed\xa0\x80\xc0\xaf", "�����", "�����"},
        {"\xe0\xa0\x80\xf4\x8f\xbf\xbf\xf4\x90", "\xe0\xa0\x80\xf4\x8f\xbf\xbf��", "\xe0\xa0\x80\xf4\x8f\xbf\xbf��"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        utf8_stream stream = {0};
        buffer out = {0};
        for (const char *byte = cases[i][0]; *byte; byte++) utf8_stream_write(&stream, (slice){byte, 1}, &out);
        CHECK_TEXT_EQ(out.data, cases[i][1]);
        utf8_stream_flush(&stream, &out);
        CHECK_TEXT_EQ(out.data, cases[i][2]);
        buffer_free(&out);
    }
}
