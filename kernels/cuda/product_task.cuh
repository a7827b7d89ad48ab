/* The tasks of a product_work, for both kernels of quantised weights: cutting them, describing one, and finishing it.
 *
 * Experts come first, job by job, and then the dense bands. A kernel leaves a task's sums in shared memory. */
#pragma once

#include "cuda/product_work.h"
#include "cuda/quad.cuh"

constexpr uint32_t MOST_CHUNK_TOKENS = MOST_JOB_ROWS;
/* Dense chunks that take the same band one after another. Their inputs together stay in a small card's L2. */
constexpr uint32_t CHUNK_GROUP = 8;

/* ---- On the host. */

/* `dense_rows(layout)` is a band's height. That of an expert is whole steps, so a task can quantise its product. */
template <typename Rows>
void cut_work(product_work *work, uint32_t chunk_tokens, uint32_t expert_rows, Rows dense_rows) {
    work->chunk_tokens = chunk_tokens;
    expert_work &e = work->experts;
    e.band_rows = expert_rows;
    e.band_count = DIVIDE_UP(e.rows, expert_rows);
    e.chunk_count = DIVIDE_UP(e.args.most_rows, chunk_tokens);

    dense_work &d = work->dense;
    d.band_count = 0;
    d.chunk_count = DIVIDE_UP(d.token_count, chunk_tokens);
    for (uint32_t i = 0; i < MOST_PRODUCTS; i++) {
        dense_matrix &item = d.items[i];
        item.first_band = d.band_count;
        if (i >= d.count) continue;
        item.band_rows = dense_rows(item.layout);
        d.band_count += DIVIDE_UP(item.p.weights.rows, item.band_rows);
    }
}

ARITH uint32_t tasks_per_job(const expert_work &e) {
    return e.band_count * e.chunk_count;
}

ARITH uint32_t chunks_together(const dense_work &d) {
    return least(d.chunk_count, CHUNK_GROUP);
}

/* Those past the last chunk are empty. */
ARITH uint32_t dense_task_count(const dense_work &d) {
    return d.band_count * (d.chunk_count > CHUNK_GROUP ? ROUND_UP(d.chunk_count, CHUNK_GROUP) : d.chunk_count);
}

inline uint32_t most_tasks(const product_work &work) {
    return work.experts.args.most_jobs * tasks_per_job(work.experts) + dense_task_count(work.dense);
}

/* The most tokens in any task, before the cut. */
inline uint32_t most_tokens(const product_work &work) {
    return MAX(work.experts.args.most_rows, work.dense.token_count);
}

inline activation expert_input(const expert_work &e) {
    return e.is_up ? e.args.in : e.args.inner;
}

template <typename Measure> uint32_t largest_over_matrices(const product_work &work, Measure measure) {
    uint32_t most = 0;
    if (work.experts.rows) most = MAX(measure(work.experts.first.layout), measure(work.experts.second.layout));
    for (uint32_t i = 0; i < work.dense.count; i++) most = MAX(most, measure(work.dense.items[i].layout));
    return most;
}

inline const char *op_name(const product_work &work) {
    return work.experts.rows ? "expert_ffn" : "multiply";
}

/* ---- Describing a task. */

/* Each pointer is to the band's first row. */
struct band {
    const uint8_t *weights;
    const float *scale, *bias; /* either may be NULL */
    row_layout layout;
};

/* In shared memory, which spares the kernels' registers. */
struct alignas(16) product_task {
    band bands[2]; /* gate and up, or only the first */
    bool is_gated;
    uint32_t first_row, row_count, token_count;
    activation in;

    uint32_t first_output; /* the row of `inner` or `out` for the first token */
    float *out;            /* its element of the first row */
    uint32_t out_stride;
    float residual_scale;

    const uint8_t *expert, *host_expert; /* the second is NULL, unless the expert has yet to be copied */
    uint32_t sources[MOST_CHUNK_TOKENS]; /* each token's row of `in` */
};

DEVICE uint32_t chunk_size(uint32_t count, uint32_t first, uint32_t chunk_tokens) {
    return first < count ? least(count - first, chunk_tokens) : 0;
}

DEVICE band expert_band(const expert_matrix &m, const uint8_t *expert, const uint8_t *vectors, uint32_t first_row) {
    return {.weights = expert + m.offset + static_cast<size_t>(first_row) * m.layout.row_bytes,
            .scale = m.scale_offset ? reinterpret_cast<const float *>(vectors + m.scale_offset) : nullptr,
            .bias = m.bias_offset ? reinterpret_cast<const float *>(vectors + m.bias_offset) + first_row : nullptr,
            .layout = m.layout};
}

DEVICE void describe_expert_task(product_task &task, const product_work &work, uint32_t index, uint32_t copy_count) {
    const expert_work &e = work.experts;
    uint32_t number = index / tasks_per_job(e), within = index % tasks_per_job(e);
    uint32_t first_row = within % e.band_count * e.band_rows, first = within / e.band_count * work.chunk_tokens;
    expert_job job = e.args.jobs[number];
    uint32_t count = chunk_size(job.row_count, first, work.chunk_tokens), first_output = job.first_row + first;
    for (uint32_t t = threadIdx.x; t < count; t += WARP) {
        task.sources[t] = e.is_up ? e.args.row_tokens[first_output + t] : first_output + t;
    }
    if (threadIdx.x) return;

    const uint8_t *host_expert = number < copy_count ? e.args.copying->copies[COPIES_DEMANDED][number].from : nullptr;
    const uint8_t *vectors = host_expert && e.is_up ? host_expert : job.weights; /* the first launch copies them */
    task.bands[0] = expert_band(e.first, job.weights, vectors, first_row);
    task.bands[1] = expert_band(e.second, job.weights, vectors, first_row);
    task.is_gated = e.is_up;
    task.first_row = first_row;
    task.row_count = least(e.rows - first_row, e.band_rows);
    task.token_count = count;
    task.in = e.args.inner;
    if (e.is_up) task.in = e.args.in;
    task.first_output = first_output;
    task.out = e.args.rows + static_cast<size_t>(first_output) * e.rows + first_row;
    task.out_stride = e.rows;
    task.residual_scale = 0.0f;
    task.expert = job.weights;
    task.host_expert = host_expert;
}

DEVICE dense_matrix matrix_of_band(const dense_work &d, uint32_t band_number) {
    uint32_t item = 0;
#pragma unroll
    for (uint32_t i = 1; i < MOST_PRODUCTS; i++) item += band_number >= d.items[i].first_band;
    return d.items[item];
}

DEVICE void describe_dense_task(product_task &task, const product_work &work, uint32_t index) {
    const dense_work &d = work.dense;
    uint32_t together = chunks_together(d), band_number = index / together % d.band_count;
    uint32_t first = (index / together / d.band_count * together + index % together) * work.chunk_tokens;
    uint32_t count = chunk_size(d.token_count, first, work.chunk_tokens);
    for (uint32_t t = threadIdx.x; t < count; t += WARP) task.sources[t] = first + t;
    if (threadIdx.x) return;

    dense_matrix m = matrix_of_band(d, band_number);
    uint32_t first_row = (band_number - m.first_band) * m.band_rows;
    task.bands[0] = {.weights = m.p.weights.data + static_cast<size_t>(first_row) * m.layout.row_bytes,
                     .scale = m.p.scale,
                     .bias = m.p.bias ? m.p.bias + first_row : nullptr,
                     .layout = m.layout};
    task.is_gated = false;
    task.first_row = first_row;
    task.row_count = least(m.p.weights.rows - first_row, m.band_rows);
    task.token_count = count;
    task.in = d.in;
    task.out = m.p.out + static_cast<size_t>(first) * m.out_stride + first_row;
    task.out_stride = m.out_stride;
    task.residual_scale = m.p.residual_scale;
    task.host_expert = nullptr;
}

/* What the device knows of the list. The first `copy_count` jobs have yet to be copied. */
struct task_counts {
    uint32_t copy_count = 0, copying = 0, experts = 0, all;

    DEVICE explicit task_counts(const product_work &work) {
        const expert_work &e = work.experts;
        if (e.args.copying) copy_count = e.args.copying->copy_counts[COPIES_DEMANDED];
        if (e.rows) experts = *e.args.job_count * tasks_per_job(e);
        copying = copy_count * tasks_per_job(e);
        all = experts + dense_task_count(work.dense);
    }
};

/* The whole block calls, once none of it reads the task before. */
DEVICE void describe_task(product_task &task, const product_work &work, const task_counts &counts, uint32_t index) {
    if (threadIdx.x < WARP && index < counts.experts) {
        describe_expert_task(task, work, index, counts.copy_count);
    } else if (threadIdx.x < WARP) {
        describe_dense_task(task, work, index - counts.experts);
    }
    sync_block();
}

/* ---- Finishing a task. */

/* [tokens][stride]. Those of up lie `up_offset` after the gate's. */
struct task_sums {
    float *values;
    uint32_t stride, up_offset, token_count;
};

/* A scale of 1 and a bias of -0 change no bit. */
DEVICE float scale_of(const band &b) {
    return b.scale ? *b.scale : 1.0f;
}

/* A thread takes four rows, and a team of them quantises a step. */
DEVICE void store_gated(const product_task &task, const expert_work &e, const task_sums &sums) {
    uint32_t quads = task.row_count / QUAD, row = threadIdx.x % quads * QUAD;
    auto bias_of = [=](const band &b) { return b.bias ? load<float4>(b.bias + row) : quad_of(-0.0f); };
    float gate_scale = scale_of(task.bands[0]), up_scale = scale_of(task.bands[1]);
    float4 gate_bias = bias_of(task.bands[0]), up_bias = bias_of(task.bands[1]);
    uint32_t first_output = task.first_output, column = task.first_row + row;
    for (uint32_t t = threadIdx.x / quads; t < sums.token_count; t += blockDim.x / quads) {
        const float *at = sums.values + (t * sums.stride + row);
        float4 gate = load<float4>(at) * gate_scale + gate_bias;
        float4 up = load<float4>(at + sums.up_offset) * up_scale + up_bias;
        store_activation(e.args.inner, first_output + t, column, quad_gated(e.args.act, gate, up));
    }
}

/* A thread takes a row. It asks for several tokens' residuals before it uses any. */
DEVICE void store_products(const product_task &task, const task_sums &sums) {
    constexpr uint32_t TOGETHER = 4;
    uint32_t row = threadIdx.x % task.row_count, t = threadIdx.x / task.row_count, step = blockDim.x / task.row_count;
    if (t >= least(step, sums.token_count)) return;
    const band &b = task.bands[0];
    float scale = scale_of(b), bias = b.bias ? b.bias[row] : -0.0f, residual_scale = task.residual_scale;
    float *out = task.out + static_cast<size_t>(t) * task.out_stride + row;
    const float *sum = sums.values + (t * sums.stride + row);
    size_t out_step = static_cast<size_t>(step) * task.out_stride, sum_step = step * sums.stride;
    if (residual_scale == 0.0f) {
        for (; t < sums.token_count; t += step, out += out_step, sum += sum_step) *out = *sum * scale + bias;
        return;
    }
#pragma unroll 1
    for (; t < sums.token_count; t += TOGETHER * step, out += TOGETHER * out_step, sum += TOGETHER * sum_step) {
        float residuals[TOGETHER] = {};
#pragma unroll
        for (uint32_t i = 0; i < TOGETHER; i++) {
            if (t + i * step < sums.token_count) residuals[i] = out[i * out_step];
        }
#pragma unroll
        for (uint32_t i = 0; i < TOGETHER; i++) {
            if (t + i * step >= sums.token_count) break;
            out[i * out_step] = fmaf(residual_scale, sum[i * sum_step] * scale + bias, residuals[i]);
        }
    }
}

/* The whole block calls, once it has written the sums. */
DEVICE void finish_task(const product_task &task, const product_work &work, const task_sums &sums) {
    sync_block();
    if (task.is_gated) {
        store_gated(task, work.experts, sums);
    } else {
        store_products(task, sums);
    }
}
