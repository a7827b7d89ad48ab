#include "base/base.h"

#include <ctype.h>
#include <string.h>

#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_+,-./:=@"

static bool has_control_character(const char *word) {
    while (*word && !iscntrl((unsigned char)*word)) word++;
    return *word;
}

/* Quotes as $'...', so that no line break or escape sequence reaches the terminal. */
static void append_escaped(buffer *out, const char *word) {
    buffer_printf(out, "$'");
    for (const unsigned char *c = (const unsigned char *)word; *c; c++) {
        bool needs_escape = iscntrl(*c) || *c == '\'' || *c == '\\';
        buffer_printf(out, needs_escape ? "\\%03o" : "%c", *c);
    }
    buffer_printf(out, "'");
}

static void append_quoted(buffer *out, const char *word) {
    buffer_printf(out, "'");
    for (const char *c = word; *c; c++) {
        if (*c == '\'') {
            buffer_printf(out, "'\\''");
        } else {
            buffer_append(out, c, 1);
        }
    }
    buffer_printf(out, "'");
}

void buffer_append_shell_word(buffer *out, const char *word) {
    if (*word && !word[strspn(word, PLAIN_CHARACTERS)]) {
        buffer_printf(out, "%s", word);
    } else if (has_control_character(word)) {
        append_escaped(out, word);
    } else {
        append_quoted(out, word);
    }
}
