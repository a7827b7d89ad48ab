/* What the programs that measure speed share. */
#pragma once

#include "flags/flags.h"

typedef struct {
    const char *name, *needed_usage, *purpose;
    flag_table flags;
    size_t needed_flag, help_flag;
    bool (*run)(const setting *settings, error *err);
} tool;

/* Returns the exit status. */
int tool_main(const tool *t, int argc, char **argv);

/* Until the threads of the side that has just had its turn have stopped spinning. */
void tool_let_workers_sleep(void);

/* Sorts the values. */
double tool_median(double *values, size_t count);
