#include "cli/terminal/transcript.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DIM "\033[2m"
#define PLAIN "\033[0m"
#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

enum { DELETE = 0x7f, CARET_BIT = 0x40, C1_LEAD = 0xc2, AFTER_C1 = 0xa0 };

/* `text` is valid UTF-8. A carriage return goes unseen, since it mostly comes before a line feed. */
static void write_harmless(slice text, FILE *out) {
    for (const uint8_t *c = (const uint8_t *)text.data, *end = c + text.size; c < end; c++) {
        if (*c == C1_LEAD && c[1] < AFTER_C1) {
            fputs(REPLACEMENT_CHARACTER, out);
            c++;
        } else if ((*c >= ' ' && *c != DELETE) || *c == '\n' || *c == '\t') {
            fputc(*c, out);
        } else if (*c != '\r') {
            fprintf(out, "^%c", *c ^ CARET_BIT);
        }
    }
}

/* Each write ends its own dimming, so the terminal is plain whenever the program is killed. */
static void write_aside(slice text) {
    const char *no_colour = getenv("NO_COLOR"), *terminal = getenv("TERM");
    bool dims = isatty(STDERR_FILENO) && !(no_colour && *no_colour) && !(terminal && strcmp(terminal, "dumb") == 0);
    if (dims) fputs(DIM, stderr);
    write_harmless(text, stderr);
    if (dims) fputs(PLAIN, stderr);
}

static void end_line(bool *is_in_line, FILE *out) {
    if (*is_in_line) fputc('\n', out);
    *is_in_line = false;
    fflush(out);
}

static void write_thought(transcript *t, slice text) {
    if (isatty(STDOUT_FILENO)) end_line(&t->is_in_content_line, stdout);
    write_aside(text);
    t->is_in_thought_line = text.data[text.size - 1] != '\n';
    t->follows_thought = true;
}

static void write_content(transcript *t, slice text) {
    end_line(&t->is_in_thought_line, stderr);
    if (t->follows_thought) fputc('\n', stderr);
    t->follows_thought = false;
    t->is_in_content_line = text.data[text.size - 1] != '\n';
    if (t->is_exact_in_files && !isatty(STDOUT_FILENO)) {
        fwrite(text.data, 1, text.size, stdout);
    } else {
        write_harmless(text, stdout);
    }
}

bool transcript_write(transcript *t, const reply_token *picked, error *err) {
    for (const reply_event *e = picked->events; e < picked->events + picked->event_count; e++) {
        if (e->kind == REPLY_REASONING) {
            write_thought(t, e->text);
        } else {
            write_content(t, e->text);
        }
    }
    return (fflush(stdout) == 0 && !ferror(stdout)) || error_from_errno(err, "standard output");
}

void transcript_end(transcript *t) {
    end_line(&t->is_in_thought_line, stderr);
    end_line(&t->is_in_content_line, stdout);
}

void transcript_remark(const char *text) {
    write_aside(slice_of(text));
    fputc('\n', stderr);
}
