/* What the files of the CUDA back end share. */
#pragma once

#include "backend/backend.h"
#include "cuda/cuda.h"

typedef struct blas blas;
typedef struct holding holding;

typedef struct {
    backend base;
    cuda_context context;
    cudaEvent_t mark; /* a wait keeps what the event held when it was queued, so one serves every ordering */
    blas *blas;
    holding *holdings;
    backend_graph *graphs;
    uint64_t wait_count, launches_before_capture;
    uint64_t free_without_us_bytes;
    int generation; /* the card's sm_ number */
} cuda_backend;

static inline cuda_backend *as_cuda(backend *b) {
    return (cuda_backend *)b;
}

/* ---- context.c */

/* Creates the context on the first card, and sets what the back end and its kernels know of the card. */
bool open_card(cuda_backend *c, bool *is_absent, error *err);

/* ---- memory.c */

void add_memory_calls(backend *b);
void release_holdings(cuda_backend *c);

/* ---- queues.c */

bool open_queues(cuda_backend *c, error *err);
/* Waits for the queues, and destroys the graphs too. */
void close_queues(cuda_backend *c);

/* ---- blas.c */

/* Loads cuBLAS, and sets context.gemm. */
bool open_blas(cuda_backend *c, error *err);
void close_blas(cuda_backend *c);
