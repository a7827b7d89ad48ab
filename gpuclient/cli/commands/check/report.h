/* What `expert check` has found, in a form that a user can post: it holds no path, and no name of a user, host or file.
 */
#pragma once

#include "backend/profile/profile.h"
#include "cli/terminal/output.h"

typedef struct {
    const char *model_path; /* or NULL */
    json_t *machine;        /* facts, under the keys that docs/reference/json.md lists */
    json_t *checks;
    uint32_t failure_count;
    bool is_incomplete; /* for want of memory */

    bool has_ceilings;
    ceilings limits;
    timings times;
} check_report;

check_report check_report_begin(const char *model_path);
void check_report_end(check_report *r);

/* Takes `value`. */
void check_report_note(check_report *r, const char *key, json_t *value);
void check_report_add(check_report *r, const char *group, const char *name, bool passed, const error *detail);

bool check_report_print(const check_report *r, bool as_json, error *err);
