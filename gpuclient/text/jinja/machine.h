/* The memory, limits and error exit of one parse or render. Private to this module. Everything is allocated from an
 * arena, so a failure jumps straight out and leaks nothing. */
#pragma once

#include "text/jinja/jinja.h"

#include <setjmp.h>

typedef struct {
    struct chunk *chunks;
    char *spare;
    size_t spare_bytes, heap_bytes, output_bytes;
    uint64_t steps;
    uint64_t data_bytes, pair_steps; /* what the data adds to the limits */
    uint64_t writes;                 /* to namespaces and lists; see execute_for */
    uint32_t depth, line;
    struct watcher *watcher;             /* or NULL */
    const struct list *shared_ranges[2]; /* 0, 1, 2... and its reverse, of which most calls of `range` return a part */
    const struct tm *now;
    error *err;
    jmp_buf escape;
} machine;

/* False when `task` called machine_fail. */
bool machine_run(machine *m, void (*task)(machine *m, void *argument), void *argument, error *err);
void machine_free(machine *m);

__attribute__((noreturn)) void machine_fail(machine *m, const char *format, ...) PRINTF_LIKE(2);
/* Raises the limits for `bytes` more of input data. `item_count` is its length if it is a list, or else 0. */
void machine_allow(machine *m, size_t bytes, size_t item_count);
/* The output lies outside the arena, but shares its limit. */
void machine_count_output(machine *m, size_t bytes);
/* Zeroed memory from the arena. */
__attribute__((returns_nonnull)) void *machine_alloc(machine *m, size_t bytes);
/* A copy of `data` in the arena. */
__attribute__((returns_nonnull)) void *machine_keep(machine *m, const void *data, size_t bytes);
/* A step is a node of the template, an item of a list, or a few bytes of a string. */
void machine_spend(machine *m, uint64_t steps);
/* These bracket each level of a recursion. */
void machine_enter(machine *m);
void machine_leave(machine *m);
