/* What a machine can do at best, and where a decode step's time goes on it. For the back end's one thread. */
#pragma once

#include "backend/backend.h"

/* Rates are bytes a second. On the CPU the device's memory is RAM, and the link is a memcpy. */
typedef struct {
    double device_rate, link_rate, ram_rate;
    double kernel_ns;  /* a kernel in a graph that does next to nothing; on the CPU, a read of the clock */
    double mailbox_ns; /* a computed miss in a graph, which the host answers at once; 0 with no working mailbox */
} ceilings;

/* Takes up to 1 GiB of each memory for a moment, and destroys the back end's graphs. */
bool ceilings_measure(ceilings *out, backend *b, uint32_t thread_count, error *err);
/* Plain loads of the widest kind. Each of RAM_READ_WAYS ways reads its own part of `memory`, and the best counts. */
enum { RAM_READ_WAYS = 8 };
double ceilings_read_ram(thread_pool *readers, region memory);

/* ---- The hot kernels' times, at Qwen3.6's shapes: for 1, 4 and 16 tokens, and for a prefill ubatch. */

enum { MOST_TIMED_KERNELS = 32, TIMED_BATCHES = 4, TIMED_PREFILL_TOKENS = 512, TIMED_CONTEXT = 8192 };

typedef struct {
    uint32_t token_count;
    const char *skipped; /* why it has no time; or NULL */
    double ns, floor_ns; /* the floor is its bytes at the memory's or the link's ceiling, and one launch at least */
    uint64_t bytes, operations;
} kernel_time;

typedef struct {
    const char *name;
    uint32_t batch_count;
    kernel_time batches[TIMED_BATCHES];
} kernel_times;

typedef struct {
    uint32_t kernel_count;
    kernel_times kernels[MOST_TIMED_KERNELS];
} timings;

/* Skips what would not fit in `budget_ns`. It goes on past a kernel that fails, and returns the first such failure.
 * Takes up to 608 MiB for a moment, and destroys the back end's graphs. */
bool timings_measure(timings *out, backend *b, const ceilings *machine, uint64_t budget_ns, error *err);

/* ---- A decode step's parts. */

typedef struct profile profile;

/* Puts a sample after each op of the back end's, so it must come before any graph is captured. Destroy it after the
 * back end. */
profile *profile_create(backend *b, error *err);
void profile_destroy(profile *p);
/* Only decode steps may run between these two. */
bool profile_start(profile *p, error *err);
bool profile_stop(profile *p, profile_totals *out, error *err);
