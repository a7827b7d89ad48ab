/* Strings between quotes: the syntax's own, JSON's, and those that models borrow from Python, JavaScript and prose. */
#include "text/reply/reader.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { FIRST_HIGH_SURROGATE = 0xd800, FIRST_LOW_SURROGATE = 0xdc00, SURROGATE_RANGE = 0x400, FIRST_PAIRED = 0x10000 };

typedef struct {
    slice open, close;
    bool has_escapes;
} quotes;

static bool find_quotes(reader *r, quotes *out) {
    static const char *const pairs[][2] = {{"\"\"\"", "\"\"\""}, {"'''", "'''"}, {"\"", "\""}, {"'", "'"},
                                           {"`", "`"},           {"“", "”"},     {"‘", "’"}};
    slice own = marker_text(r->syntax->quote);
    *out = (quotes){.open = own, .close = own};
    if (reader_match(r, r->at, own)) return true;
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        *out = (quotes){.open = slice_of(pairs[i][0]), .close = slice_of(pairs[i][1]), .has_escapes = true};
        if (reader_match(r, r->at, out->open)) return true;
    }
    return false;
}

bool quoted_starts(reader *r) {
    quotes q;
    return find_quotes(r, &q);
}

/* The number of an escape such as \u00e9 that starts `text`, or -1. */
static int64_t read_hex_escape(slice text, char letter, size_t digit_count) {
    char digits[9] = {0};
    if (text.size < 2 + digit_count || text.data[0] != '\\' || text.data[1] != letter) return -1;
    memcpy(digits, text.data + 2, digit_count);
    return strspn(digits, "0123456789abcdefABCDEF") == digit_count ? strtol(digits, NULL, 16) : -1;
}

/* The size of the escape that starts `text`, or 0 if it is none. */
static size_t read_escape(slice text, bool is_python, int64_t *character) {
    static const char names[] = "\"'`\\/bfnrt", meanings[] = "\"'`\\/\b\f\n\r\t";
    const char *name = text.size > 1 ? memchr(names, text.data[1], sizeof names - 1) : NULL;
    if (name && (*name != '`' || is_python)) {
        *character = (uint8_t)meanings[name - names];
        return 2;
    }
    if (is_python) {
        *character = read_hex_escape(text, 'x', 2);
        if (*character >= 0) return 4;
    }
    size_t size = 6;
    *character = read_hex_escape(text, 'u', 4);
    if (*character >= FIRST_HIGH_SURROGATE && *character < FIRST_LOW_SURROGATE) {
        int64_t low = read_hex_escape(slice_from(text, size), 'u', 4) - FIRST_LOW_SURROGATE;
        if (low < 0 || low >= SURROGATE_RANGE) return 0;
        *character = FIRST_PAIRED + (*character - FIRST_HIGH_SURROGATE) * SURROGATE_RANGE + low;
        size = 12;
    } else if (*character < 0 && is_python) {
        *character = read_hex_escape(text, 'U', 8);
        size = 10;
    }
    return *character <= INT32_MAX && utf8proc_codepoint_valid((int32_t)*character) ? size : 0;
}

/* A backslash that escapes nothing stands for itself, as in a regular expression. False if the text has any such. */
static bool unescape(slice text, bool is_python, buffer *out) {
    bool are_all_escapes = true;
    for (;;) {
        const char *backslash = memchr(text.data, '\\', text.size);
        if (!backslash) break;
        buffer_append(out, text.data, (size_t)(backslash - text.data));
        text = slice_from(text, (size_t)(backslash - text.data));
        int64_t character = 0;
        size_t size = read_escape(text, is_python, &character);
        uint8_t bytes[4];
        buffer_append(out, bytes, (size_t)utf8proc_encode_char(size ? (int32_t)character : '\\', bytes));
        are_all_escapes &= size > 0;
        text = slice_from(text, MAX(size, 1));
    }
    buffer_append(out, text.data, text.size);
    return are_all_escapes;
}

static bool is_unescaped_windows_path(slice text) {
    return text.size > 3 && isalpha((uint8_t)text.data[0]) && memcmp(text.data + 1, ":\\", 2) == 0 &&
           text.data[3] != '\\';
}

/* Whether the quote at the cursor stands inside a word, as the middle one of 'it's' does. */
static bool is_apostrophe(reader *r, slice quote) {
    return (slice_is(quote, "'") || slice_is(quote, "’")) && isalnum(reader_byte(r, r->at - 1)) &&
           isalpha(reader_byte(r, r->at + quote.size));
}

bool quoted_read(reader *r, buffer *out) {
    quotes q;
    if (!find_quotes(r, &q)) return false;
    r->at += q.open.size;
    size_t start = r->at;
    while (!reader_match(r, r->at, q.close) || is_apostrophe(r, q.close)) {
        int byte = reader_byte(r, r->at);
        if (byte == END_OF_TEXT) return false;
        r->at++;
        if (byte == '\\' && q.has_escapes && reader_byte(r, r->at) != END_OF_TEXT) r->at++;
    }
    slice text = reader_since(r, start);
    r->at += q.close.size;

    size_t size_before = out->size;
    bool is_verbatim = !q.has_escapes;
    /* In "C:\Users\new" the \U shows that the \n is no escape either. */
    if (q.has_escapes && !unescape(text, !slice_is(q.open, "\""), out)) is_verbatim = is_unescaped_windows_path(text);
    if (is_verbatim) {
        out->size = size_before;
        buffer_append(out, text.data, text.size);
    }
    r->failed |= out->failed;
    return !q.has_escapes || !slice_holds(text, marker_text(r->syntax->quote));
}
