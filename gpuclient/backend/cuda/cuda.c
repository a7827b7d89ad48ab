#include "backend/cuda/internal.h"

#include <stdatomic.h>
#include <stdlib.h>

static atomic_uint open_count; /* of the back ends that share the process's one context */

static void destroy(backend *b) {
    cuda_backend *c = as_cuda(b);
    close_blas(c);
    close_queues(c);
    release_holdings(c);
    free(c);
    open_count--;
}

static bool take_tickets(cuda_backend *c, error *err) {
    c->context.tickets = c->base.allocate(&c->base, CUDA_TICKET_COUNT * sizeof(uint32_t), err);
    return c->context.tickets != NULL;
}

backend *backend_open_cuda(bool *is_absent, error *err) {
    *is_absent = false;
    cuda_backend *c = alloc_zeroed(sizeof *c, err);
    if (!c) return NULL;
    open_count++;
    c->base = (backend){.is_gpu = true, .ops = &cuda_ops, .context = &c->context, .destroy = destroy};
    c->base.fast_paths = &c->context.fast_paths;
    add_memory_calls(&c->base);
    if (open_card(c, is_absent, err) && open_queues(c, err) && open_blas(c, err) && take_tickets(c, err))
        return &c->base;
    destroy(&c->base);
    return NULL;
}

bool backend_sees_cuda_card(void) {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

void backend_release_cuda(void) {
    if (!open_count) cudaDeviceReset();
}
