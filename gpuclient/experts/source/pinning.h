/* Registers the host experts with the device: as much as is wanted, as leaves the system room, and as the device reads
 * right. Private to this module. */
#pragma once

#include "experts/layout.h"
#include "experts/source/copy_kernel.h"

typedef struct {
    /* The caller sets these. */
    const catalog *catalog;
    copy_kernel kernel;
    region mapping; /* all zeros leaves nothing to pin */
    address_table addresses;
    uint8_t *staging; /* pinned, for the largest expert */

    uint64_t bytes;     /* pinned, from the mapping's start */
    bool is_misread;    /* the device saw other bytes in the range after those */
    bool *starts_range; /* [layer][expert] */
} pinning;

/* pinning_end must follow, after a failure too. */
bool pinning_begin(pinning *p, uint64_t wanted_bytes, error *err);
void pinning_end(pinning *p);
