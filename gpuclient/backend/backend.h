/* Memory, queues and graphs under the op table. The CPU back end does all work at once, in the call. One thread at a
 * time. A call that returns nothing keeps its first failure for the next `finish`. */
#pragma once

#include "ops/profile_totals.h"
#include "ops/sizing.h"
#include "ops/small_copies.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct backend backend;
typedef struct backend_graph backend_graph;

/* Running totals on a GPU. A graph's kernels count at each launch of it, and the profile's own do not count. */
typedef struct {
    uint64_t kernel_launches, host_waits;
} backend_counts;

struct backend {
    char description[128]; /* "NVIDIA GeForce RTX 3060", "CPU, AVX2, 8 threads" */
    bool is_gpu;
    const ops *ops;
    void *context;        /* for op_batch.context */
    uint32_t *fast_paths; /* the FAST_ kernels in use, at first all that the card can run; NULL on the CPU */
    bool *starts_early;   /* whether a step's kernels may, at first true; NULL where the device cannot do that */
    uint64_t vram_bytes;  /* all that the card has */

    /* Releases every allocation, registration and graph too. */
    void (*destroy)(backend *b);

    /* Zeroed and 256-byte aligned. Pinned memory has one address for the host and the device. */
    void *(*allocate)(backend *b, uint64_t bytes, error *err);
    void *(*allocate_pinned)(backend *b, uint64_t bytes, error *err);
    /* Either kind, or what `pin` was given, once no queue uses it. */
    void (*release)(backend *b, void *memory);
    /* Pins whole pages of the caller's. Returns their address on the device, or NULL when the system refuses. */
    const uint8_t *(*pin)(backend *b, uint8_t *memory, uint64_t bytes);

    /* In any direction. Host memory must stay as it is until the queue has finished, and is best pinned. */
    void (*copy)(backend *b, queue on, void *to, const void *from, uint64_t bytes);
    /* One kernel on QUEUE_MAIN, which runs even after a halt. The list is not empty, and its host memory is pinned. */
    void (*copy_small)(backend *b, const small_copies *list);
    /* What is queued on `later` from now on runs after what `earlier` holds now. */
    void (*order)(backend *b, queue later, queue earlier);
    bool (*is_idle)(backend *b, queue which);
    bool (*finish)(backend *b, queue which, error *err);
    /* After a reset of the card or a kernel's fault, every call fails until the process ends. NULL on the CPU. */
    bool (*is_lost)(backend *b);

    /* Records QUEUE_MAIN, and QUEUE_COPY between its orderings, in place of running them. NULL on the CPU. */
    void (*begin_capture)(backend *b);
    backend_graph *(*end_capture)(backend *b, error *err);
    void (*launch)(backend *b, backend_graph *graph);
    void (*destroy_graphs)(backend *b);

    /* As the driver reports them. `held` is the fall in free memory since the back end opened, the context included.
     * NULL on the CPU. */
    void (*measure_memory)(backend *b, uint64_t *free_bytes, uint64_t *held_bytes);

    /* Multiplies zeros of the matrix's shape, so that cuBLAS takes the memory for its kernels. NULL on the CPU. */
    bool (*rehearse_product)(backend *b, const matrix *shape, uint32_t most_tokens, error *err);

    /* For profile.h, on QUEUE_MAIN. `read` takes whole MiB of zeros. It and `count` are NULL on the CPU. */
    void (*profile_sample)(backend *b, const op_batch *batch, profile_totals *totals, const profile_sample *sample);
    void (*read)(const op_batch *batch, void *zeros, uint64_t bytes);
    backend_counts (*count)(backend *b);
};

backend *backend_open_cpu(uint32_t thread_count, error *err);
/* NULL, with the reason, when the build has no CUDA or the machine no usable card. `*is_absent` tells those from a card
 * that is there and fails. Creates the context, the queues and cuBLAS with its workspace. */
backend *backend_open_cuda(bool *is_absent, error *err);
/* Whether the driver lists a card at all, even one that is too old for the kernels. */
bool backend_sees_cuda_card(void);
/* The context outlasts a back end, and holds VRAM of its own. This ends it, unless a CUDA back end is open. No other
 * thread may be opening one. */
void backend_release_cuda(void);
/* The FAST_ kernels that suit a card, by its sm_ number and name. Only in a build with CUDA. */
uint32_t backend_cuda_fast_paths(int generation, const char *name);

/* Runs each op that a model needs on small inputs, at its head widths and in each block format of `format_mask` (bit n
 * is id n), and compares with ref/. That also loads its kernels. A fast kernel that differs is turned off with a
 * notice, and any other is an error that names it. It leaves nothing allocated. */
bool backend_check_kernels(backend *b, const op_needs *needs, uint64_t format_mask, error *err);
/* Whether a step's kernels run in order, with early starts as they are set. It destroys the back end's graphs. */
bool backend_check_steps(backend *b, bool in_graph, error *err);
/* Whether a kernel that is already waiting in a graph sees the host's reply. It destroys the back end's graphs. */
bool backend_check_mailbox(backend *b);
/* The nanoseconds that such a miss takes in a graph, or 0 when it does not work. It destroys the back end's graphs. */
double backend_time_mailbox(backend *b);

#ifdef __cplusplus
}
#endif
