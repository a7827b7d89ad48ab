/* Device memory, pinned memory, and the caller's pages that are pinned in place. */
#include "backend/cuda/internal.h"

#include <stdlib.h>
#include <string.h>

struct holding {
    void *memory;
    cudaError_t (*give_back)(void *memory);
    holding *next;
};

/* Gives the memory back when it cannot be listed. */
static bool hold(cuda_backend *c, void *memory, cudaError_t (*give_back)(void *), error *err) {
    holding *h = alloc_zeroed(sizeof *h, err);
    if (!h) {
        give_back(memory);
        return false;
    }
    *h = (holding){.memory = memory, .give_back = give_back, .next = c->holdings};
    c->holdings = h;
    return true;
}

static void release(backend *b, void *memory) {
    for (holding **link = &as_cuda(b)->holdings; *link; link = &(*link)->next) {
        holding *h = *link;
        if (h->memory != memory) continue;
        *link = h->next;
        cuda_note(b->context, h->give_back(memory), "releasing memory");
        free(h);
        return;
    }
}

void release_holdings(cuda_backend *c) {
    while (c->holdings) release(&c->base, c->holdings->memory);
}

/* Kernels read the whole aligned 16 bytes around a matrix's last byte. */
static uint64_t padded(uint64_t bytes) {
    return ROUND_UP(MAX(bytes, 1), 16);
}

static void *refuse(cudaError_t status, uint64_t bytes, const char *kind, error *err) {
    cudaGetLastError(); /* or cuBLAS may take it for its own */
    error_set(err, "allocating %s of %s: %s%s", size_format(bytes).text, kind, cudaGetErrorString(status),
              cuda_advice(status));
    return NULL;
}

static void *allocate(backend *b, uint64_t bytes, error *err) {
    void *memory;
    cudaError_t status = cudaMalloc(&memory, padded(bytes));
    if (status != cudaSuccess) return refuse(status, bytes, "VRAM", err);
    if (!hold(as_cuda(b), memory, cudaFree, err)) return NULL;

    /* Any queue may use it next. */
    cudaStream_t stream = as_cuda(b)->context.streams[QUEUE_MAIN];
    status = cudaMemsetAsync(memory, 0, padded(bytes), stream);
    if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
    if (status == cudaSuccess) return memory;
    release(b, memory);
    return refuse(status, bytes, "VRAM", err);
}

static void *allocate_pinned(backend *b, uint64_t bytes, error *err) {
    void *memory;
    cudaError_t status = cudaHostAlloc(&memory, padded(bytes), cudaHostAllocMapped);
    if (status != cudaSuccess) return refuse(status, bytes, "pinned memory", err);
    return hold(as_cuda(b), memory, cudaFreeHost, err) ? memset(memory, 0, padded(bytes)) : NULL;
}

static const uint8_t *pin(backend *b, uint8_t *memory, uint64_t bytes) {
    /* A read-only mapping needs the second form, which not every card has. */
    bool is_pinned = cudaHostRegister(memory, bytes, cudaHostRegisterMapped) == cudaSuccess ||
                     cudaHostRegister(memory, bytes, cudaHostRegisterMapped | cudaHostRegisterReadOnly) == cudaSuccess;
    void *on_device = NULL;
    error ignored;
    if (is_pinned && hold(as_cuda(b), memory, cudaHostUnregister, &ignored) &&
        cudaHostGetDevicePointer(&on_device, memory, 0) != cudaSuccess) {
        release(b, memory);
        on_device = NULL;
    }
    cudaGetLastError();
    return on_device;
}

static void measure_memory(backend *b, uint64_t *free_bytes, uint64_t *held_bytes) {
    size_t now_bytes = 0, total_bytes;
    cuda_note(b->context, cudaMemGetInfo(&now_bytes, &total_bytes), "measuring memory");
    *free_bytes = now_bytes;
    *held_bytes = MAX(as_cuda(b)->free_without_us_bytes, now_bytes) - now_bytes;
}

void add_memory_calls(backend *b) {
    b->allocate = allocate;
    b->allocate_pinned = allocate_pinned;
    b->release = release;
    b->pin = pin;
    b->measure_memory = measure_memory;
}
