/* Each figure is the best of a few trials, since other load can only lower one. The device's own clock times them. */
#include "backend/profile/profile.h"

#include "cpu/cpu.h"

#include <immintrin.h>

enum { LINE_BYTES = 64, TRIALS = 3, EMPTY_KERNELS = 256 };
#define TASK_BYTES (2 * MIB)
#define MOST_READ_BYTES GIB
#define MOST_COPY_BYTES (256 * MIB)

typedef struct {
    const uint8_t *data;
    /* Two ways to keep more of a core's reads in flight. */
    size_t stream_count, prefetch_bytes;
} read_work;

#define DEFINE_READER(name, instructions, vector)                                                                      \
    __attribute__((target(instructions))) static void name(const void *argument, uint32_t index) {                     \
        const read_work *w = argument;                                                                                 \
        const uint8_t *data = w->data + index * TASK_BYTES;                                                            \
        size_t stream_bytes = TASK_BYTES / w->stream_count;                                                            \
        for (const uint8_t *at = data; at < data + stream_bytes; at += LINE_BYTES) {                                   \
            for (const uint8_t *line = at; line < data + TASK_BYTES; line += stream_bytes) {                           \
                if (w->prefetch_bytes) __builtin_prefetch(line + w->prefetch_bytes);                                   \
                for (size_t i = 0; i < LINE_BYTES / sizeof(vector); i++)                                               \
                    (void)((const volatile __typeof__(vector) *)line)[i];                                              \
            }                                                                                                          \
        }                                                                                                              \
    }

DEFINE_READER(read_sse2, "sse2", __m128i)
DEFINE_READER(read_avx2, "avx2", __m256i)
DEFINE_READER(read_avx512, "avx512f", __m512i)

double ceilings_read_ram(thread_pool *readers, region memory) {
    static thread_pool_task *const tasks[] = {
        [CPU_SCALAR] = read_sse2, [CPU_AVX2] = read_avx2, [CPU_AVX512] = read_avx512};
    static const size_t ways[RAM_READ_WAYS][2] = {{1, 0},    {2, 0},    {4, 0},     {8, 0},
                                                  {1, 4096}, {1, 8192}, {1, 16384}, {2, 4096}};
    uint64_t task_count = memory.bytes / RAM_READ_WAYS / TASK_BYTES, bytes = task_count * TASK_BYTES;
    double best = 0;
    for (size_t way = 0; way < RAM_READ_WAYS; way++) {
        read_work work = {
            .data = memory.data + way * bytes, .stream_count = ways[way][0], .prefetch_bytes = ways[way][1]};
        uint64_t start_ns = clock_now_ns();
        thread_pool_run(readers, tasks[cpu_best_level()], &work, (uint32_t)task_count);
        double rate = (double)bytes / clock_seconds_since(start_ns);
        best = MAX(best, rate);
    }
    return best;
}

/* Half of what is free at most, in whole tasks for each way. */
static uint64_t size_to_read(uint64_t free_bytes) {
    const uint64_t unit = RAM_READ_WAYS * TASK_BYTES;
    return MAX(MIN(free_bytes / 2, MOST_READ_BYTES) / unit, 1) * unit;
}

static bool measure_ram(ceilings *out, uint64_t bytes, uint32_t thread_count, error *err) {
    region memory = {0};
    thread_pool *readers = thread_pool_create(thread_count, err);
    bool ok = readers && region_map_private(&memory, bytes, err);
    for (int trial = 0; ok && trial < TRIALS; trial++) {
        double rate = ceilings_read_ram(readers, memory);
        out->ram_rate = MAX(out->ram_rate, rate);
    }
    thread_pool_destroy(readers);
    region_unmap(&memory);
    return ok;
}

typedef struct {
    backend *b;
    op_batch batch;
    profile_totals *on_device, *on_host;
    uint8_t *device_bytes, *host_bytes;
    uint64_t read_bytes, copy_bytes;
    backend_graph *empty_kernels; /* NULL on the CPU */
} probe;

static void note(probe *p, profile_category to, uint64_t bytes) {
    p->b->profile_sample(p->b, &p->batch, p->on_device, &(profile_sample){.to = to, .bytes = bytes});
}

static void queue_empty_kernels(probe *p) {
    note(p, TIME_GAPS, 0);
    for (int i = 0; i < EMPTY_KERNELS; i++) note(p, TIME_SMALL, 0);
}

static double best_rate(double so_far, profile_bucket bucket) {
    return MAX(so_far, (double)bucket.bytes * NS_PER_SECOND / (double)MAX(bucket.ns, 1));
}

static bool run_trial(probe *p, ceilings *out, error *err) {
    backend *b = p->b;
    *p->on_host = (profile_totals){0};
    b->copy(b, QUEUE_MAIN, p->on_device, p->on_host, sizeof(profile_totals));
    note(p, TIME_GAPS, 0);
    b->copy(b, QUEUE_MAIN, p->device_bytes, p->host_bytes, p->copy_bytes);
    note(p, TIME_COPIES, p->copy_bytes);
    if (b->is_gpu) {
        b->read(&p->batch, p->device_bytes, p->read_bytes);
        note(p, TIME_DENSE, p->read_bytes);
    }
    if (p->empty_kernels) {
        b->launch(b, p->empty_kernels);
    } else {
        queue_empty_kernels(p);
    }
    b->copy(b, QUEUE_MAIN, p->on_host, p->on_device, sizeof(profile_totals));
    if (!b->finish(b, QUEUE_MAIN, err)) return false;

    const profile_bucket *buckets = p->on_host->buckets;
    double kernel_ns = (double)buckets[TIME_SMALL].ns / EMPTY_KERNELS;
    out->kernel_ns = out->kernel_ns > 0 ? MIN(out->kernel_ns, kernel_ns) : kernel_ns;
    out->link_rate = best_rate(out->link_rate, buckets[TIME_COPIES]);
    out->device_rate = b->is_gpu ? best_rate(out->device_rate, buckets[TIME_DENSE]) : out->ram_rate;
    return true;
}

static bool allocate_probe(probe *p, error *err) {
    backend *b = p->b;
    p->on_device = b->allocate(b, sizeof(profile_totals), err);
    if (!p->on_device) return false;
    p->on_host = b->allocate_pinned(b, sizeof(profile_totals), err);
    if (!p->on_host) return false;
    p->device_bytes = b->allocate(b, p->read_bytes, err);
    if (!p->device_bytes) return false;
    p->host_bytes = b->allocate_pinned(b, p->copy_bytes, err);
    return p->host_bytes != NULL;
}

static bool measure_device(ceilings *out, backend *b, uint64_t ram_bytes, error *err) {
    probe p = {.b = b,
               .batch = {.ops = b->ops, .context = b->context, .token_count = 1},
               .read_bytes = MIN(ram_bytes / 2, MOST_COPY_BYTES)};
    if (b->is_gpu) {
        uint64_t free_bytes, held_bytes;
        b->measure_memory(b, &free_bytes, &held_bytes);
        p.read_bytes = size_to_read(free_bytes);
    }
    p.copy_bytes = MIN(MIN(p.read_bytes, ram_bytes), MOST_COPY_BYTES);
    bool ok = allocate_probe(&p, err);
    if (ok && b->is_gpu) {
        b->begin_capture(b);
        queue_empty_kernels(&p);
        p.empty_kernels = b->end_capture(b, err);
        ok = p.empty_kernels != NULL;
    }
    for (int trial = 0; ok && trial < TRIALS; trial++) ok = run_trial(&p, out, err);
    if (ok && b->is_gpu) out->mailbox_ns = backend_time_mailbox(b);
    if (b->is_gpu) b->destroy_graphs(b);
    void *held[] = {p.host_bytes, p.device_bytes, p.on_host, p.on_device};
    for (size_t i = 0; i < COUNT_OF(held); i++) b->release(b, held[i]);
    return ok;
}

bool ceilings_measure(ceilings *out, backend *b, uint32_t thread_count, error *err) {
    *out = (ceilings){0};
    error why;
    uint64_t ram_bytes = size_to_read(host_available_bytes(&why));
    return (measure_ram(out, ram_bytes, thread_count, err) && measure_device(out, b, ram_bytes, err)) ||
           error_prefix(err, "measuring the machine");
}
