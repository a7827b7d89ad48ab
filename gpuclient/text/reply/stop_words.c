#include "text/reply/stop_words.h"

#include "text/reply/reply.h"

#include <string.h>

bool stop_words_add(stop_words *words, slice word, error *err) {
    if (!word.size) return true;
    if (word.size > REPLY_MOST_STOP_BYTES) return error_set(err, "stop: one is over %d bytes", REPLY_MOST_STOP_BYTES);
    json_t *valid = json_stringn(word.data, word.size);
    if (!valid) return error_set(err, "stop: one is not valid UTF-8");
    json_decref(valid);
    buffer_append(&words->packed, &word.size, sizeof word.size);
    buffer_append(&words->packed, word.data, word.size);
    if (words->packed.failed) return error_of_memory(err);
    return true;
}

void stop_words_free(stop_words *words) {
    buffer_free(&words->packed);
}

static slice next_word(const stop_words *words, size_t *at) {
    slice word = {words->packed.data + *at + sizeof word.size};
    memcpy(&word.size, words->packed.data + *at, sizeof word.size);
    *at += sizeof word.size + word.size;
    return word;
}

size_t stop_words_find(const stop_words *words, slice text, slice *found) {
    size_t safe = text.size, start = 0, end = SIZE_MAX;
    for (size_t at = 0; at < words->packed.size;) {
        slice word = next_word(words, &at);
        const char *match = memmem(text.data, text.size, word.data, word.size);
        size_t own_start = match ? (size_t)(match - text.data) : 0;
        size_t own_end = own_start + word.size;
        if (match && (own_end < end || (own_end == end && own_start < start))) {
            start = own_start;
            end = own_end;
            *found = word;
        }
        for (size_t from = text.size - MIN(text.size, word.size); from < safe; from++) {
            if (memcmp(text.data + from, word.data, text.size - from) == 0) safe = from;
        }
    }
    return end == SIZE_MAX ? safe : start;
}
