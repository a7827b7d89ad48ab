/* UTF-8 strings that remember, for each byte, where it came from. Offsets are in bytes. Private to this module. */
#pragma once

#include "text/jinja/machine.h"

#define NOT_FOUND SIZE_MAX

/* Where a byte came from. The first two values let a bool "is data" serve as an origin; the rest are for watches. */
typedef uint16_t origin;
enum { ORIGIN_TEMPLATE, ORIGIN_DATA, ORIGIN_FIRST_WATCH, ORIGIN_HIDES_TAGS = 0x8000 };

/* A text being built. Start from all zeros. Bytes once written never change, so a text may point into a builder that is
 * still growing. */
typedef struct {
    char *data;
    origin *origins;
    size_t size, capacity;
    jinja_output *sink; /* if set, it gets the bytes, and the builder only counts them */
} builder;

typedef struct {
    const char *data;
    size_t size;
    const origin *origins; /* or NULL, when `origin` speaks for every byte */
    origin origin;
    builder *owner; /* or NULL; see text_join */
} text;

text text_of(slice bytes, origin from);
slice text_bytes(text t);
text text_part(text t, size_t from, size_t to);
origin text_origin(text t, size_t at);
bool text_has_data(text t);
text text_join(machine *m, text a, text b);

/* Byte order, which in UTF-8 is the order of code points. */
int text_compare(machine *m, text a, text b);
/* The offset of `part` in `t`, from `from` on, or NOT_FOUND. It skips tags that a watch hides. */
size_t text_find(machine *m, text t, size_t from, text part);
/* The code point at `*at`, which moves past it. */
int32_t text_next(text t, size_t *at);
size_t text_length(machine *m, text t);

enum { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = 3 };
/* Strips the characters of `set`, or white space when that is NULL. */
text text_strip(machine *m, text t, unsigned sides, const text *set);
/* As Python's str.isspace. */
bool code_is_space(int32_t code);

typedef enum { CASE_LOWER, CASE_UPPER, CASE_CAPITAL, CASE_TITLE } letter_case;
text text_recase(machine *m, text t, letter_case wanted);

void builder_add(machine *m, builder *b, text t);
void builder_add_string(machine *m, builder *b, const char *string, origin from);
void builder_add_code(machine *m, builder *b, int32_t code, origin from);
text builder_text(const builder *b);
