/* Checks of a back end against ref/, with no model. `expert check` and the tests run all of them, and the start-up
 * check a few of their smallest cases. For the back end's one thread. */
#pragma once

#include "backend/backend.h"
#include "cpu/cpu.h"

typedef struct checker checker;

typedef struct {
    const char *name; /* says what holds when it passes */
    void (*run)(checker *ck);
} check_case;

typedef struct {
    const char *name;
    const check_case *cases;
    bool needs_card;
    bool is_daemons_work; /* which the CPU does beside a card too */
} check_group;

/* This list, and each group's, ends in a NULL name. */
extern const check_group check_groups[];

/* `detail` says why it failed, or what it did. `other_threads` is NULL, or a CPU back end like `b` with another thread
 * count, which must give the same bits. It leaves nothing allocated, and destroys the back end's graphs. */
bool check_run(const check_case *c, backend *b, backend *other_threads, error *detail);

/* The CPU's ops of one level over exact heap blocks, where AddressSanitizer sees any overrun. Only for checks. */
backend *backend_open_heap(cpu_level level, uint32_t thread_count, error *err);
