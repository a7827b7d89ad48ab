#include "backend/cuda/internal.h"

#include <stdlib.h>

static void destroy(backend *b) {
    cuda_backend *c = as_cuda(b);
    close_blas(c);
    close_queues(c);
    release_holdings(c);
    free(c);
}

backend *backend_open_cuda(bool *is_absent, error *err) {
    *is_absent = false;
    cuda_backend *c = alloc_zeroed(sizeof *c, err);
    if (!c) return NULL;
    c->base = (backend){.is_gpu = true, .ops = &cuda_ops, .context = &c->context, .destroy = destroy};
    c->base.fast_paths = &c->context.fast_paths;
    add_memory_calls(&c->base);
    if (open_card(c, is_absent, err) && open_queues(c, err) && open_blas(c, err)) return &c->base;
    destroy(&c->base);
    return NULL;
}
