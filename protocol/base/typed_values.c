/* Words, numbers and sizes as people read and type them. */
#include "base/base.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* A value from an environment file may end in CR or LF. */
static const char blanks[] = " \t\r\n";

bool is_blank_text(const char *text) {
    return !text[strspn(text, blanks)];
}

static bool is_word(const char *text, const char *word, size_t size) {
    text += strspn(text, blanks);
    return strncasecmp(text, word, size) == 0 && is_blank_text(text + size);
}

int find_typed_word(const char *words, const char *text) {
    for (int index = 0; *words; index++) {
        size_t size = strcspn(words, "|]");
        if (is_word(text, words, size)) return index;
        words += size;
        if (*words) words++;
    }
    return -1;
}

bool parse_integer(const char *text, int64_t least, int64_t most, int64_t *out) {
    char *end;
    errno = 0;
    *out = strtoll(text, &end, 10);
    return end != text && is_blank_text(end) && !errno && *out >= least && *out <= most;
}

bool parse_size(const char *text, uint64_t *bytes) {
    static const char *const units[] = {"|b", "k|kb|kib", "m|mb|mib", "g|gb|gib", "t|tb|tib"};
    char *end;
    double number = strtod(text, &end);
    if (end == text || strpbrk(text, "xX")) return false; /* strtod would take hexadecimal */
    for (int power = 0; power < (int)COUNT_OF(units); power++) {
        if (find_typed_word(units[power], end) < 0) continue;
        double value = ldexp(number, 10 * power);
        if (!(value >= 0 && value < 0x1p60) || (power == 0 && value != floor(value))) return false;
        *bytes = (uint64_t)value;
        return true;
    }
    return false;
}

size_text size_format(uint64_t bytes) {
    size_text out;
    if (bytes >= 10 * GIB) {
        snprintf(out.text, sizeof out.text, "%.1f GiB", (double)bytes / GIB);
    } else if (bytes >= MIB) {
        snprintf(out.text, sizeof out.text, "%.1f MiB", (double)bytes / MIB);
    } else if (bytes >= KIB) {
        snprintf(out.text, sizeof out.text, "%.1f KiB", (double)bytes / KIB);
    } else {
        snprintf(out.text, sizeof out.text, "%u B", (unsigned)bytes);
    }
    return out;
}
