/* Runs the kernel that copies a step's misses, outside any step and on QUEUE_COPY, to check it and to time it. Private
 * to this module. */
#pragma once

#include "backend/backend.h"

enum { MOST_KERNEL_COPIES = 4 };

typedef struct {
    backend *backend;
    dispatch_state *host, *device;
    uint8_t *slots[MOST_KERNEL_COPIES]; /* idle, and each large enough for any expert */
} copy_kernel;

/* Tells the device to copy from[i] to slots[i]. */
void copy_kernel_list(const copy_kernel *k, const uint8_t *const *from, uint32_t count);
void copy_kernel_queue(const copy_kernel *k, uint64_t expert_bytes);
