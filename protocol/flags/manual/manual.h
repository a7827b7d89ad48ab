/* A program's man page, Markdown reference and shell completions, written from its flag table. */
#pragma once

#include "flags/flags.h"

typedef struct {
    const char *name; /* NULL for the only command of a program that has none by name */
    const char *usage, *summary;
    uint32_t bit; /* as in flag_table */
} manual_command;

typedef struct {
    const char *program, *summary, *description;
    const char *companion; /* the other program */
    flag_table table;
    const manual_command *commands;
    size_t command_count;
    const char *stands_in_for; /* the program whose flags the refused rows and those with no help are, or NULL */
} manual;

/* A row for a flag table. Its `integer` is the `kind` of manual_print. */
#define MANUAL_FLAG                                                                                                    \
    {                                                                                                                  \
        .names = "--generate", .kind = FLAG_CHOICE, .value = "man|markdown|bash|zsh|fish",                             \
        .help = "Print the man page, the flags as Markdown, or a shell's completions"                                  \
    }

/* Writes to standard output. */
void manual_print(const manual *m, int64_t kind);
