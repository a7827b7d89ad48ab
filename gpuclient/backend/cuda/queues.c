/* Queues as streams, and graphs captured from them. */
#include "backend/cuda/internal.h"

#include <stdlib.h>

struct backend_graph {
    cudaGraphExec_t executable;
    uint64_t kernel_count;
    backend_graph *next;
};

/* For anything but a kernel. The kernel after it gets a full dependency, on a join's other branch too. */
static cudaStream_t stream_of(backend *b, queue which) {
    if (which == QUEUE_MAIN) {
        cuda_launch_held(b->context);
        as_cuda(b)->context.ends_in_decode_kernel = false;
    }
    return as_cuda(b)->context.streams[which];
}

/* Hands over the failure that was kept, if any. One that has ruined the context comes back with every later call. */
static bool take_failure(cuda_context *context, error *err) {
    if (!context->has_failed) return true;
    context->has_failed = false;
    *err = context->failure;
    return false;
}

static void copy(backend *b, queue on, void *to, const void *from, uint64_t bytes) {
    if (bytes) cuda_note(b->context, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(b, on)), "a copy");
}

static void copy_small(backend *b, const small_copies *list) {
    cuda_copy_small(b->context, list);
}

static void order(backend *b, queue later, queue earlier) {
    cudaError_t status = cudaEventRecord(as_cuda(b)->mark, stream_of(b, earlier));
    if (status == cudaSuccess) status = cudaStreamWaitEvent(stream_of(b, later), as_cuda(b)->mark, 0);
    cuda_note(b->context, status, "ordering two queues");
}

/* A queue that has failed will do no more, so it is idle. */
static bool is_idle(backend *b, queue which) {
    cudaError_t status = cudaStreamQuery(stream_of(b, which));
    if (status == cudaErrorNotReady) return false;
    cuda_note(b->context, status, "queued work");
    return true;
}

static bool finish(backend *b, queue which, error *err) {
    as_cuda(b)->wait_count++;
    cuda_note(b->context, cudaStreamSynchronize(stream_of(b, which)), "queued work");
    return take_failure(b->context, err);
}

/* The first answer may only hand over the failure of earlier work. */
static bool is_lost(backend *b) {
    cudaStream_t stream = stream_of(b, QUEUE_MAIN);
    cudaError_t status = cudaStreamQuery(stream);
    if (status == cudaSuccess || status == cudaErrorNotReady) return false;
    cuda_note(b->context, status, "queued work");
    return cudaStreamSynchronize(stream) != cudaSuccess;
}

/* CUDA captures a second stream only from a fork to a join. With both made here, any ordering between them is valid. */
static void begin_capture(backend *b) {
    cuda_note(b->context, cudaStreamBeginCapture(stream_of(b, QUEUE_MAIN), cudaStreamCaptureModeThreadLocal),
              "starting a capture");
    as_cuda(b)->launches_before_capture = as_cuda(b)->context.launch_count;
    order(b, QUEUE_COPY, QUEUE_MAIN);
}

static backend_graph *end_capture(backend *b, error *err) {
    cuda_backend *c = as_cuda(b);
    cudaGraph_t recording = NULL;
    order(b, QUEUE_MAIN, QUEUE_COPY);
    uint64_t kernel_count = c->context.launch_count - c->launches_before_capture;
    c->context.launch_count = c->launches_before_capture;
    cuda_note(b->context, cudaStreamEndCapture(stream_of(b, QUEUE_MAIN), &recording), "a capture");

    backend_graph *graph = take_failure(b->context, err) ? alloc_zeroed(sizeof *graph, err) : NULL;
    if (graph && !cuda_succeeded(cudaGraphInstantiate(&graph->executable, recording, 0), "building a graph", err)) {
        free(graph);
        graph = NULL;
    }
    if (recording) cudaGraphDestroy(recording);
    if (!graph) {
        cudaGetLastError(); /* or cuBLAS may take it for its own, when the host steps instead */
        return NULL;
    }
    graph->kernel_count = kernel_count;
    graph->next = c->graphs;
    c->graphs = graph;

    /* Or its first launch would take device memory, after the cache has been sized. */
    cuda_note(b->context, cudaGraphUpload(graph->executable, stream_of(b, QUEUE_MAIN)), "uploading a graph");
    return take_failure(b->context, err) ? graph : NULL;
}

static void launch(backend *b, backend_graph *graph) {
    as_cuda(b)->context.launch_count += graph->kernel_count;
    cuda_note(b->context, cudaGraphLaunch(graph->executable, stream_of(b, QUEUE_MAIN)), "launching a graph");
}

static void destroy_graphs(backend *b) {
    cuda_backend *c = as_cuda(b);
    while (c->graphs) {
        backend_graph *graph = c->graphs;
        c->graphs = graph->next;
        cudaGraphExecDestroy(graph->executable);
        free(graph);
    }
}

static void sample_uncounted(backend *b, const op_batch *batch, profile_totals *totals, const profile_sample *sample) {
    cuda_profile_sample(batch, totals, sample);
    as_cuda(b)->context.launch_count--;
}

static backend_counts count(backend *b) {
    return (backend_counts){.kernel_launches = as_cuda(b)->context.launch_count, .host_waits = as_cuda(b)->wait_count};
}

bool open_queues(cuda_backend *c, error *err) {
    backend *b = &c->base;
    b->copy = copy;
    b->copy_small = copy_small;
    b->order = order;
    b->is_idle = is_idle;
    b->finish = finish;
    b->is_lost = is_lost;
    b->begin_capture = begin_capture;
    b->end_capture = end_capture;
    b->launch = launch;
    b->destroy_graphs = destroy_graphs;
    b->profile_sample = sample_uncounted;
    b->read = cuda_read;
    b->count = count;

    /* A graph has had programmatic edges since CUDA 12.3. */
    int driver = 0;
    cudaDriverGetVersion(&driver);
    c->context.can_start_early = MIN(driver, CUDART_VERSION) >= 12030 && cuda_kernels_can_start_early();
    if (c->context.can_start_early) b->starts_early = &c->context.can_start_early;
    for (int i = 0; i < QUEUE_COUNT; i++) {
        cudaError_t status = cudaStreamCreateWithFlags(&c->context.streams[i], cudaStreamNonBlocking);
        if (!cuda_succeeded(status, "creating a stream", err)) return false;
    }
    return cuda_succeeded(cudaEventCreateWithFlags(&c->mark, cudaEventDisableTiming), "creating an event", err);
}

void close_queues(cuda_backend *c) {
    cudaStream_t *streams = c->context.streams;
    for (int i = 0; i < QUEUE_COUNT && streams[i]; i++) cudaStreamSynchronize(streams[i]);
    destroy_graphs(&c->base);
    if (c->mark) cudaEventDestroy(c->mark);
    for (int i = 0; i < QUEUE_COUNT && streams[i]; i++) cudaStreamDestroy(streams[i]);
}
