/* Dense products and experts, cut into tasks of whole row blocks. A block of weights stays in the cache while every
 * token passes over it, so memory is read once. */
#include "cpu/kernels.h"

/* Long tasks keep a memory stream running; short ones share the work evenly. */
enum { TASKS_PER_THREAD = 8 };

static uint32_t rows_per_task(const cpu_context *c, uint64_t total_rows) {
    uint64_t rows = DIVIDE_UP(total_rows, (uint64_t)thread_pool_size(c->workers) * TASKS_PER_THREAD);
    return (uint32_t)ROUND_UP(MIN(MAX(rows, 1), 2048), BLOCK_ROWS);
}

static matrix rows_from(matrix m, uint32_t first_row) {
    m.data += first_row * block_format_bytes(m.format, m.columns);
    m.rows -= first_row;
    return m;
}

/* A task's rows. Their first bytes are prefetched here, since the kernel only prefetches further ahead. */
static matrix begin_rows(matrix m, uint32_t first_row, uint32_t row_count) {
    m = rows_from(m, first_row);
    m.rows = MIN(m.rows, row_count);
    uint64_t bytes = MIN(m.rows * block_format_bytes(m.format, m.columns), PREFETCH_AHEAD_BYTES);
    for (uint64_t at = 0; at < bytes; at += LINE_BYTES) prefetch_line(m.data + at);
    return m;
}

/* Gathers a block of tokens from `first` on, or of those that `map` lists from there. Returns how many. */
static uint32_t gather_tokens(token_input *in, activation a, const uint32_t *map, uint32_t first, uint32_t end) {
    uint32_t count = MIN(end - first, BLOCK_TOKENS);
    for (uint32_t i = 0; i < count; i++) {
        size_t token = map ? map[first + i] : first + i;
        in[i] = (token_input){a.values + token * a.width, token_tiles(a, token)};
    }
    return count;
}

/* Applies the product's scale and bias to the sums of `count` rows from `first_row`. */
static void finish_sums(const product *p, float *restrict y, uint32_t first_row, uint32_t count) {
    if (p->scale) {
        float scale = *p->scale;
        for (size_t i = 0; i < count; i++) y[i] *= scale;
    }
    if (p->bias) {
        for (size_t i = 0; i < count; i++) y[i] += p->bias[first_row + i];
    }
}

static void multiply_rows(const vector_kernels *k, const product *p, activation in, uint32_t first_token,
                          uint32_t end_token, uint32_t first_row, uint32_t row_count) {
    matrix all = begin_rows(p->weights, first_row, row_count);
    for (uint32_t row = 0; row < all.rows; row += BLOCK_ROWS) {
        matrix rest = rows_from(all, row);
        for (uint32_t token = first_token; token < end_token; token += BLOCK_TOKENS) {
            token_input inputs[BLOCK_TOKENS];
            float y[BLOCK_TOKENS][BLOCK_ROWS];
            uint32_t count = gather_tokens(inputs, in, NULL, token, end_token);
            k->multiply[rest.format](&rest, inputs, count, y);
            for (uint32_t t = 0; t < count; t++) {
                finish_sums(p, y[t], first_row + row, MIN(rest.rows, BLOCK_ROWS));
                k->store(p, token + t, first_row + row, y[t], MIN(rest.rows, BLOCK_ROWS));
            }
        }
    }
}

typedef struct {
    const vector_kernels *kernels;
    const product *products;
    activation in;
    uint32_t token_count, task_rows;
} dense_work;

static void dense_task(const void *argument, uint32_t index) {
    const dense_work *w = argument;
    const product *p = w->products;
    while (index >= DIVIDE_UP(p->weights.rows, w->task_rows)) {
        index -= DIVIDE_UP(p->weights.rows, w->task_rows);
        p++;
    }
    multiply_rows(w->kernels, p, w->in, 0, w->token_count, index * w->task_rows, w->task_rows);
}

void vector_multiply(const op_batch *batch, const multiply_args *a) {
    const cpu_context *c = batch->context;
    uint64_t total_rows = 0;
    for (uint32_t i = 0; i < a->count; i++) total_rows += a->products[i].weights.rows;
    dense_work work = {.kernels = c->kernels,
                       .products = a->products,
                       .in = a->in,
                       .token_count = batch->token_count,
                       .task_rows = rows_per_task(c, total_rows)};
    uint32_t task_count = 0;
    for (uint32_t i = 0; i < a->count; i++) task_count += DIVIDE_UP(a->products[i].weights.rows, work.task_rows);
    thread_pool_run(c->workers, dense_task, &work, task_count);
}

typedef struct {
    const vector_kernels *kernels;
    const expert_ffn_args *args;
    uint32_t task_rows, tasks_per_job;
} expert_work;

static void gate_up_task(const void *argument, uint32_t index) {
    const expert_work *w = argument;
    const expert_ffn_args *a = w->args;
    const expert_job *job = &a->jobs[index / w->tasks_per_job];
    uint32_t first_row = index % w->tasks_per_job * w->task_rows, end = job->first_row + job->row_count;
    product gate_product = expert_product(a->layout, job->weights, EXPERT_GATE);
    product up_product = expert_product(a->layout, job->weights, EXPERT_UP);
    matrix all_gates = begin_rows(gate_product.weights, first_row, w->task_rows);
    matrix all_up = begin_rows(up_product.weights, first_row, w->task_rows);
    for (uint32_t row = 0; row < all_up.rows; row += BLOCK_ROWS) {
        matrix gates = rows_from(all_gates, row), up = rows_from(all_up, row);
        for (uint32_t at = job->first_row; at < end; at += BLOCK_TOKENS) {
            token_input inputs[BLOCK_TOKENS];
            float gate_y[BLOCK_TOKENS][BLOCK_ROWS], up_y[BLOCK_TOKENS][BLOCK_ROWS];
            uint32_t count = gather_tokens(inputs, a->in, a->row_tokens, at, end);
            w->kernels->multiply[gates.format](&gates, inputs, count, gate_y);
            w->kernels->multiply[up.format](&up, inputs, count, up_y);
            for (uint32_t t = 0; t < count; t++) {
                float *inner = a->inner.values + (size_t)(at + t) * a->inner.width + first_row + row;
                finish_sums(&gate_product, gate_y[t], first_row + row, BLOCK_ROWS);
                finish_sums(&up_product, up_y[t], first_row + row, BLOCK_ROWS);
                w->kernels->gate(inner, a->act, gate_y[t], up_y[t], MIN(up.rows, BLOCK_ROWS));
            }
        }
    }
}

static void pack_inner_task(const void *argument, uint32_t index) {
    const expert_ffn_args *a = argument;
    for (uint32_t i = 0; i < a->jobs[index].row_count; i++) pack_token(a->inner, a->jobs[index].first_row + i);
}

static void down_task(const void *argument, uint32_t index) {
    const expert_work *w = argument;
    const expert_job *job = &w->args->jobs[index / w->tasks_per_job];
    product down = expert_product(w->args->layout, job->weights, EXPERT_DOWN);
    down.out = w->args->rows;
    multiply_rows(w->kernels, &down, w->args->inner, job->first_row, job->first_row + job->row_count,
                  index % w->tasks_per_job * w->task_rows, w->task_rows);
}

static void run_expert_rows(const cpu_context *c, thread_pool_task *task, const expert_ffn_args *a, uint32_t rows) {
    uint32_t task_rows = rows_per_task(c, (uint64_t)rows * *a->job_count);
    expert_work work = {
        .kernels = c->kernels, .args = a, .task_rows = task_rows, .tasks_per_job = DIVIDE_UP(rows, task_rows)};
    thread_pool_run(c->workers, task, &work, work.tasks_per_job * *a->job_count);
}

void vector_expert_ffn(const op_batch *batch, const expert_ffn_args *a) {
    const cpu_context *c = batch->context;
    ref_prepare_jobs(batch, a, vector_multiply);
    if (!*a->job_count) return;
    run_expert_rows(c, gate_up_task, a, a->layout->ffn_width);
    thread_pool_run(c->workers, pack_inner_task, a, *a->job_count);
    run_expert_rows(c, down_task, a, a->layout->width);
}
