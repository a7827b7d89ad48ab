/* Parses a request's body, after repairing what clients send and jansson refuses: JavaScript cuts strings between the
 * halves of an emoji, Rust's schemas give 2^64 - 1 as a maximum, Python writes Infinity, and a tool's arguments may
 * have a NUL in a key. Each repair keeps the text's length, so an error's line and column stay right. */
#include "server/internal.h"
#include "text/chat/chat.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ESCAPE_BYTES = 6 };

/* Whether `at` is \uDxxx, with the second digit among `digits`. */
static bool is_surrogate(const char *at, const char *digits) {
    return at[0] == '\\' && at[1] == 'u' && tolower((uint8_t)at[2]) == 'd' && at[3] && strchr(digits, at[3]) &&
           isxdigit((uint8_t)at[4]) && isxdigit((uint8_t)at[5]);
}

static void replace_escape(char *at) {
    static const char replacement[ESCAPE_BYTES] = {'\\', 'u', 'f', 'f', 'f', 'd'};
    memcpy(at, replacement, sizeof replacement);
}

/* A value may hold a NUL, but a key is a C string. */
static void repair_key(char *at, const char *end) {
    for (; at < end; at++) {
        if (*at != '\\') continue;
        if (strncmp(at, "\\u0000", ESCAPE_BYTES) == 0) replace_escape(at);
        at++;
    }
}

/* Each repair_ from here on returns the end of its value. */
static char *repair_string(char *start) {
    static const char high[] = "89abAB", low[] = "cdefCDEF";
    char *at = start + 1;
    for (; *at && *at != '"'; at++) {
        if (is_surrogate(at, high) && is_surrogate(at + ESCAPE_BYTES, low)) {
            at += ESCAPE_BYTES;
        } else if (is_surrogate(at, high) || is_surrogate(at, low)) {
            replace_escape(at);
        }
        if (*at == '\\' && at[1]) at++;
    }
    if (!*at) return at;
    char *end = at + 1;
    if (end[strspn(end, " \t\r\n")] == ':') repair_key(start, at);
    return end;
}

/* `number` must be no longer than what it replaces. */
static void replace_number(char *at, const char *end, slice number) {
    memset(at, ' ', (size_t)(end - at));
    memcpy(at, number.data, number.size);
}

/* A number past the range of a double becomes 1e308, which is never longer; an integer past 64 bits, a double. */
static char *repair_number(char *at) {
    bool is_negative = *at == '-';
    slice largest = slice_of(is_negative ? "-1e308" : "1e308");
    if (strncmp(at + is_negative, "Infinity", strlen("Infinity")) == 0) {
        char *end = at + is_negative + strlen("Infinity");
        replace_number(at, end, largest);
        return end;
    }
    char *end = at + strspn(at, "+-.0123456789eE");
    char *real_end;
    char *integer_end;
    if (end == at) return at + 1;
    double real = strtod(at, &real_end);
    errno = 0;
    strtoll(at, &integer_end, 10);
    bool is_long_integer = errno == ERANGE && integer_end == end;
    if (isinf(real) && real_end == end) {
        replace_number(at, end, largest);
    } else if (is_long_integer) {
        char rounded[24];
        snprintf(rounded, sizeof rounded, "%.13e", real); /* no longer than the shortest such integer */
        replace_number(at, end, slice_of(rounded));
    }
    return end;
}

static void repair(char *at) {
    static const char bom[] = "\xef\xbb\xbf";
    if (strncmp(at, bom, strlen(bom)) == 0) memset(at, ' ', strlen(bom));
    while (*at) {
        if (*at == '"') {
            at = repair_string(at);
        } else if (*at == '-' || *at == 'I' || isdigit((uint8_t)*at)) {
            at = repair_number(at);
        } else {
            at++;
        }
    }
}

json_t *body_parse(buffer *text, error *err) {
    if (!text->size) {
        error_set(err, "it is empty");
        return NULL;
    }
    repair(text->data);
    json_error_t fault;
    json_t *value =
        json_of_source((slice){.data = text->data, .size = text->size}, JSON_ALLOW_NUL | JSON_DECODE_ANY, &fault);
    if (!value) error_set(err, "%s, at line %d, column %d", fault.text, fault.line, fault.column);
    return value;
}
