#include "base/base.h"

#include <ctype.h>
#include <string.h>

#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_+,-./:=@"

static bool has_control_character(const char *word) {
    while (*word && !iscntrl((unsigned char)*word)) word++;
    return *word;
}

/* $'...' keeps a line break or an escape off the terminal. */
static void append_escaped(buffer *out, const char *word) {
    buffer_printf(out, "$'");
    for (const unsigned char *c = (const unsigned char *)word; *c; c++) {
        buffer_printf(out, iscntrl(*c) || *c == '\'' || *c == '\\' ? "\\%03o" : "%c", *c);
    }
    buffer_printf(out, "'");
}

void buffer_append_shell_word(buffer *out, const char *word) {
    if (*word && !word[strspn(word, PLAIN_CHARACTERS)]) {
        buffer_printf(out, "%s", word);
    } else if (has_control_character(word)) {
        append_escaped(out, word);
    } else {
        buffer_printf(out, "'");
        for (; *word; word++) buffer_append(out, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
        buffer_printf(out, "'");
    }
}
