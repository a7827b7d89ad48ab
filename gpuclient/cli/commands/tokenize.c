#include "cli/commands/commands.h"
#include "cli/flags/prompt.h"

#include <stdio.h>

static bool print_ids(const tokenizer *t, error *err) {
    buffer text = {0};
    token_list tokens = {0};
    bool ok = buffer_read_file(&text, NULL, MOST_INPUT_BYTES, err) &&
              tokenizer_encode(t, (slice){text.data, text.size}, 0, &tokens, err);
    if (ok) {
        putchar('[');
        for (size_t i = 0; i < tokens.count; i++) printf(i ? ", %u" : "%u", tokens.ids[i]);
        puts("]");
    }
    token_list_free(&tokens);
    buffer_free(&text);
    return ok;
}

static bool execute(const invocation *call, error *err) {
    const char *path = call->options[OPT_MODEL].text;
    gguf *file = gguf_open(path, err);
    if (!file) return false;
    tokenizer *t = tokenizer_create(file, err);
    bool ok = t ? print_ids(t, err) : error_prefix(err, "%s", path);
    tokenizer_destroy(t);
    gguf_close(file);
    return ok;
}

const command tokenize_command = {
    .name = "tokenize",
    .usage = "-m FILE < TEXT",
    .summary = "Turns standard input into a JSON array of token ids",
    .bit = FOR_TOKENIZE,
    .execute = execute,
};
