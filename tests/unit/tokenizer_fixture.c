#include "unit/tokenizer_fixture.h"

#include <fcntl.h>
#include <malloc.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include <utf8proc.h>

gguf_writer vocabulary_begin(const char *model, const char *pre, const word *words, const char *const *merges) {
    char bytes[FIRST_WORD][8] = {0};
    const char *spellings[FIRST_WORD + MOST_WORDS];
    int32_t types[FIRST_WORD + MOST_WORDS], next_code = 256;
    float scores[FIRST_WORD + MOST_WORDS] = {0};
    bool spells_bytes = strcmp(model, "gpt2") == 0;
    size_t count = 0, merge_count = 0;
    for (int b = 0; b < FIRST_WORD; b++, count++) {
        bool prints = (b >= 33 && b <= 126) || (b >= 161 && b != 173);
        if (spells_bytes) utf8proc_encode_char(prints ? b : next_code++, (uint8_t *)bytes[b]);
        if (!spells_bytes) snprintf(bytes[b], sizeof bytes[b], "<0x%02X>", b);
        spellings[b] = bytes[b];
        types[b] = spells_bytes ? NORMAL : BYTE;
    }
    for (; words->spelling; words++, count++) {
        spellings[count] = words->spelling;
        types[count] = words->type;
        scores[count] = words->score;
    }
    while (merges && merges[merge_count]) merge_count++;

    gguf_writer w = {0};
    writer_add_string(&w, "tokenizer.ggml.model", model);
    if (pre) writer_add_string(&w, "tokenizer.ggml.pre", pre);
    writer_add_array(&w, "tokenizer.ggml.tokens", GGUF_STRING, spellings, count);
    writer_add_array(&w, "tokenizer.ggml.token_type", GGUF_I32, types, count);
    writer_add_array(&w, "tokenizer.ggml.scores", GGUF_F32, scores, count);
    if (merges) writer_add_array(&w, "tokenizer.ggml.merges", GGUF_STRING, merges, merge_count);
    return w;
}

fixture fixture_open(const char *path) {
    fixture f = {0};
    CHECK_OK(f.file = gguf_open(path, &f.err), f.err);
    f.t = tokenizer_create(f.file, &f.err);
    return f;
}

fixture fixture_finish(gguf_writer *w) {
    buffer bytes = writer_finish(w);
    const char *path = write_temporary_file("vocabulary.gguf", bytes.data, bytes.size);
    buffer_free(&bytes);
    fixture f = fixture_open(path);
    CHECK_EQ(remove(path), 0); /* so that the next one does not overwrite this one */
    return f;
}

void fixture_close(fixture *f) {
    tokenizer_destroy(f->t);
    gguf_close(f->file);
}

void check_spellings(const tokenizer *t, token_list *tokens, const char *expected) {
    buffer shown = {0};
    buffer_append(&shown, "", 0);
    for (size_t i = 0; i < tokens->count; i++)
        buffer_printf(&shown, "%.*s|", SLICE_ARGS(tokenizer_spelling(t, tokens->ids[i])));
    CHECK_TEXT_EQ(shown.data, expected);
    buffer_free(&shown);
    token_list_free(tokens);
}

const char *decompress_vocabulary(const char *name) {
    char relative[256];
    snprintf(relative, sizeof relative, "data/vocab/%s.gguf.xz", name);
    char *arguments[] = {"xz", "-dc", (char *)test_shared_path(relative), NULL};
    const char *path = test_temporary_path(name);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    pid_t child;
    int status;
    CHECK_EQ(posix_spawnp(&child, "xz", &actions, NULL, arguments, environ), 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    posix_spawn_file_actions_destroy(&actions);
    return path;
}

size_t heap_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}
