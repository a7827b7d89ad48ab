#include "experts/policy/costs.h"

miss_costs costs_from_probes(const probe_times *times, uint64_t expert_bytes) {
    double transfer_ns = times->copy_ns * (double)times->row_bytes / (double)times->expert_bytes;
    double expert_ns = (times->experts_ns - times->trip_ns) / times->expert_count - transfer_ns;
    expert_ns = MAX(expert_ns, 0);

    /* A few rows may hide behind the reading of the weights, but each full job reads them again. */
    uint32_t further_rows = times->expert_count * (times->rows_each - 1);
    double row_ns = (times->rows_ns - times->experts_ns) / further_rows - transfer_ns;
    row_ns = MAX(row_ns, expert_ns / times->job_rows);

    double scale = (double)expert_bytes / (double)times->expert_bytes;
    return (miss_costs){
        .trip_ns = times->trip_ns,
        .copy_ns = times->copy_ns * scale,
        .expert_ns = expert_ns * scale,
        .row_ns = row_ns * scale,
        .transfer_ns = transfer_ns,
        .is_client_cpu = times->is_client_cpu,
    };
}

static double arithmetic_ns(const miss_costs *costs, miss_work work) {
    return work.expert_count * costs->expert_ns + (work.row_count - work.expert_count) * costs->row_ns;
}

static double compute_ns(const miss_costs *costs, miss_work work) {
    return costs->trip_ns + work.moved_rows * costs->transfer_ns + arithmetic_ns(costs, work);
}

double costs_computing_gain_ns(const miss_costs *costs, miss_work work) {
    double own_ns = costs->is_client_cpu ? arithmetic_ns(costs, work) : 0;
    return work.copy_count * costs->copy_ns + own_ns - compute_ns(costs, work);
}

double costs_copy_share(const miss_costs *costs, uint32_t expert_count) {
    double daemon_ns = compute_ns(costs, (miss_work){.expert_count = expert_count, .row_count = expert_count});
    return daemon_ns / (daemon_ns + expert_count * costs->copy_ns);
}

uint32_t costs_split(const miss_costs *costs, const uint32_t *row_counts, uint32_t expert_count, uint32_t most_rows) {
    miss_work computed = {0}, all = {.expert_count = expert_count};
    for (uint32_t i = 0; i < expert_count; i++) all.row_count += row_counts[i];

    while (computed.expert_count < expert_count) {
        miss_work more = {
            .expert_count = computed.expert_count + 1,
            .row_count = computed.row_count + row_counts[computed.expert_count],
        };
        double copies_ns = (expert_count - computed.expert_count) * costs->copy_ns;
        if (more.row_count > most_rows)
            return compute_ns(costs, all) < copies_ns ? expert_count : computed.expert_count;
        if (compute_ns(costs, more) >= copies_ns) break;
        computed = more;
    }
    return computed.expert_count;
}
