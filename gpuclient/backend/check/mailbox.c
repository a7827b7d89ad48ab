/* One computed miss, end to end: the device posts a request and waits, a thread answers, and the device merges. */
#include "backend/backend.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

/* On a busy machine the thread may miss one deadline through no fault of the mailbox. */
enum { WIDTH = 32, ATTEMPTS = 3, TIMED_MISSES = 64 };

typedef struct {
    _Alignas(16) float inputs[WIDTH];
    float out[WIDTH];
    float weight;
    uint32_t halt, expert;
    const uint8_t *nowhere;
} exchange;

typedef struct {
    exchange values;
    landing_ring ring;
    dispatch_state state;
} device_memory;

typedef struct {
    mailbox box;
    exchange values;
    float request_inputs[WIDTH], reply_row[WIDTH];
    atomic_bool is_over;
    bool is_slow; /* to answer, so that the kernel is waiting by then */
} pinned_memory;

static void *answer(void *argument) {
    pinned_memory *host = argument;
    for (spinner wait = {0}; !host->is_over; spinner_turn(&wait)) {
        uint32_t request = __atomic_load_n(&host->box.request, __ATOMIC_ACQUIRE);
        if (request == host->box.reply) continue;
        if (host->is_slow) nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
        for (int i = 0; i < WIDTH; i++) host->reply_row[i] = -host->request_inputs[i];
        __atomic_store_n(&host->box.reply, request, __ATOMIC_RELEASE);
        wait = (spinner){0};
    }
    return NULL;
}

static void queue_miss(backend *b, device_memory *d, pinned_memory *host) {
    op_batch batch = {.ops = b->ops, .context = b->context, .token_count = 1, .halt = &d->values.halt};
    dispatch_args miss = {.expert_count = 1,
                          .top_k = 1,
                          .width = WIDTH,
                          .ids = &d->values.expert,
                          .cached = &d->values.nowhere,
                          .host_addresses = &d->values.nowhere,
                          .ring = &d->ring,
                          .state = &d->state,
                          .inputs = d->values.inputs,
                          .box = &host->box,
                          .request_inputs = host->request_inputs,
                          .reply_rows = host->reply_row};
    b->ops->dispatch(&batch, &miss);
    b->ops->await_reply(&batch, &(await_reply_args){.state = &d->state, .box = &host->box, .layer = 0});
    merge_args merge = {.out = d->values.out,
                        .width = WIDTH,
                        .top_k = 1,
                        .use_outputs = d->state.use_outputs,
                        .weights = &d->values.weight};
    b->ops->merge(&batch, &merge);
}

/* Returns the time that the graph took, or 0 when it failed. */
static uint64_t try_misses(backend *b, device_memory *device, pinned_memory *host, backend_graph *graph, int attempt) {
    host->values = (exchange){.weight = 1.0f};
    for (int i = 0; i < WIDTH; i++) host->values.inputs[i] = (float)(attempt * WIDTH + i + 1);
    host->box.reply = host->box.request;
    host->is_over = false;
    pthread_t thread;
    if (pthread_create(&thread, NULL, answer, host) != 0) return 0;

    error ignored;
    uint64_t start_ns = clock_now_ns();
    b->copy(b, QUEUE_MAIN, &device->values, &host->values, sizeof(exchange));
    b->launch(b, graph);
    b->copy(b, QUEUE_MAIN, &host->values, &device->values, sizeof(exchange));
    bool works = b->finish(b, QUEUE_MAIN, &ignored) && !host->values.halt;
    uint64_t elapsed_ns = clock_now_ns() - start_ns;
    host->is_over = true;
    pthread_join(thread, NULL);
    for (int i = 0; i < WIDTH; i++) works = works && host->values.out[i] == -host->values.inputs[i];
    return works ? elapsed_ns : 0;
}

/* A check ends at its first success, and a timing keeps its best. */
static uint64_t attempt_misses(backend *b, bool is_timed) {
    if (!b->is_gpu) return 0;
    error ignored;
    device_memory *device = b->allocate(b, sizeof *device, &ignored);
    pinned_memory *host = b->allocate_pinned(b, sizeof *host, &ignored);
    backend_graph *graph = NULL;
    if (device && host) {
        host->is_slow = !is_timed;
        b->begin_capture(b);
        for (int i = 0; i < (is_timed ? TIMED_MISSES : 1); i++) queue_miss(b, device, host);
        graph = b->end_capture(b, &ignored);
    }
    uint64_t best_ns = 0;
    for (int attempt = 0; graph && (is_timed || !best_ns) && attempt < ATTEMPTS; attempt++) {
        uint64_t elapsed_ns = try_misses(b, device, host, graph, attempt);
        if (elapsed_ns && (!best_ns || elapsed_ns < best_ns)) best_ns = elapsed_ns;
    }
    if (graph) b->destroy_graphs(b);
    b->release(b, host);
    b->release(b, device);
    return best_ns;
}

bool backend_check_mailbox(backend *b) {
    return attempt_misses(b, false) != 0;
}

double backend_time_mailbox(backend *b) {
    return (double)attempt_misses(b, true) / TIMED_MISSES;
}
