/* The way from the daemons' experts to the device. The device reads those that are pinned, which are the first ones of
 * the mapping; the rest go through staging. Private to this module. */
#pragma once

#include "experts/source/copy_kernel.h"
#include "experts/source/source.h"

typedef struct host_experts host_experts;

/* Pins as much of the source's mapping as it may, and lists the addresses on the device. `kernel` and `memory` are
 * borrowed for the call, and the rest until host_experts_unpin. */
host_experts *host_experts_pin(const experts_config *config, source *from, const copy_kernel *kernel,
                               const host_experts_memory *memory, error *err);
/* Once no queue reads the experts. */
void host_experts_unpin(host_experts *h);

uint64_t host_experts_pinned_bytes(const host_experts *h);
/* Whether the pinning ended because the device saw other bytes in a range. */
bool host_experts_is_misread(const host_experts *h);
/* As the device sees it; NULL for an expert that is not pinned. */
const uint8_t *host_experts_address(const host_experts *h, uint32_t layer, uint32_t expert);

/* Uploads on one queue, which take the staging slots in turn. Start with only the queue set. */
typedef struct {
    queue on;
    uint32_t staged_count;
} upload_run;

/* Queues a copy to the device. Each time that a run comes to the first staging slot, it waits for its queue. */
bool host_experts_upload(host_experts *h, upload_run *run, uint32_t layer, uint32_t expert, uint8_t *to, error *err);
uint32_t host_experts_staging_count(const host_experts *h);
