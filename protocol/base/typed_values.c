/* Words, numbers and sizes as people type them. */
#include "base/base.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* A value from a file of variables may keep its line's end. */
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
        words += size + (words[size] != 0);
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
    if (end == text || strpbrk(text, "xX")) return false;
    for (int power = 0; power < (int)COUNT_OF(units); power++) {
        double value = ldexp(number, 10 * power);
        if (find_typed_word(units[power], end) < 0) continue;
        if (!(value >= 0 && value < 0x1p60) || (power == 0 && value != floor(value))) return false;
        *bytes = (uint64_t)value;
        return true;
    }
    return false;
}
