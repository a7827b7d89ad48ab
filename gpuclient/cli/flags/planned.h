/* From flags to the plan's settings, by the table in engine/plan/settings.h. */
#pragma once

#include "cli/flags/options.h"
#include "engine/plan/plan.h"

/* Only the planned settings; the other fields are zero. */
plan_settings plan_settings_of(const setting *options);
/* Complains of the values and combinations that no plan can obey. */
void planned_check(const setting *options, buffer *complaints);

/* --load-mode, with the older switches that mean the same. */
typedef struct {
    const setting *unmapping; /* the flag that asks to leave no weight in the file, or NULL */
    bool locks, reads_directly;
} load_mode;

load_mode load_mode_of(const setting *options);
