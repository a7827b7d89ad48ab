#include "flags/values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

int parse_on_off(const char *text) {
    if (find_typed_word("on|true|enabled|1", text) >= 0) return 1;
    return find_typed_word("off|false|disabled|0", text) >= 0 ? 0 : -1;
}

static bool parse_choice(const flag *f, setting *out, error *err) {
    const char *words = f->value[0] == '[' ? f->value + 1 : f->value;
    int on = parse_on_off(out->text);
    int index = on < 0 ? -1 : find_typed_word(words, on ? "on" : "off");
    if (index < 0) index = find_typed_word(words, out->text);
    if (index < 0) return error_set(err, "one of %.*s", (int)strcspn(words, "]"), words);
    out->integer = index;
    return true;
}

static bool parse_real(const char *text, double *out) {
    char *end;
    *out = strtod(text, &end);
    return end != text && is_blank_text(end) && isfinite(*out);
}

bool flag_parse_value(const flag *f, setting *out, error *err) {
    uint64_t bytes = 0;
    switch (f->kind) {
    case FLAG_SWITCH:
        out->integer = parse_on_off(out->text);
        return out->integer >= 0 || error_set(err, "on or off");
    case FLAG_INTEGER:
        return parse_integer(out->text, f->least, f->most, &out->integer) ||
               error_set(err, "a whole number from %" PRId64 " to %" PRId64, f->least, f->most);
    case FLAG_REAL:
        return parse_real(out->text, &out->real) || error_set(err, "a number, such as 0.5");
    case FLAG_SIZE:
        if (!parse_size(out->text, &bytes)) return error_set(err, "a size, such as 512M or 7.5G");
        out->integer = (int64_t)bytes;
        return true;
    case FLAG_CHOICE:
        return parse_choice(f, out, err);
    default:
        return true;
    }
}
