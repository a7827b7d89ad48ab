/* cuBLAS, loaded at run time so that the program starts without it. */
#include "backend/cuda/internal.h"
#include "ops/scratch.h"

#include <cublas_v2.h>
#include <dlfcn.h>
#include <stdlib.h>

#define TEXT_OF(number) #number
#define LIBRARY_NAME(major) "libcublas.so." TEXT_OF(major)

#define BLAS_CALLS(X)                                                                                                  \
    X(cublasCreate_v2)                                                                                                 \
    X(cublasDestroy_v2) X(cublasSetStream_v2) X(cublasSetWorkspace_v2) X(cublasGemmEx) X(cublasGetStatusString)

struct blas {
    cublasHandle_t handle;
#define DECLARE_CALL(name) __typeof__(name) *(name);
    BLAS_CALLS(DECLARE_CALL)
};

static bool load_calls(blas *l, error *err) {
    /* Never closed: it registers exit handlers with the driver. */
    void *library = dlopen(LIBRARY_NAME(CUBLAS_VER_MAJOR), RTLD_NOW | RTLD_LOCAL);
    if (!library) library = dlopen(CUDA_LIBRARY_DIRECTORY "/" LIBRARY_NAME(CUBLAS_VER_MAJOR), RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return error_set(err, "loading cuBLAS: %s; install cuBLAS %d, or add its folder to LD_LIBRARY_PATH", dlerror(),
                         CUBLAS_VER_MAJOR);
    }
#define LOAD_CALL(name)                                                                                                \
    l->name = dlsym(library, #name);                                                                                   \
    if (!l->name) return error_set(err, "cuBLAS lacks " #name);
    BLAS_CALLS(LOAD_CALL)
    return true;
}

/* cuBLAS is column-major, so it sees each matrix transposed: results' = weights inputs'. */
static void gemm(cuda_context *context, const cuda_gemm *g) {
    const blas *l = ((cuda_backend *)((char *)context - offsetof(cuda_backend, context)))->blas;
    const float one = 1.0f, zero = 0.0f;
    int rows = (int)g->rows, columns = (int)g->columns;
    cublasStatus_t status = l->cublasGemmEx(l->handle, CUBLAS_OP_T, CUBLAS_OP_N, rows, (int)g->tokens, columns, &one,
                                            g->weights, CUDA_R_16F, columns, g->inputs, CUDA_R_16F, columns, &zero,
                                            g->results, CUDA_R_32F, rows, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status == CUBLAS_STATUS_SUCCESS || context->has_failed) return;
    context->has_failed = true;
    error_set(&context->failure, "cuBLAS failed in multiply: %s%s", l->cublasGetStatusString(status),
              status == CUBLAS_STATUS_ALLOC_FAILED ? cuda_advice(cudaErrorMemoryAllocation) : "");
}

/* A whole slice and the last one, as products_blas.cu cuts them. */
static void rehearse_slices(cuda_context *context, const matrix *shape, uint32_t token_count, uint8_t *zeros) {
    product_scratch at = product_scratch_for(&(op_batch){.token_count = token_count}, shape);
    cuda_gemm g = {.results = (float *)(zeros + at.results_at),
                   .inputs = zeros,
                   .weights = zeros,
                   .tokens = token_count,
                   .rows = at.slice_rows,
                   .columns = shape->columns};
    gemm(context, &g);
    g.rows = shape->rows % at.slice_rows;
    if (g.rows) gemm(context, &g);
}

/* cuBLAS picks a kernel by the shape, and loads it at its first use. It has a few for each doubling of the tokens. */
static bool rehearse_product(backend *b, const matrix *shape, uint32_t most_tokens, error *err) {
    if (most_tokens <= MOST_STEP_TOKENS) return true;
    error no_room; /* then no plan has such a ubatch either */
    uint8_t *zeros =
        b->allocate(b, product_scratch_for(&(op_batch){.token_count = most_tokens}, shape).bytes, &no_room);
    if (!zeros) return rehearse_product(b, shape, most_tokens / 2, err);
    for (uint32_t half = MOST_STEP_TOKENS; half < most_tokens; half *= 2) {
        const uint32_t counts[] = {half + 1, half + half / 2, 2 * half};
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            rehearse_slices(b->context, shape, MIN(counts[i], most_tokens), zeros);
        }
    }
    bool has_run = b->finish(b, QUEUE_MAIN, err);
    b->release(b, zeros);
    return has_run;
}

/* NVIDIA recommends 32 MiB from sm_90 on. The size follows from the card alone, since cuBLAS chooses its kernels by the
 * size, and they round differently. */
static uint64_t workspace_bytes(const cuda_backend *c) {
    return c->generation >= 90 && c->base.vram_bytes > 7 * GIB ? 32 * MIB : 4 * MIB;
}

bool open_blas(cuda_backend *c, error *err) {
    blas *l = alloc_zeroed(sizeof *l, err);
    c->blas = l;
    if (!l || !load_calls(l, err)) return false;
    void *workspace = c->base.allocate(&c->base, workspace_bytes(c), err);
    if (!workspace) return error_prefix(err, "starting cuBLAS");

    /* Setting the stream resets the workspace, so it comes first. */
    cublasStatus_t status = l->cublasCreate_v2(&l->handle);
    if (status != CUBLAS_STATUS_SUCCESS) l->handle = NULL;
    if (status == CUBLAS_STATUS_SUCCESS) status = l->cublasSetStream_v2(l->handle, c->context.streams[QUEUE_MAIN]);
    if (status == CUBLAS_STATUS_SUCCESS) status = l->cublasSetWorkspace_v2(l->handle, workspace, workspace_bytes(c));
    if (status != CUBLAS_STATUS_SUCCESS) return error_set(err, "starting cuBLAS: %s", l->cublasGetStatusString(status));
    c->context.gemm = gemm;
    c->base.rehearse_product = rehearse_product;
    return true;
}

void close_blas(cuda_backend *c) {
    if (c->blas && c->blas->handle) c->blas->cublasDestroy_v2(c->blas->handle);
    free(c->blas);
}
