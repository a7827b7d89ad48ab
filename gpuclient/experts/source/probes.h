/* Times the two miss paths at start-up, for the cost model of policy/costs.h. Private to this module. */
#pragma once

#include "experts/miss_paths.h"
#include "experts/source/host_experts.h"

typedef struct {
    const experts_config *config;
    const fleet *daemons;
    source *source;
    const host_experts *host_experts;
    const copy_kernel *kernel;
    uint8_t *staging; /* for the largest expert */
} probe_rig;

/* Probes each daemon once, on its first layer, and fills in `costs` by layer: all of them, or for PROBES_FETCH only the
 * copy's. `*best_copy_share` is the share of a step's misses that is best copied, or 0 where no COMPUTE was timed. */
bool measure_costs(const probe_rig *rig, probe_set set, miss_costs *costs, double *best_copy_share, error *err);
