/* What the programs that measure speed share. */
#pragma once

#include "flags/flags.h"

typedef struct {
    const char *name;
    const char *needed_usage; /* the one flag that must be given, as the usage line shows it */
    const char *purpose;
    flag_table flags;
    size_t needed_flag, help_flag; /* indices into `flags` */
    bool (*run)(const setting *settings, error *err);
} tool;

/* Returns the exit status. */
int tool_main(const tool *t, int argc, char **argv);

/* Waits until the threads of the side that has just had its turn have stopped spinning. */
void tool_let_workers_sleep(void);

/* It sorts `values` in place. */
double tool_median(double *values, size_t count);
