/* Times one kernel at one batch. Private to this module. */
#pragma once

#include "backend/check/rig.h"
#include "backend/profile/profile.h"

#define NO_POOL FORMAT_ID_LIMIT

typedef struct {
    rig *r;
    op_batch batch; /* the positions are left to the workload */
    kernel_time *result;

    /* Valid blocks of one format, more than any cache holds. */
    region pool;
    uint32_t pool_format;  /* or NO_POOL */
    const uint8_t *shared; /* r->shared on the device, once a workload has pinned it */

    /* The stopwatch's own. */
    const ceilings *machine;
    uint64_t budget_ns, deadline_ns, pool_at;
    uint32_t filled_format;
    /* By the host's clock, for each operation or byte: at this kernel's batch before, and the least of any; or 0. */
    double earlier_ns_each, best_ns_each;
} stopwatch;

/* Lays out its arguments, and calls stopwatch_time. */
typedef void workload(stopwatch *w, const void *argument);

typedef struct {
    const char *name;
    workload *prepare;
    const void *argument;
    uint32_t pool_format; /* or NO_POOL */
    bool is_decode_only;
    bool crosses_link; /* and so is timed only on a card */
} hot_kernel;

/* Ends in a NULL name. */
extern const hot_kernel hot_kernels[];

/* The next `count` values of the pool, which wraps. */
uint8_t *stopwatch_take(stopwatch *w, uint64_t count);
/* Queues the work once, on other parts of the pool each time. */
typedef void timed_work(stopwatch *w, const op_batch *batch, void *state);
/* `bytes` is the least that the work must move, and `operations` its multiplications and additions. */
void stopwatch_time(stopwatch *w, timed_work *work, void *state, uint64_t bytes, uint64_t operations);
