#include "flags/manual/writers.h"

#include <ctype.h>

/* A bare hyphen would be set as a dash that no shell takes. A line must not start with `text`, which may look like a
 * request: \& goes before it. */
static void print_roff(slice text) {
    for (const char *c = text.data; c < text.data + text.size; c++) {
        switch (*c) {
        case '-':
            fputs("\\-", stdout);
            break;
        case '\\':
            fputs("\\e", stdout);
            break;
        case '`':
            fputs("\\(ga", stdout);
            break;
        default:
            putchar(*c);
        }
    }
}

static void print_between(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    print_roff(slice_of(text));
    fputs(after, stdout);
}

static void print_synopsis(const manual *m) {
    puts(".SH SYNOPSIS\n.nf");
    for (const manual_command *c = m->commands; c < m->commands + m->command_count; c++) {
        printf("\\fB%s%s%s\\fR", m->program, c->name ? " " : "", c->name ? c->name : "");
        print_between(" ", c->usage, "\n");
    }
    puts(".fi");
    print_between(".SH DESCRIPTION\n\\&", m->description, "\n");
    if (m->commands->name) puts(".SH COMMANDS");
    for (const manual_command *c = m->commands; c < m->commands + m->command_count && c->name; c++) {
        printf(".TP\n.B %s\n", c->name);
        print_between("\\&", c->summary, ".\n");
    }
}

static void print_flag(const manual *m, const flag *f) {
    const char *separator = ".TP\n";
    for (spellings s = spellings_of(f); next_spelling(&s);) {
        printf("%s\\fB", separator);
        print_roff(s.name);
        fputs("\\fR", stdout);
        separator = ", ";
    }
    if (f->value) print_between(" \\fI", f->value, "\\fR");
    print_between("\n\\&", f->help, ".\n");

    separator = ".br\nCommands: ";
    for (const manual_command *c = m->commands; c < m->commands + m->command_count; c++) {
        if (!(f->commands & c->bit)) continue;
        printf("%s%s", separator, c->name);
        separator = ", ";
    }
    if (f->commands) puts(".");
    if (f->environment) printf(".br\nVariable: \\fB%s\\fR.\n", f->environment);
}

void write_man_page(const manual *m) {
    fputs(".TH ", stdout);
    for (const char *c = m->program; *c; c++) putchar(toupper((unsigned char)*c));
    printf(" 1 \"\" \"expertd " EXPERTD_VERSION "\"\n.nh\n.ad l\n.SH NAME\n%s \\- %c", m->program,
           tolower((unsigned char)*m->summary));
    print_between("", m->summary + 1, "\n");
    print_synopsis(m);
    puts(".SH OPTIONS\nA SIZE is bytes, or takes K, M, G or T, in powers of 1024.");
    for (const flag *f = first_listed(m, ANY_COMMAND); f; f = next_listed(m, ANY_COMMAND, f)) print_flag(m, f);
    puts(".SH EXIT STATUS\n0 when done, 1 for a failure, and 2 for a wrong command line.");
    printf(".SH SEE ALSO\n.BR %s (1)\n.PP\n"
           "The manual, which is installed in \\fIshare/doc/expertd\\fR under the program's prefix.\n",
           m->companion);
}
