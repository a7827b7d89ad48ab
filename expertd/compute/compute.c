/* A request runs in batches, in the order of its uses, so its result does not depend on which experts were on disk.
 * Clients take turns at the whole pool, since one batch already fills the memory bus. None waits for the disk, or for
 * its peer, during its turn. */
#include "compute/compute.h"

#include "cpu/cpu.h"
#include "ref/ref.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { BATCH_ROWS = 256, MOST_HELD = 64 };

struct compute {
    const catalog *catalog;
    store *experts;
    atomic_ullong expert_count, expert_bytes, busy_ns;

    pthread_mutex_t turn; /* over all that follows */
    cpu_context *cpu;
    region memory;
    activation inner;
    float *rows;
};

struct compute_session {
    compute *owner;
    uint8_t *packed;
    float *out;

    wire_sums work;
    bool wants_sums;
    activation in;
    wire_weighted_use uses[WIRE_MOST_SUM_USES];
    /* A run is the neighbouring uses of one expert. A SUMS is sorted, and a COMPUTE is shorter than this. */
    uint32_t run_count, run_experts[MOST_EXPERTS], run_starts[MOST_EXPERTS + 1];
    uint32_t done_runs, held_runs, done_uses; /* the runs from the first count up to the second are held */
};

_Static_assert((int)WIRE_MOST_USES <= (int)MOST_EXPERTS, "a COMPUTE may have a run for each use");

static void lay_out(compute *c, const catalog *cat, arena *a) {
    c->rows = arena_take(a, BATCH_ROWS, sizeof(float) * cat->width);
    c->inner.values = arena_take(a, BATCH_ROWS, sizeof(float) * cat->largest_ffn_width);
    c->inner.packed = arena_take(a, BATCH_ROWS, packed_bytes(cat->largest_ffn_width));
}

uint64_t compute_bytes(const catalog *c) {
    arena measure = {0};
    lay_out(&(compute){0}, c, &measure);
    return measure.peak_bytes;
}

bool compute_check_formats(const catalog *c, error *err) {
    for (const catalog_layer *layer = c->layers; layer < c->layers + c->layer_count; layer++) {
        for (int part = 0; layer->has_experts && part < EXPERT_PARTS; part++) {
            if (!ref_check_format(layer->tensors[part], err))
                return error_prefix(err, "%s", gguf_shard_path(c->file, 0));
        }
    }
    return true;
}

compute *compute_create(const catalog *cat, store *experts, uint32_t thread_count, error *err) {
    compute *c = alloc_zeroed(sizeof *c, err);
    if (!c) return NULL;
    c->catalog = cat;
    c->experts = experts;
    pthread_mutex_init(&c->turn, NULL);
    if (!region_map_private(&c->memory, compute_bytes(cat), err) ||
        !(c->cpu = cpu_context_create(cpu_best_level(), thread_count, err))) {
        compute_destroy(c);
        return NULL;
    }
    lay_out(c, cat, &(arena){c->memory.data});
    return c;
}

void compute_destroy(compute *c) {
    if (!c) return;
    cpu_context_destroy(c->cpu);
    region_unmap(&c->memory);
    pthread_mutex_destroy(&c->turn);
    free(c);
}

compute_totals compute_report(const compute *c) {
    return (compute_totals){c->expert_count, c->expert_bytes, c->busy_ns};
}

compute_session *compute_session_create(compute *c, error *err) {
    compute_session *d = alloc_zeroed(sizeof *d, err);
    if (!d) return NULL;
    size_t most_rows = MAX(wire_most_sum_tokens(c->catalog), (uint32_t)WIRE_MOST_USES);
    d->owner = c;
    d->packed = aligned_alloc(64, most_rows * packed_bytes(c->catalog->width));
    d->out = aligned_alloc(64, most_rows * sizeof(float) * c->catalog->width);
    if (d->packed && d->out) return d;
    error_of_memory(err);
    compute_session_destroy(d);
    return NULL;
}

void compute_session_destroy(compute_session *d) {
    if (!d) return;
    free(d->packed);
    free(d->out);
    free(d);
}

static void add_weighted(float *restrict sum, const float *restrict row, float weight, uint32_t width) {
    for (size_t block = 0; block < width; block += 32) { /* a fixed count, which the compiler vectorises */
        for (size_t i = 0; i < 32; i++) sum[block + i] += weight * row[block + i];
    }
}

static void run_batch(compute_session *d, const expert_job *jobs, uint32_t job_count, uint32_t row_count) {
    compute *c = d->owner;
    const expert_layout *layout = &c->catalog->layers[d->work.layer].layout;
    const wire_weighted_use *uses = d->uses + d->done_uses;
    size_t width = layout->width;
    uint32_t row_tokens[BATCH_ROWS], most_rows = 0;
    for (uint32_t row = 0; row < row_count; row++) row_tokens[row] = uses[row].token;
    for (uint32_t i = 0; i < job_count; i++) most_rows = MAX(most_rows, jobs[i].row_count);

    pthread_mutex_lock(&c->turn);
    uint64_t start_ns = clock_now_ns();
    op_batch batch = {.ops = cpu_context_ops(c->cpu), .context = c->cpu, .token_count = d->work.token_count};
    if (!d->done_uses) cpu_pack(&batch, d->in);
    batch.ops->expert_ffn(&batch, &(expert_ffn_args){
                                      .layout = layout,
                                      .kind = (act_fn)d->work.kind,
                                      .jobs = jobs,
                                      .job_count = &job_count,
                                      .most_jobs = job_count,
                                      .most_rows = most_rows,
                                      .row_tokens = row_tokens,
                                      .in = d->in,
                                      .inner = {c->inner.values, c->inner.packed, layout->ffn_width},
                                      .rows = d->wants_sums ? c->rows : d->out + d->done_uses * width,
                                  });
    for (uint32_t row = 0; d->wants_sums && row < row_count; row++) {
        add_weighted(d->out + uses[row].token * width, c->rows + row * width, uses[row].weight, layout->width);
    }
    c->busy_ns += clock_now_ns() - start_ns;
    pthread_mutex_unlock(&c->turn);
    d->done_uses += row_count;
}

/* Waits for the first held expert, and runs it with those after it that are in RAM too. Only a run that is longer than
 * a whole batch is split. */
static bool run_next_batch(compute_session *d, error *err) {
    store *experts = d->owner->experts;
    expert_job jobs[MOST_HELD];
    uint32_t job_count = 0, row_count = 0, layer = d->work.layer;
    for (uint32_t run = d->done_runs; run < d->held_runs; run++) {
        uint32_t expert = d->run_experts[run], rows = d->run_starts[run + 1] - d->done_uses - row_count;
        const uint8_t *weights =
            job_count ? store_peek(experts, layer, expert) : store_await(experts, layer, expert, err);
        if (!weights || (job_count && row_count + rows > BATCH_ROWS)) break;
        jobs[job_count] = (expert_job){weights, row_count, MIN(rows, (uint32_t)BATCH_ROWS)};
        row_count += jobs[job_count++].row_count;
    }
    if (job_count) run_batch(d, jobs, job_count, row_count);
    return job_count > 0;
}

/* It waits for room only while it holds nothing, so requests never wait for each other in a circle. */
static void hold_more(compute_session *d) {
    while (d->held_runs < MIN(d->run_count, d->done_runs + MOST_HELD) &&
           store_hold(d->owner->experts, d->work.layer, d->run_experts[d->held_runs], d->held_runs == d->done_runs)) {
        d->held_runs++;
    }
}

static void release_up_to(compute_session *d, uint32_t use) {
    while (d->done_runs < d->held_runs && d->run_starts[d->done_runs + 1] <= use) {
        store_release(d->owner->experts, d->work.layer, d->run_experts[d->done_runs++]);
    }
}

static void find_runs(compute_session *d) {
    d->run_count = d->done_runs = d->held_runs = d->done_uses = 0;
    for (uint32_t i = 0; i < d->work.use_count; i++) {
        if (i && d->uses[i].expert == d->uses[i - 1].expert) continue;
        d->run_experts[d->run_count] = d->uses[i].expert;
        d->run_starts[d->run_count++] = i;
    }
    d->run_starts[d->run_count] = d->work.use_count;
}

static bool read_request(compute_session *d, slice body, wire_compute *request, slice *inputs, error *err) {
    const catalog *c = d->owner->catalog;
    request->hint_count = 0;
    if (d->wants_sums) return wire_read_sums(body, c, &d->work, d->uses, inputs, err);
    if (!wire_read_compute(body, c, request, inputs, err)) return false;
    d->work = (wire_sums){request->layer, request->kind, request->token_count, request->use_count};
    for (uint32_t i = 0; i < request->use_count; i++) {
        d->uses[i] = (wire_weighted_use){request->uses[i].expert, request->uses[i].token};
    }
    return true;
}

bool compute_run(compute_session *d, wire_kind kind, slice body, slice *rows, error *err) {
    compute *c = d->owner;
    wire_compute request;
    slice inputs;
    d->wants_sums = kind == WIRE_SUMS;
    if (!read_request(d, body, &request, &inputs, err) || !store_check_layer(c->experts, d->work.layer, err))
        return false;
    /* A local peer could still rewrite its inputs, and would only spoil its own answer. */
    d->in = (activation){(float *)inputs.data, d->packed, c->catalog->width};
    *rows =
        (slice){(const char *)d->out, d->wants_sums ? inputs.size : sizeof(float) * d->in.width * d->work.use_count};
    if (d->wants_sums) memset(d->out, 0, rows->size);

    find_runs(d);
    store_expect(c->experts, d->work.layer, d->run_experts, d->run_count);
    hold_more(d);
    for (uint32_t i = 0; i < request.hint_count; i++)
        store_hint(c->experts, request.hints[i].layer, request.hints[i].expert);
    while (d->done_runs < d->run_count) {
        if (!run_next_batch(d, err)) {
            release_up_to(d, d->work.use_count);
            return false;
        }
        release_up_to(d, d->done_uses);
        hold_more(d);
    }
    c->expert_count += d->run_count;
    c->expert_bytes += d->run_count * c->catalog->layers[d->work.layer].layout.bytes;
    return true;
}
