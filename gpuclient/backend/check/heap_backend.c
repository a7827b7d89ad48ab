#include "backend/check/check.h"

#include <stdlib.h>

static void *allocate(backend *b, uint64_t bytes, error *err) {
    (void)b;
    void *memory;
    if (posix_memalign(&memory, 256, bytes) == 0) return memset(memory, 0, bytes);
    error_of_memory(err);
    return NULL;
}

static void release(backend *b, void *memory) {
    (void)b;
    free(memory);
}

static void copy(backend *b, queue on, void *to, const void *from, uint64_t bytes) {
    (void)b, (void)on;
    memcpy(to, from, bytes);
}

static bool finish(backend *b, queue which, error *err) {
    (void)b, (void)which, (void)err;
    return true;
}

static void destroy(backend *b) {
    cpu_context_destroy(b->context);
    free(b);
}

backend *backend_open_heap(cpu_level level, uint32_t thread_count, error *err) {
    cpu_context *context = cpu_context_create(level, thread_count, err);
    backend *b = context ? alloc_zeroed(sizeof *b, err) : NULL;
    if (!b) {
        cpu_context_destroy(context);
        return NULL;
    }
    *b = (backend){.ops = cpu_context_ops(context),
                   .context = context,
                   .destroy = destroy,
                   .allocate = allocate,
                   .allocate_pinned = allocate,
                   .release = release,
                   .copy = copy,
                   .finish = finish};
    return b;
}
