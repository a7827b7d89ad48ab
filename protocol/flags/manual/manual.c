#include "flags/manual/writers.h"

#include <string.h>

void manual_print(const manual *m, int64_t kind) {
    static void (*const writers[])(const manual *) = {write_man_page, write_bash, write_zsh, write_fish};
    writers[kind](m);
}

const flag *next_listed(const manual *m, uint32_t command_bit, const flag *f) {
    flag_table table = {m->table.flags, m->table.count, command_bit};
    for (f = f ? f + 1 : table.flags; f < table.flags + table.count; f++) {
        if (flag_is_listed(table, f)) return f;
    }
    return NULL;
}

bool takes_file(const flag *f) {
    return f->value && strcmp(f->value, "FILE") == 0;
}

void print_choices(const flag *f) {
    for (const char *c = f->value; f->kind == FLAG_CHOICE && *c; c++) {
        if (!strchr("[]", *c)) putchar(*c == '|' ? ' ' : *c);
    }
}
