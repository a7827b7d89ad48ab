/* Whether the driver runs a step's kernels in order: starting early, and in a graph with a fork and a join. The
 * yardstick is the same kernels with a wait after each, so a fault of their arithmetic does not show here. A kernel
 * carries the step's inputs and results, and the copy engine the yardstick's. */
#include "backend/backend.h"

#include <string.h>

enum { WIDTH = 256, KERNELS = 6, LAUNCHES = 2 };

typedef struct {
    _Alignas(16) float values[WIDTH];
    float aside[WIDTH];
} rows;

/* Each kernel reads what the one before wrote, and a lower cap changes every value. */
static void queue_kernel(backend *b, rows *device, int index) {
    b->ops->soft_cap(&(op_batch){.ops = b->ops, .context = b->context, .token_count = 1},
                     &(soft_cap_args){.logits = device->values, .vocabulary = WIDTH, .cap = (float)(KERNELS - index)});
}

static void queue_fork(backend *b, rows *device) {
    b->order(b, QUEUE_COPY, QUEUE_MAIN);
    b->copy(b, QUEUE_COPY, device->aside, device->values, sizeof device->values);
    b->order(b, QUEUE_MAIN, QUEUE_COPY);
}

static bool queue_kernels(backend *b, rows *device, bool waits, error *err) {
    for (int i = 0; i < KERNELS; i++) {
        if (i == KERNELS / 2) queue_fork(b, device);
        queue_kernel(b, device, i);
        if (waits && !b->finish(b, QUEUE_MAIN, err)) return false;
    }
    return true;
}

static void carry_rows(backend *b, rows *to, const rows *from) {
    b->copy_small(b, &(small_copies){.count = 1, .items = {{.to = to, .from = from, .bytes = sizeof *from}}});
}

static void queue_step(backend *b, rows *device, rows *host) {
    carry_rows(b, device, host);
    queue_kernels(b, device, false, NULL);
    carry_rows(b, host, device);
}

static bool run_yardstick(backend *b, rows *device, rows *host, error *err) {
    b->copy(b, QUEUE_MAIN, device, host, sizeof *host);
    if (!queue_kernels(b, device, true, err)) return false;
    b->copy(b, QUEUE_MAIN, host, device, sizeof *host);
    return true;
}

/* `host` has room for the expected results, and for those of the step. */
static bool compare_launch(backend *b, rows *device, rows *host, backend_graph *graph, int launch, error *err) {
    for (int i = 0; i < WIDTH; i++) host->values[i] = host->aside[i] = (float)(KERNELS * (i + launch)) / WIDTH;
    host[1] = host[0];
    if (!run_yardstick(b, device, &host[0], err)) return false;
    if (graph) {
        b->launch(b, graph);
    } else {
        queue_step(b, device, &host[1]);
    }
    if (!b->finish(b, QUEUE_MAIN, err)) return false;
    return memcmp((const uint8_t *)&host[0], (const uint8_t *)&host[1], sizeof *host) == 0 ||
           error_set(err, "kernels %s gave other results than one at a time", graph ? "in a graph" : "in a row");
}

bool backend_check_steps(backend *b, bool in_graph, error *err) {
    rows *device = b->allocate(b, sizeof *device, err);
    rows *host = device ? b->allocate_pinned(b, 2 * sizeof *host, err) : NULL;
    bool works = host != NULL;
    backend_graph *graph = NULL;
    if (works && in_graph) {
        b->begin_capture(b);
        queue_step(b, device, &host[1]);
        graph = b->end_capture(b, err);
        works = graph != NULL;
    }
    for (int launch = 0; works && launch < LAUNCHES; launch++) {
        works = compare_launch(b, device, host, graph, launch, err);
    }
    if (in_graph) b->destroy_graphs(b);
    b->release(b, host);
    b->release(b, device);
    return works;
}
