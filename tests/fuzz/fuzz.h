/* A target defines fuzz_one. libFuzzer calls it through engine.c, and the tests through replay.c, for each file in
 * corpus/TARGET. Beyond what the sanitizers see, it checks promises of the code that it drives. */
#pragma once

#include "support/check.h"

/* The input has exactly its size, so that reading past it is caught, and is aligned for any type. */
void fuzz_one(slice input);

/* Takes a first line off `rest`, without its newline. */
static inline slice take_line(slice *rest) {
    const char *end = (const char *)memchr(rest->data, '\n', rest->size);
    slice line = {rest->data, end ? (size_t)(end - rest->data) : rest->size};
    size_t taken = line.size + (end != NULL);
    *rest = (slice){rest->data + taken, rest->size - taken};
    return line;
}
