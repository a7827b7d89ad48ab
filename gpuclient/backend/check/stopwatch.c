/* A kernel runs many times in a row, as in a step: in a graph on a card, on weights that no cache holds. The device's
 * clock times it, and the best of a few trials counts. The host's clock keeps the whole within its time. */
#include "backend/check/stopwatch.h"

enum { TRIALS = 3, MOST_REPEATS = 64, PATTERN_BLOCKS = 4096 };
#define LEAST_POOL_BYTES (4 * MIB)
#define MOST_POOL_BYTES (512 * MIB)
#define OPERAND_BYTES (96 * MIB) /* beside the pool: the inputs, outputs and scratch of a prefill kernel */
#define TRIAL_NS (20 * NS_PER_MS)
/* Of all the time, the share that one call of a kernel may be expected to take. */
enum { CALL_SHARE_DIVISOR = 40 };

static bool allocate_pool(region *pool_memory, backend *b, error *err) {
    uint64_t free_bytes = host_available_bytes(&(error){0}), held_bytes;
    if (b->is_gpu) b->measure_memory(b, &free_bytes, &held_bytes);
    uint64_t room_bytes = (free_bytes - MIN(free_bytes, OPERAND_BYTES)) / 2;
    pool_memory->bytes = MIN(MAX(room_bytes, LEAST_POOL_BYTES), MOST_POOL_BYTES);
    pool_memory->data = b->allocate(b, pool_memory->bytes, err);
    return pool_memory->data != NULL;
}

static bool is_out_of_time(const stopwatch *w) {
    return clock_now_ns() > w->deadline_ns;
}

static void fill_pool(stopwatch *w) {
    if (w->pool_format == NO_POOL || w->pool_format == w->filled_format || is_out_of_time(w)) return;
    uint64_t pattern_count = (uint64_t)PATTERN_BLOCKS * block_format_find(w->pool_format)->block_elements;
    uint64_t filled = block_format_bytes(w->pool_format, pattern_count);
    w->filled_format = NO_POOL;
    rig_copy(w->r, w->pool.data, rig_blocks(w->r, w->pool_format, pattern_count, 0.1f), filled);
    for (; filled < w->pool.bytes; filled *= 2) {
        rig_copy(w->r, w->pool.data + filled, w->pool.data, MIN(filled, w->pool.bytes - filled));
    }
    w->filled_format = w->pool_format;
    w->pool_at = 0;
}

uint8_t *stopwatch_take(stopwatch *w, uint64_t count) {
    uint64_t unit = 256 * (uint64_t)block_format_find(w->pool_format)->block_bytes;
    uint64_t bytes = ROUND_UP(block_format_bytes(w->pool_format, count), unit);
    if (w->pool_at + bytes > w->pool.bytes) w->pool_at = 0;
    w->pool_at += bytes;
    return w->pool.data + w->pool_at - bytes;
}

static double size_of(const kernel_time *t) {
    return (double)MAX(t->operations, t->bytes);
}

static const char *reason_to_skip(const stopwatch *w) {
    if (is_out_of_time(w)) return "no time left";
    if (w->pool_format != NO_POOL && w->result->bytes > w->pool.bytes) return "too large";
    double ns_each = w->earlier_ns_each > 0 ? w->earlier_ns_each : w->best_ns_each;
    return size_of(w->result) * ns_each > (double)w->budget_ns / CALL_SHARE_DIVISOR ? "too slow" : NULL;
}

/* Returns the device's time for each repeat. */
static double run_trial(stopwatch *w, timed_work *work, void *state, uint32_t repeats, profile_totals *on_device) {
    backend *b = w->r->b;
    profile_totals times = {0};
    rig_copy(w->r, on_device, &times, sizeof times);
    bool is_captured = b->is_gpu && !w->batch.is_prefill;
    if (is_captured) b->begin_capture(b);
    b->profile_sample(b, &w->batch, on_device, &(profile_sample){.to = TIME_GAPS});
    for (uint32_t i = 0; i < repeats; i++) work(w, &w->batch, state);
    b->profile_sample(b, &w->batch, on_device, &(profile_sample){.to = TIME_DENSE});
    if (is_captured) b->launch(b, rig_end_capture(w->r));
    rig_copy(w->r, &times, on_device, sizeof times);
    if (is_captured) b->destroy_graphs(b);
    return (double)MAX(times.buckets[TIME_DENSE].ns, 1) / repeats;
}

static uint64_t run_once(stopwatch *w, timed_work *work, void *state, profile_totals *on_device) {
    uint64_t start_ns = clock_now_ns();
    w->result->ns = run_trial(w, work, state, 1, on_device);
    return MAX(clock_now_ns() - start_ns, 1);
}

void stopwatch_time(stopwatch *w, timed_work *work, void *state, uint64_t bytes, uint64_t operations) {
    kernel_time *result = w->result;
    result->bytes = bytes;
    result->operations = operations;
    result->skipped = reason_to_skip(w);
    if (result->skipped) return;

    op_needs needs = {0};
    op_batch sizing = w->batch;
    sizing.ops = &sizing_ops;
    sizing.context = &needs;
    work(w, &sizing, state);
    if (w->r->b->is_gpu && needs.scratch_bytes) w->batch.scratch = rig_zeros(w->r, needs.scratch_bytes);
    profile_totals *on_device = rig_zeros(w->r, sizeof *on_device);

    /* The first call also loads the kernel, so it counts only when it is too long to repeat. */
    uint64_t long_ns = w->budget_ns / CALL_SHARE_DIVISOR / TRIALS, wall_ns = run_once(w, work, state, on_device);
    if (wall_ns < TRIALS * long_ns) wall_ns = run_once(w, work, state, on_device);
    uint32_t repeats = (uint32_t)MIN(DIVIDE_UP(TRIAL_NS, wall_ns), MOST_REPEATS);
    for (int trial = 0; trial < TRIALS && wall_ns < long_ns; trial++) {
        uint64_t start_ns = clock_now_ns();
        double ns = run_trial(w, work, state, repeats, on_device);
        uint64_t each_ns = (clock_now_ns() - start_ns) / repeats;
        result->ns = trial ? MIN(result->ns, ns) : ns;
        wall_ns = MIN(wall_ns, each_ns);
    }
    w->earlier_ns_each = (double)wall_ns / size_of(result);
    w->best_ns_each = w->best_ns_each > 0 ? MIN(w->best_ns_each, w->earlier_ns_each) : w->earlier_ns_each;
}

typedef struct {
    stopwatch *w;
    const hot_kernel *kernel;
    kernel_times *out;
} assignment;

static void time_batches(checker *ck) {
    static const uint32_t token_counts[TIMED_BATCHES] = {1, 4, MOST_STEP_TOKENS, TIMED_PREFILL_TOKENS};
    const assignment *a = ck->argument;
    stopwatch *w = a->w;
    w->r = rig_open(ck);
    w->pool_format = a->kernel->pool_format;
    w->shared = NULL;
    w->earlier_ns_each = 0;
    fill_pool(w);
    size_t kept_blocks = w->r->block_count;
    for (size_t i = 0; i < TIMED_BATCHES; i++) {
        w->batch = w->r->batch;
        w->batch.token_count = token_counts[i];
        w->batch.is_prefill = token_counts[i] > MOST_STEP_TOKENS;
        w->batch.awaits_commit = !w->batch.is_prefill;
        if (w->batch.is_prefill && a->kernel->is_decode_only) break;
        check_context(ck, "%s, %u tokens", a->kernel->name, token_counts[i]);
        w->result = &a->out->batches[i];
        w->result->token_count = token_counts[i];
        a->kernel->prepare(w, a->kernel->argument);
        double rate = a->kernel->crosses_link ? w->machine->link_rate : w->machine->device_rate;
        w->result->floor_ns = MAX((double)w->result->bytes * NS_PER_SECOND / rate, w->machine->kernel_ns);
        a->out->batch_count++;
        rig_finish(w->r, QUEUE_MAIN); /* a skipped batch has made its inputs too */
        rig_release(w->r, kept_blocks);
    }
}

bool timings_measure(timings *out, backend *b, const ceilings *machine, uint64_t budget_ns, error *err) {
    *out = (timings){0};
    stopwatch w = {.machine = machine, .budget_ns = budget_ns, .filled_format = NO_POOL};
    if (!allocate_pool(&w.pool, b, err)) return false;
    w.deadline_ns = clock_now_ns() + budget_ns;
    bool all_ran = true;
    for (const hot_kernel *kernel = hot_kernels; kernel->name && out->kernel_count < MOST_TIMED_KERNELS; kernel++) {
        if (kernel->crosses_link && !b->is_gpu) continue;
        assignment a = {.w = &w, .kernel = kernel, .out = &out->kernels[out->kernel_count++]};
        a.out->name = kernel->name;
        error detail;
        if (check_guarded(&(checker){.b = b, .argument = &a}, time_batches, &detail) == CHECK_PASSED) continue;
        if (all_ran) *err = detail;
        all_ran = false;
    }
    b->release(b, w.pool.data);
    return all_ran;
}
