/* The op table as CUDA kernels. One thread at a time uses a context. */
#pragma once

#include "cuda/chain.h"
#include "ops/profile_totals.h"
#include "ops/small_copies.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* results[tokens][rows] = inputs[tokens][columns] times weights[rows][columns], summed in f32. */
typedef struct {
    float *results;
    const void *inputs, *weights; /* f16 */
    uint32_t tokens, rows, columns;
} cuda_gemm;

enum { CUDA_TICKET_COUNT = 8192 };

/* What op_batch.context points to. The back end fills it in. */
typedef struct cuda_context {
    cudaStream_t streams[QUEUE_COUNT];
    /* Queues the product on QUEUE_MAIN. The back end owns cuBLAS, which it loads at run time. */
    void (*gemm)(struct cuda_context *c, const cuda_gemm *g);
    uint32_t fast_paths; /* the FAST_ kernels in use */
    uint32_t processor_count, clock_khz;
    /* Shared memory: a multiprocessor's, the most that a block can ask for, and what each block costs beside that. */
    uint32_t processor_shared_bytes, block_shared_bytes, reserved_shared_bytes;
    bool can_start_early;
    bool ends_in_decode_kernel; /* of QUEUE_MAIN. Whoever queues anything else there clears it */
    held_ops held;
    uint32_t *tickets; /* CUDA_TICKET_COUNT zeros in device memory: see tickets.cuh */
    uint64_t launch_count;
    bool has_failed;
    error failure; /* the first */
} cuda_context;

extern const ops cuda_ops;

enum { CUDA_READ_UNIT_BYTES = 64 << 10 };

/* Whether the code loaded for this card has the wait that an early start needs. The PTX of an older card does not. */
bool cuda_kernels_can_start_early(void);
/* Must come before anything else is queued on QUEUE_MAIN, and before that queue is waited for. */
void cuda_launch_held(cuda_context *c);
void cuda_copy_small(cuda_context *c, const small_copies *list);
void cuda_profile_sample(const op_batch *batch, profile_totals *totals, const profile_sample *sample);
/* Reads whole units, to time VRAM. */
void cuda_read(const op_batch *batch, void *zeros, uint64_t bytes);

/* Whether the current card can run this build's kernels. */
cudaError_t cuda_find_code(void);
/* The cards that the kernels were compiled for, as "750,1200" for sm_75 and sm_120. */
const char *cuda_architectures(void);

/* What to add to the message of a failure, or "". */
const char *cuda_advice(cudaError_t status);
/* For a call that reports its own failure. */
bool cuda_succeeded(cudaError_t status, const char *doing, error *err);
/* Whether `status` is success. If not, the context keeps the failure, unless it has one. */
bool cuda_note(cuda_context *c, cudaError_t status, const char *doing);

#ifdef __cplusplus
}
#endif
