/* Norms, products and experts, and the table. */
#include "ref/internal.h"

static float inverse_rms(const float *in, uint32_t width, float epsilon) {
    double squares = 0;
    for (uint32_t i = 0; i < width; i++) squares += (double)in[i] * in[i];
    return norm_factor((float)(squares / width), epsilon);
}

void ref_normalise(float *out, const float *in, const float *weight, uint32_t width, float epsilon) {
    float factor = inverse_rms(in, width, epsilon);
    for (uint32_t i = 0; i < width; i++) out[i] = in[i] * factor * (weight ? weight[i] : 1.0f);
}

void ref_look_up(const op_batch *batch, const look_up_args *a) {
    const matrix *table = a->table;
    uint64_t row_bytes = block_format_bytes(table->format, table->columns);
    for (size_t t = 0; t < batch->token_count; t++) {
        float *out = a->out + t * table->columns;
        ref_decode(table->format, out, table->data + a->tokens[t] * row_bytes, table->columns);
        for (uint32_t i = 0; i < table->columns; i++) out[i] *= a->scale;
    }
}

void ref_norm(const op_batch *batch, const norm_args *a) {
    uint32_t width = a->out.width;
    if (!a->weight) {
        memcpy(a->out.values, a->in, sizeof(float) * batch->token_count * width);
        return;
    }
    for (size_t t = 0; t < batch->token_count; t++) {
        ref_normalise(a->out.values + t * width, a->in + t * width, a->weight, width, a->epsilon);
    }
}

void ref_add_norm(const op_batch *batch, const add_norm_args *a) {
    for (size_t row = 0; row < (size_t)batch->token_count * a->rows_per_token; row++) {
        float factor = inverse_rms(a->in + row * a->width, a->width, a->epsilon);
        for (size_t i = 0, at = row * a->width; i < a->width; i++, at++) {
            a->out[at] = ((a->base ? a->base[at] : 0.0f) + a->in[at] * factor * a->weight[i]) * a->scale;
        }
    }
}

static void store_result(float *out, float y, float residual_scale) {
    *out = residual_scale != 0.0f ? fmaf(residual_scale, y, *out) : y;
}

/* One row of the product, before its residual. */
static float row_result(const product *p, uint32_t row, const float *x) {
    const matrix *m = &p->weights;
    float y = ref_dot(m->format, m->data + row * block_format_bytes(m->format, m->columns), x, m->columns);
    if (p->scale) y *= *p->scale;
    return p->bias ? y + p->bias[row] : y;
}

void ref_multiply(const op_batch *batch, const multiply_args *a) {
    for (const product *p = a->products; p < a->products + a->count; p++) {
        for (size_t t = 0; t < batch->token_count; t++) {
            const float *x = a->in.values + t * a->in.width;
            for (uint32_t row = 0; row < p->weights.rows; row++) {
                store_result(&p->out[t * p->weights.rows + row], row_result(p, row, x), p->residual_scale);
            }
        }
    }
}

void ref_gate(const op_batch *batch, const gate_args *a) {
    size_t width = a->out.width;
    for (size_t t = 0; t < batch->token_count; t++) {
        for (size_t i = 0; i < width; i++) {
            a->out.values[t * width + i] = gated_product(a->act, a->gate[t * width + i], a->up[t * a->up_stride + i]);
        }
    }
}

void ref_expert_ffn(const op_batch *batch, const expert_ffn_args *a) {
    ref_prepare_jobs(batch, a, ref_multiply);
    size_t width = a->layout->width;
    for (const expert_job *job = a->jobs; job < a->jobs + *a->job_count; job++) {
        product gate = expert_product(a->layout, job->weights, EXPERT_GATE);
        product up = expert_product(a->layout, job->weights, EXPERT_UP);
        product down = expert_product(a->layout, job->weights, EXPERT_DOWN);
        for (size_t row = job->first_row; row < job->first_row + job->row_count; row++) {
            const float *x = a->in.values + (size_t)a->row_tokens[row] * a->in.width;
            float *inner = a->inner.values + row * a->inner.width;
            for (uint32_t i = 0; i < a->layout->ffn_width; i++) {
                inner[i] = gated_product(a->act, row_result(&gate, i, x), row_result(&up, i, x));
            }
            for (uint32_t i = 0; i < width; i++) a->rows[row * width + i] = row_result(&down, i, inner);
        }
    }
}

void ref_merge(const op_batch *batch, const merge_args *a) {
    for (size_t t = 0; t < batch->token_count; t++) {
        float shared_weight = a->shared_gate ? arith_sigmoid(a->shared_gate[t]) : 1.0f;
        for (size_t i = 0; i < a->width; i++) {
            float y = 0;
            for (size_t use = t * a->top_k; use < (t + 1) * a->top_k; use++) {
                y = fmaf(a->weights[use], a->use_outputs[use][i], y);
            }
            if (a->shared) y = fmaf(shared_weight, a->shared[t * a->width + i], y);
            store_result(&a->out[t * a->width + i], y, a->residual_scale);
        }
    }
}

void ref_soft_cap(const op_batch *batch, const soft_cap_args *a) {
    for (size_t i = 0; i < (size_t)batch->token_count * a->vocabulary; i++) {
        a->logits[i] = capped_logit(a->logits[i], a->cap);
    }
}

const ops ref_ops = {EACH_OP(REF_TABLE_ENTRY)};
