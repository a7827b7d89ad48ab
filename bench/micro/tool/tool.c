#include "tool/tool.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_FLAGS = 16 };

int tool_main(const tool *t, int argc, char **argv) {
    assert(t->flags.count <= MOST_FLAGS);
    setting settings[MOST_FLAGS] = {0};
    buffer complaints = {0};
    flags_parse(t->flags, settings, argc - 1, argv + 1, &complaints);
    if (!settings[t->needed_flag].source) flags_complain(&complaints, t->needed_usage, "this is needed; see --help");

    int status = 0;
    error err;
    if (settings[t->help_flag].integer) {
        printf("Usage: %s %s [flags]\n\n%s\n\n", t->name, t->needed_usage, t->purpose);
        flags_print_help(t->flags);
    } else if (complaints.size) {
        fputs(complaints.data, stderr);
        status = 2;
    } else if (!t->run(settings, &err)) {
        log_line("%s: %s", t->name, err.message);
        status = 1;
    }
    buffer_free(&complaints);
    settings_free(settings, t->flags.count);
    return status;
}

void tool_let_workers_sleep(void) {
    for (int i = 0; i < 2; i++) {
        for (spinner wait = {0}; spinner_turn(&wait);) continue;
    }
}

static int compare_values(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

double tool_median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_values);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}
