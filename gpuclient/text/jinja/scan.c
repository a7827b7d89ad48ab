/* Source to lexemes. All control of white space happens here. */
#include "text/jinja/syntax.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

typedef struct {
    machine *m;
    const char *start, *at, *end; /* a NUL stands at `end` */
    const lexeme **tail;
} scanner;

static void advance(scanner *s, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (s->at[i] == '\n') s->m->line++;
    }
    s->at += size;
}

static bool skip(scanner *s, const char *spelling) {
    if (strncmp(s->at, spelling, strlen(spelling)) != 0) return false;
    advance(s, strlen(spelling));
    return true;
}

static text between(const char *from, const char *to) {
    return text_of((slice){from, (size_t)(to - from)}, false);
}

static void skip_space(scanner *s) {
    advance(s, (size_t)(text_strip(s->m, between(s->at, s->end), STRIP_LEFT, NULL).data - s->at));
}

static lexeme *emit(scanner *s, lexeme_kind kind, text spelling) {
    lexeme *l = machine_alloc(s->m, sizeof *l);
    *l = (lexeme){.kind = kind,
                  .line = s->m->line,
                  .spelling = text_bytes(spelling),
                  .constant = value_string(s->m, spelling),
                  .next = l};
    *s->tail = l;
    s->tail = &l->next;
    return l;
}

static lexeme *take(scanner *s, lexeme_kind kind, size_t size) {
    lexeme *l = emit(s, kind, between(s->at, s->at + size));
    advance(s, size);
    return l;
}

/* The code point of a numeric escape, which has `least` to `most` digits. */
static int32_t scan_code(scanner *s, int base, size_t least, size_t most) {
    char digits[9] = "";
    size_t count = 0;
    while (count < most && (base == 16 ? isxdigit((uint8_t)*s->at) : *s->at >= '0' && *s->at <= '7'))
        digits[count++] = *s->at++;
    long code = strtol(digits, NULL, base);
    if (count < least || code > 0x10ffff || !utf8proc_codepoint_valid((int32_t)code))
        machine_fail(s->m, "a string has a malformed escape");
    return (int32_t)code;
}

/* As in Python, a backslash before anything else stays. */
static void scan_escape(scanner *s, builder *out) {
    static const char letters[] = "ntrabfv\\'\"", meanings[] = "\n\t\r\a\b\f\v\\'\"";
    const char *letter = *s->at ? strchr(letters, *s->at) : NULL;
    int32_t code = '\\';
    if (skip(s, "\n")) return;
    if (letter) {
        code = (uint8_t)meanings[letter - letters];
        s->at++;
    } else if (*s->at == 'x' || *s->at == 'u' || *s->at == 'U') {
        size_t count = *s->at == 'x' ? 2 : (*s->at == 'u' ? 4 : 8);
        s->at++;
        code = scan_code(s, 16, count, count);
    } else if (*s->at >= '0' && *s->at <= '7') {
        code = scan_code(s, 8, 1, 3);
    }
    builder_add_code(s->m, out, code, false);
}

static void scan_string(scanner *s) {
    lexeme *l = take(s, LEXEME_STRING, 1);
    builder out = {0};
    while (*s->at != *l->spelling.data) {
        if (s->at == s->end) {
            s->m->line = l->line;
            machine_fail(s->m, "a string is never closed");
        }
        if (skip(s, "\\")) {
            scan_escape(s, &out);
        } else {
            builder_add(s->m, &out, between(s->at, s->at + 1));
            advance(s, 1);
        }
    }
    s->at++;
    l->constant = value_string(s->m, text_of(text_bytes(builder_text(&out)), false));
}

static void scan_number(scanner *s) {
    char *end;
    errno = 0;
    value number = value_integer(strtoll(s->at, &end, 10));
    bool is_index = s->at[-1] == '.'; /* a.0.1 */
    if (!is_index && ((*end == '.' && isdigit((uint8_t)end[1])) || *end == 'e' || *end == 'E')) {
        number = value_real(strtod(s->at, &end));
    } else if (errno) {
        machine_fail(s->m, "a number does not fit in 64 bits");
    }
    take(s, LEXEME_NUMBER, (size_t)(end - s->at))->constant = number;
}

static void scan_word(scanner *s) {
    size_t size = 1;
    while (isalnum((uint8_t)s->at[size]) || s->at[size] == '_') size++;
    take(s, LEXEME_WORD, size);
}

static void scan_symbol(scanner *s) {
    char c = *s->at;
    if (!c || !strchr("+-*/%~|.,:=!<>()[]{}", c)) machine_fail(s->m, "unexpected character 0x%02X", (uint8_t)c);
    bool is_pair = (strchr("=!<>", c) && s->at[1] == '=') || (strchr("*/", c) && s->at[1] == c);
    take(s, LEXEME_SYMBOL, is_pair ? 2 : 1);
}

/* After any tag `-` strips all white space. After a statement or comment one newline goes, unless `+` keeps it. */
static bool skip_closing(scanner *s, const char *closing) {
    char sign = *s->at;
    bool is_print = *closing == '}';
    bool has_sign = sign == '-' || (sign == '+' && !is_print);
    if (strncmp(s->at + has_sign, closing, 2) != 0) return false;
    s->at += has_sign + 2;
    if (sign == '-') skip_space(s);
    if (!has_sign && !is_print) skip(s, "\n");
    return true;
}

static void scan_tag(scanner *s, const char *opening, const char *closing) {
    uint32_t first_line = s->m->line, last_line;
    emit(s, LEXEME_SYMBOL, text_of(slice_of(opening), false));
    int open_braces = 0;
    for (;;) {
        skip_space(s);
        last_line = s->m->line;
        if (open_braces <= 0 && skip_closing(s, closing)) break;
        if (s->at == s->end) {
            s->m->line = first_line;
            machine_fail(s->m, "'%s' is never closed", opening);
        }
        uint8_t c = (uint8_t)*s->at;
        if (c == '{') open_braces++;
        if (c == '}') open_braces--;
        if (c == '\'' || c == '"') {
            scan_string(s);
        } else if (isdigit(c)) {
            scan_number(s);
        } else if (isalpha(c) || c == '_') {
            scan_word(s);
        } else {
            scan_symbol(s);
        }
    }
    emit(s, LEXEME_SYMBOL, text_of(slice_of(closing), false))->line = last_line;
}

static void skip_comment(scanner *s) {
    if (!memmem(s->at, (size_t)(s->end - s->at), "#}", 2)) machine_fail(s->m, "a comment is never closed");
    while (!skip_closing(s, "#}")) advance(s, 1);
}

/* Before any tag `-` strips all white space. A statement or comment loses its indentation, unless `+` keeps it. */
static text text_before_tag(const scanner *s, const char *tag) {
    text t = between(s->at, tag);
    if (tag == s->end) return t;
    if (tag[2] == '-') return text_strip(s->m, t, STRIP_RIGHT, NULL);
    if (tag[2] == '+' || tag[1] == '{') return t;
    const char *line = tag;
    while (line > s->at && line[-1] != '\n') line--;
    bool starts_line = line == s->start || line[-1] == '\n';
    return starts_line && !text_strip(s->m, between(line, tag), STRIP_LEFT, NULL).size ? between(s->at, line) : t;
}

/* Copies the source, with \n for every kind of line end, and without a byte-order mark or one final newline. */
static void load_source(scanner *s, slice source) {
    char *copy = machine_alloc(s->m, source.size + 1);
    char *end = copy;
    for (size_t at = 0; at < source.size;) {
        utf8proc_int32_t code;
        utf8proc_ssize_t size =
            utf8proc_iterate((const uint8_t *)source.data + at, (utf8proc_ssize_t)(source.size - at), &code);
        if (size < 0) machine_fail(s->m, "the template is not valid UTF-8");
        bool is_dropped = at ? code == '\n' && source.data[at - 1] == '\r' : code == 0xfeff;
        if (!is_dropped) end = mempcpy(end, code == '\r' ? "\n" : source.data + at, (size_t)size);
        if (code == '\n') s->m->line++;
        at += (size_t)size;
    }
    if (end > copy && end[-1] == '\n') *--end = 0;
    s->start = s->at = copy;
    s->end = end;
    s->m->line = 1;
}

const lexeme *syntax_scan(machine *m, slice source) {
    const lexeme *first = NULL;
    scanner s = {.m = m, .tail = &first};
    load_source(&s, source);
    while (s.at < s.end) {
        const char *tag = s.at;
        while (tag < s.end && !(tag[0] == '{' && (tag[1] == '{' || tag[1] == '%' || tag[1] == '#'))) tag++;
        text before = text_before_tag(&s, tag);
        if (before.size) emit(&s, LEXEME_TEXT, before);
        advance(&s, (size_t)(tag - s.at));
        if (tag == s.end) break;

        s.at += tag[2] == '-' || tag[2] == '+' ? 3 : 2;
        if (tag[1] == '#') {
            skip_comment(&s);
        } else {
            scan_tag(&s, tag[1] == '{' ? "{{" : "{%", tag[1] == '{' ? "}}" : "%}");
        }
    }
    emit(&s, LEXEME_END, text_of(slice_of("the end of the template"), false));
    return first;
}
