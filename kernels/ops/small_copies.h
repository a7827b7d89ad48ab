/* A decode step's traffic between pinned and device memory, which one kernel carries each way. A card's copy engine
 * serves all queues in the order of submission, so there it would wait behind the cache's fills. */
#pragma once

#include "base/base.h"

#include <assert.h>

enum { MOST_SMALL_COPIES = 8 };

/* Of whole, aligned 32-bit words. */
typedef struct {
    void *to;
    const void *from;
    uint64_t bytes;
} small_copy;

/* table[indices[i]] = addresses[i], for each i below *count. No index comes twice. All but the table is pinned, and is
 * read when the kernel runs, so one graph serves any changes. */
typedef struct {
    const uint8_t **table; /* or NULL for no changes */
    uint32_t *count, *indices;
    const uint8_t **addresses;
} table_changes;

/* They run in any order, so none may write what another reads or writes. */
typedef struct {
    uint32_t count;
    small_copy items[MOST_SMALL_COPIES];
    table_changes changes;
} small_copies;

static inline void small_copies_add(small_copies *list, void *to, const void *from, uint64_t bytes) {
    assert(list->count < MOST_SMALL_COPIES && bytes % sizeof(uint32_t) == 0);
    small_copy copy = {.to = to, .from = from, .bytes = bytes};
    list->items[list->count++] = copy;
}
