/* Tickets: of the blocks that share some work, the last to arrive finishes it, which saves a launch. No block waits for
 * another, so they need not all fit on the card at once.
 *
 * The counters are the context's. Each is 0 between kernels, so a kernel on QUEUE_MAIN may use any of them. */
#pragma once

#include "cuda/kernel.cuh"

inline uint32_t *tickets_of(const op_batch *batch) {
    return static_cast<const cuda_context *>(batch->context)->tickets;
}

/* One thread of each of `block_count` blocks calls this, after a barrier. In the last block, what follows the next
 * barrier comes after all that the others did before theirs. That block must not read their stores by load_constant. */
DEVICE bool arrives_last(uint32_t *counter, uint32_t block_count) {
    if (block_count == 1) return true;
    fence_device();
    if (atomic_add_global(counter, 1) != block_count - 1) return false;
    fence_device();
    atomic_add_global(counter, 0 - block_count);
    return true;
}

/* The same for a whole block, with its barriers. It overwrites the first byte of shared memory. */
DEVICE bool is_last_block(uint32_t *counter, uint32_t block_count) {
    bool &told = shared_memory<bool>();
    sync_block();
    if (threadIdx.x == 0) told = arrives_last(counter, block_count);
    sync_block();
    bool is_last = told;
    sync_block();
    return is_last;
}
