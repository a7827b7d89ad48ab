/* The profile of `expert bench`: each part of a decode step beside its floor. */
#pragma once

#include "backend/profile/profile.h"
#include "cli/terminal/output.h"

typedef struct {
    ceilings machine;
    profile_totals totals;
    engine_stats stats;
    const plan *plan;
    uint32_t step_count;
} profile_report;

json_t *json_of_ceilings(const ceilings *c);
json_t *profile_report_json(const profile_report *r);
void profile_report_print(const profile_report *r, FILE *out);
