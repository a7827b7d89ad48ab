/* The rules of numbers. A bound becomes a pattern over digits, so a bounded number has no exponent. With a fraction it
 * has at most 15 digits, which doubles tell apart: one that is past a bound as a decimal is still past it
 * once parsed. */
#include "text/grammar/schema.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WHOLE "-?(0|[1-9]\\d{0,17})" /* fits in 64 bits */

enum { EXACT_DIGITS = 15, MOST_PLACES = 330 };

typedef struct {
    const char *keyword, *exclusive_keyword;
    double sign; /* multiplied by this, a maximum becomes a minimum */
} side;

static const side sides[] = {{.keyword = "minimum", .exclusive_keyword = "exclusiveMinimum", .sign = 1},
                             {.keyword = "maximum", .exclusive_keyword = "exclusiveMaximum", .sign = -1}};

/* `value` is multiplied by the side's sign. `stated` is NULL when there is no bound. */
typedef struct {
    const json_t *stated;
    double value;
    bool is_exclusive;
} bound;

static void tighten(bound *b, const side *s, const json_t *stated, bool is_exclusive) {
    double value = s->sign * json_number_value(stated);
    if (json_is_number(stated) && (!b->stated || value > b->value || (value == b->value && is_exclusive)))
        *b = (bound){.stated = stated, .value = value, .is_exclusive = is_exclusive};
}

static bound bound_of(const conjunction *all, const side *s) {
    bound b = {0};
    for (uint32_t i = 0; i < all->count; i++) {
        const json_t *exclusive = json_object_get(all->schemas[i], s->exclusive_keyword);
        tighten(&b, s, json_object_get(all->schemas[i], s->keyword), json_is_true(exclusive)); /* as in draft 4 */
        tighten(&b, s, exclusive, true);
    }
    return b;
}

bool number_fits(const conjunction *all, double value) {
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        bound b = bound_of(all, &sides[i]);
        if (b.stated && (b.is_exclusive ? sides[i].sign * value <= b.value : sides[i].sign * value < b.value))
            return false;
    }
    return true;
}

void number_spell(double value, buffer *out) {
    char text[2 * MOST_PLACES];
    for (int places = 0; places < MOST_PLACES; places++) {
        snprintf(text, sizeof text, "%.*f", places, value);
        if (strtod(text, NULL) == value) break;
    }
    buffer_printf(out, "%s", text);
}

/* Appends a pattern for the start of each unsigned number above `digits`: one with a longer whole part, or one whose
 * first differing digit is higher. */
static void add_above(buffer *pattern, const char *digits, bool or_equal) {
    size_t whole = strcspn(digits, ".");
    size_t size = MIN(strlen(digits), (size_t)20); /* nothing longer is ever written */
    buffer_printf(pattern, "(\\d{%zu}", MIN(whole, size) + 1);
    for (size_t i = 0; i < size; i++) {
        if (digits[i] == '.' || digits[i] == '9') continue;
        buffer_printf(pattern, "|");
        pattern_quote(pattern, (slice){digits, i});
        buffer_printf(pattern, "[%c-9]\\d{%zu}", digits[i] + 1, i < whole ? MIN(whole, size) - i - 1 : 0);
    }
    buffer_printf(pattern, "|");
    pattern_quote(pattern, (slice){digits, size});
    if (!or_equal) buffer_printf(pattern, "%s", whole < size ? "0*[1-9]" : "\\.0*[1-9]");
    buffer_printf(pattern, ")");
}

/* A bound that excludes zero requires a large magnitude, as a MATCHING pattern. One that includes zero forbids a large
 * magnitude of the other sign, as an AVOIDING pattern. */
static void add_bound(buffer *patterns, const side *s, bound b) {
    buffer digits = {0};
    if (json_is_integer(b.stated)) {
        buffer_printf(&digits, "%" JSON_INTEGER_FORMAT, json_integer_value(b.stated));
    } else {
        number_spell(b.value, &digits);
    }
    bool excludes_zero = b.value > 0 || (b.value == 0 && b.is_exclusive);
    buffer_printf(patterns, "%c^%s", excludes_zero ? MATCHING : AVOIDING, excludes_zero == (s->sign > 0) ? "" : "-");
    if (!digits.failed) add_above(patterns, digits.data + (*digits.data == '-'), excludes_zero != b.is_exclusive);
    buffer_append(patterns, "", 1);
    patterns->failed |= digits.failed;
    buffer_free(&digits);
}

rule_id number_rule(compiler *c, const conjunction *all, bool allows_fraction) {
    buffer patterns = {0};
    bound bounds[] = {bound_of(all, &sides[0]), bound_of(all, &sides[1])};
    bool is_bounded = bounds[0].stated || bounds[1].stated;
    buffer_printf(&patterns, "%c^(" WHOLE, MATCHING);
    if (allows_fraction && !is_bounded) buffer_printf(&patterns, "(\\.\\d{1,17})?([eE][+-]?\\d\\d?)?");
    for (int whole = 1; allows_fraction && is_bounded && whole < EXACT_DIGITS; whole++)
        buffer_printf(&patterns, "|-?[%d-9]\\d{%d}\\.\\d{1,%d}", whole > 1, whole - 1, EXACT_DIGITS - whole);
    buffer_printf(&patterns, ")$%c", 0);
    patterns_add(&patterns, AVOIDING, "^-0(\\.0*)?$");
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        if (bounds[i].stated) add_bound(&patterns, &sides[i], bounds[i]);
    }
    return rule_text(c->b, (rule){.most = UNBOUNDED}, &patterns);
}
