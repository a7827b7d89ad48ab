/* The wait for the host's reply, in a kernel of any number of blocks.
 *
 * Blocks that each kept their own time could disagree, and leave a residual half merged. So the first to arrive waits,
 * and the others take its verdict. The last to leave sets the halt flag, which by then every block has read. */
#pragma once

#include "cuda/tickets.cuh"

/* Far below a display's watchdog. */
constexpr uint64_t MOST_WAIT_NS = 50 * NS_PER_MS;

/* The blocks' shared word is a verdict, plus the count of those that have arrived. */
constexpr uint32_t NO_VERDICT = 0, IN_TIME = 1 << 8, TOO_LATE = 1 << 9;
static_assert(MOST_STEP_TOKENS < IN_TIME, "the count stays below the verdict");

DEVICE uint32_t await_verdict(const mailbox *box, uint32_t awaited) {
    for (uint64_t start_ns = device_clock_ns(); load_acquire(&box->reply) != awaited;) {
        if (device_clock_ns() - start_ns >= MOST_WAIT_NS) return TOO_LATE;
    }
    return IN_TIME;
}

/* A block spins only for one that is already running. */
DEVICE uint32_t agree_on_verdict(uint32_t *word, const mailbox *box, uint32_t awaited) {
    uint32_t seen = gridDim.x > 1 ? atomic_add_global(word, 1) : 0;
    if (seen) {
        while (seen < IN_TIME) seen = atomic_add_global(word, 0);
        fence_device();
        return seen & (IN_TIME | TOO_LATE);
    }
    uint32_t verdict = await_verdict(box, awaited);
    if (gridDim.x > 1) {
        fence_device();
        atomic_add_global(word, verdict);
    }
    return verdict;
}

/* Whether the step goes on. `word` and `leavers` are two of the context's counters. */
DEVICE bool await_or_halt(uint32_t *halt, const await_reply_args &w, uint32_t *word, uint32_t *leavers) {
    uint32_t &verdict = shared_memory<uint32_t>();
    if (threadIdx.x == 0) {
        uint32_t awaited = w.state->awaited;
        verdict = awaited ? agree_on_verdict(word, w.box, awaited) : NO_VERDICT;
    }
    sync_block();
    if (threadIdx.x == 0 && verdict != NO_VERDICT && arrives_last(leavers, gridDim.x)) {
        if (gridDim.x > 1) atomic_add_global(word, 0 - (verdict + gridDim.x));
        if (verdict == TOO_LATE) *halt = 1 + w.layer;
    }
    return verdict != TOO_LATE;
}
