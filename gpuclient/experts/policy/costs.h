/* The cost model for copying an absent expert or having a daemon compute it: in decode and in prefill, for a daemon on
 * this machine and across a network. All times are in ns. It is told what the probes took, and reads no clock. */
#pragma once

#include "base/base.h"

/* The best time of each probe, all on experts of one size. */
typedef struct {
    double trip_ns;    /* a request that does nothing */
    double copy_ns;    /* of one expert */
    double experts_ns; /* a COMPUTE of `expert_count` experts, for one row each */
    double rows_ns;    /* the same, for `rows_each` rows each */
    uint32_t expert_count, rows_each;
    uint32_t job_rows; /* the most rows that share one reading of an expert */
    uint64_t expert_bytes;
    uint64_t row_bytes; /* where rows cross the same link as weights do; 0 in shared memory */
    bool is_client_cpu;
} probe_times;

/* For one layer's experts. */
typedef struct {
    double trip_ns;     /* a request that does nothing */
    double copy_ns;     /* an expert goes to the device */
    double expert_ns;   /* the daemon reads an expert for its first row */
    double row_ns;      /* and computes each further row */
    double transfer_ns; /* a row crosses the link, either way */
    bool is_client_cpu; /* the client's own arithmetic is then as slow as the daemon's, and otherwise free */
} miss_costs;

/* A layer's absent experts. */
typedef struct {
    uint32_t expert_count, row_count;
    uint32_t moved_rows; /* inputs and outputs, if the daemon computes */
    double copy_count;   /* less than expert_count where later ubatches share the copies */
} miss_work;

/* For a layer whose experts have `expert_bytes`. */
miss_costs costs_from_probes(const probe_times *times, uint64_t expert_bytes);

/* ---- Where both ways share one connection, it is all or none. */

/* The time that computing the work saves over copying it. Negative where copying is faster. */
double costs_computing_gain_ns(const miss_costs *costs, miss_work work);

/* ---- Where they run side by side, they should end together. */

/* The share of `expert_count` misses, of one row each, to copy. */
double costs_copy_share(const miss_costs *costs, uint32_t expert_count);
/* A copy costs the same for any number of rows, so the daemon gets the experts with the fewest. `row_counts` is
 * ascending, and the result is how many of the first to compute. They fit one request of `most_rows`, or are all. */
uint32_t costs_split(const miss_costs *costs, const uint32_t *row_counts, uint32_t expert_count, uint32_t most_rows);
