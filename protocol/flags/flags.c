#include "flags/values.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_NAME = 48, HELP_COLUMN = 36 };

void flags_complain(buffer *complaints, const char *name, const char *format, ...) {
    error what;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what.message, sizeof what.message, format, arguments);
    va_end(arguments);
    error_prefix(&what, "%s", name);
    buffer_printf(complaints, "%s\n", what.message);
}

bool flag_next_name(const char **names, slice *name) {
    if (!*names || !**names) return false;
    *name = (slice){*names, strcspn(*names, " ")};
    *names += name->size + ((*names)[name->size] == ' ');
    return true;
}

static bool lists_name(const char *names, slice typed) {
    for (slice name; flag_next_name(&names, &name);) {
        size_t same = 0;
        while (same < MIN(name.size, typed.size) &&
               name.data[same] == (same > 1 && typed.data[same] == '_' ? '-' : typed.data[same])) {
            same++;
        }
        if (same == name.size ? same == typed.size : name.data[same] == '*') return true;
    }
    return false;
}

static bool applies(flag_table table, const flag *f) {
    return !f->commands || (f->commands & table.command);
}

bool flag_is_listed(flag_table table, const flag *f) {
    return f->help && f->kind != FLAG_REFUSED && applies(table, f);
}

/* One name may mean different things to different commands. */
static const flag *find_flag(flag_table table, slice typed) {
    const flag *found = NULL;
    for (const flag *f = table.flags; f < table.flags + table.count; f++) {
        if (!lists_name(f->names, typed) && !lists_name(f->off_names, typed)) continue;
        if (applies(table, f)) return f;
        found = f;
    }
    return found;
}

static size_t edit_distance(slice a, slice b) {
    size_t row[LONGEST_NAME + 1];
    for (size_t j = 0; j <= b.size; j++) row[j] = j;
    for (size_t i = 0; i < a.size; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < b.size; j++) {
            size_t replaced = diagonal + (tolower((unsigned char)a.data[i]) != b.data[j]);
            diagonal = row[j + 1];
            row[j + 1] = MIN(replaced, MIN(row[j], diagonal) + 1);
        }
    }
    return row[b.size];
}

static void complain_of_unknown(flag_table table, const char *argument, buffer *complaints) {
    slice typed = {argument, strcspn(argument, " =")}, best = {0};
    if (argument[typed.size] == ' ' && find_flag(table, typed)) {
        flags_complain(complaints, argument, "this is one argument; remove the quotes around the flag and its value");
        return;
    }
    size_t best_distance = MIN(typed.size / 3, 3) + 1;
    for (size_t i = 0; i < 2 * table.count && typed.size <= LONGEST_NAME; i++) {
        const flag *f = &table.flags[i / 2];
        const char *names = i % 2 ? f->off_names : f->names;
        for (slice name; f->kind != FLAG_REFUSED && applies(table, f) && flag_next_name(&names, &name);) {
            size_t distance = edit_distance(typed, name);
            if (distance < best_distance) best = name;
            best_distance = MIN(best_distance, distance);
        }
    }
    if (best.size) {
        flags_complain(complaints, argument, "unknown flag; did you mean %.*s?", SLICE_ARGS(best));
    } else {
        flags_complain(complaints, argument, "%s; see --help", argument[0] == '-' ? "unknown flag" : "not a flag");
    }
}

static void assign(const flag *f, setting *out, setting given, buffer *complaints) {
    error expected;
    if (f->kind == FLAG_REFUSED) {
        flags_complain(complaints, given.name, "not supported: %s", f->help);
    } else if (!flag_parse_value(f, &given, &expected)) {
        flags_complain(complaints, given.name, "'%s' is not %s", given.text, expected.message);
    } else if (!(given.texts = reallocarray(out->texts, out->text_count + 1, sizeof *given.texts))) {
        flags_complain(complaints, given.name, "out of memory");
    } else {
        given.texts[out->text_count] = given.text;
        given.text_count = out->text_count + 1;
        *out = given;
    }
}

static bool looks_like_value(const char *argument) {
    return argument && (argument[0] != '-' || isdigit((unsigned char)argument[1]));
}

/* Returns how many arguments it used. `arguments` ends in NULL. */
static int parse_flag(flag_table table, setting *settings, char **arguments, buffer *complaints) {
    char *argument = arguments[0], *equals = argument[0] == '-' && argument[1] == '-' ? strchr(argument, '=') : NULL;
    slice typed = {argument, equals ? (size_t)(equals - argument) : strlen(argument)};
    const flag *f = find_flag(table, typed);
    if (!f) {
        complain_of_unknown(table, argument, complaints);
        return 1 + (argument[0] == '-' && !equals && looks_like_value(arguments[1]));
    }
    if (equals) *equals = 0;

    bool is_optional = f->kind == FLAG_REFUSED || (f->value && f->value[0] == '[');
    bool takes_next =
        !equals && f->kind != FLAG_SWITCH && (is_optional ? looks_like_value(arguments[1]) : !!arguments[1]);
    setting given = {.source = FROM_FLAG,
                     .name = argument,
                     .text = equals       ? equals + 1
                             : takes_next ? arguments[1]
                                          : "on"};
    if (!applies(table, f)) {
        flags_complain(complaints, argument, "this command has no use for it; see --help");
    } else if (f->kind == FLAG_SWITCH && equals) {
        flags_complain(complaints, argument, "takes no value");
    } else if (f->kind != FLAG_SWITCH && !is_optional && !equals && !takes_next) {
        flags_complain(complaints, argument, "needs a value: %s", f->value);
    } else {
        if (lists_name(f->off_names, typed)) given.text = "off";
        assign(f, &settings[f - table.flags], given, complaints);
    }
    return 1 + takes_next;
}

static void read_environment(const flag *f, setting *out, buffer *complaints) {
    static const char prefix[] = "LLAMA_ARG_";
    setting given = {.source = FROM_ENVIRONMENT, .name = f->environment, .text = getenv(f->environment)};
    if (f->off_names && strncmp(f->environment, prefix, strlen(prefix)) == 0) {
        char negated[64];
        snprintf(negated, sizeof negated, "%sNO_%s", prefix, f->environment + strlen(prefix));
        if (getenv(negated) && parse_on_off(getenv(negated)) != 0) given.text = "off";
    }
    if (!given.text || !*given.text) return;
    if (f->kind == FLAG_REFUSED && parse_on_off(given.text) == 0) return;
    assign(f, out, given, complaints);
}

void flags_parse(flag_table table, setting *settings, int argc, char **argv, buffer *complaints) {
    for (int i = 0; i < argc;) i += parse_flag(table, settings, argv + i, complaints);
    for (size_t i = 0; i < table.count; i++) {
        const flag *f = &table.flags[i];
        if (f->environment && applies(table, f) && !settings[i].source) read_environment(f, &settings[i], complaints);
    }
}

void flags_print_help(flag_table table) {
    for (const flag *f = table.flags; f < table.flags + table.count; f++) {
        if (!flag_is_listed(table, f)) continue;
        int width = printf("  %s%s%s %s", f->names, f->off_names ? ", " : "", f->off_names ? f->off_names : "",
                           f->value ? f->value : "");
        if (width >= HELP_COLUMN) printf("\n");
        printf("%*s%s\n", width >= HELP_COLUMN ? HELP_COLUMN : HELP_COLUMN - width, "", f->help);
    }
}

void settings_free(setting *settings, size_t count) {
    for (size_t i = 0; i < count; i++) free(settings[i].texts);
}
