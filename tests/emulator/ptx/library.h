/* The emulator's second mode. With EMULATOR_PTX, a launch runs nvcc's PTX of its kernel in place of the host's code. */
#pragma once

#include "emulator/threads.h"

#include <stdio.h>

namespace ptx {

/* The sm_ number that the PTX was compiled for, or 0 without EMULATOR_PTX. */
int generation();
cudaError_t queue_kernel(const cudaLaunchConfig_t &config, const void *host_kernel, emulator::argument_list arguments);
/* A JSON array, with an object for each kernel that has run. */
void write_counts(FILE *file);
/* Adds a call of cuBLAS to the journal. */
void write_blas_call();

} // namespace ptx
