#include "base/base.h"

#include <errno.h>
#include <stdlib.h>

void *alloc_array(size_t count, size_t item_bytes, error *err) {
    void *memory = calloc(MAX(count, 1), MAX(item_bytes, 1));
    if (memory) return memory;
    error_set(err, "out of memory for %zu items of %zu bytes", count, item_bytes);
    error_add_limits_of(err, ENOMEM);
    return NULL;
}

void *alloc_zeroed(size_t bytes, error *err) {
    return alloc_array(1, bytes, err);
}

void *arena_take(arena *a, uint64_t count, uint64_t item_bytes) {
    uintptr_t base = a->base ? (uintptr_t)a->base : PAGE_BYTES; /* so that a measuring arena never returns NULL */
    uintptr_t address = base + a->used_bytes;
    a->used_bytes += ROUND_UP(count * item_bytes, 256);
    a->peak_bytes = MAX(a->peak_bytes, a->used_bytes);
    return (void *)address;
}
