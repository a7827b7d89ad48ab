/* Norms, products and experts, and the table. */
#include "ref/ops.h"

static float inverse_rms(const float *in, uint32_t width, float epsilon) {
    double squares = 0;
    for (uint32_t i = 0; i < width; i++) squares += (double)in[i] * in[i];
    return norm_factor((float)(squares / width), epsilon);
}

void ref_normalise(float *out, const float *in, const float *weight, uint32_t width, float epsilon) {
    float factor = inverse_rms(in, width, epsilon);
    for (uint32_t i = 0; i < width; i++) out[i] = in[i] * factor * (weight ? weight[i] : 1.0f);
}

void ref_look_up(const op_batch *batch, float *out, const matrix *table, const uint32_t *tokens, float scale) {
    uint64_t row_bytes = block_format_bytes(table->format, table->columns);
    for (size_t t = 0; t < batch->token_count; t++, out += table->columns) {
        ref_decode(table->format, out, table->data + tokens[t] * row_bytes, table->columns);
        for (uint32_t i = 0; i < table->columns; i++) out[i] *= scale;
    }
}

static void norm(const op_batch *batch, activation out, const float *in, const float *weight, float epsilon) {
    if (!weight) memcpy(out.values, in, (size_t)batch->token_count * out.width * sizeof *in);
    for (size_t t = 0; weight && t < batch->token_count; t++) {
        ref_normalise(out.values + t * out.width, in + t * out.width, weight, out.width, epsilon);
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

static float row_times(const matrix *m, uint32_t row, const float *x) {
    return ref_dot(m->format, m->data + row * block_format_bytes(m->format, m->columns), x, m->columns);
}

static float scaled(float y, const float *scale) {
    return scale ? y * *scale : y;
}

static void store_result(float *out, float y, float residual_scale) {
    *out = residual_scale != 0.0f ? fmaf(residual_scale, y, *out) : y;
}

static void multiply(const op_batch *batch, const product *products, uint32_t count, activation in) {
    for (const product *p = products; p < products + count; p++) {
        for (size_t t = 0; t < batch->token_count; t++) {
            for (uint32_t row = 0; row < p->weights.rows; row++) {
                float y = scaled(row_times(&p->weights, row, in.values + t * in.width), p->scale);
                store_result(&p->out[t * p->weights.rows + row], p->bias ? y + p->bias[row] : y, p->residual_scale);
            }
        }
    }
}

static void gate(const op_batch *batch, activation out, act_fn kind, const float *gates, const float *up,
                 uint32_t up_stride) {
    for (size_t t = 0; t < batch->token_count; t++) {
        for (size_t i = 0; i < out.width; i++) {
            out.values[t * out.width + i] = gated_product(kind, gates[t * out.width + i], up[t * up_stride + i]);
        }
    }
}

static void expert_ffn(const op_batch *batch, const expert_ffn_args *a) {
    (void)batch;
    for (const expert_job *job = a->jobs; job < a->jobs + *a->job_count; job++) {
        matrix gates = expert_matrix(a->layout, job->weights, EXPERT_GATE);
        matrix up = expert_matrix(a->layout, job->weights, EXPERT_UP);
        matrix down = expert_matrix(a->layout, job->weights, EXPERT_DOWN);
        const float *gate_scale = expert_scale(a->layout, job->weights, EXPERT_GATE);
        const float *up_scale = expert_scale(a->layout, job->weights, EXPERT_UP);
        for (size_t row = job->first_row; row < job->first_row + job->row_count; row++) {
            const float *x = a->in.values + (size_t)a->row_tokens[row] * a->in.width;
            float *inner = a->inner.values + row * a->inner.width;
            for (uint32_t i = 0; i < up.rows; i++) {
                inner[i] = gated_product(a->kind, scaled(row_times(&gates, i, x), gate_scale),
                                         scaled(row_times(&up, i, x), up_scale));
            }
            for (uint32_t i = 0; i < down.rows; i++) a->rows[row * down.rows + i] = row_times(&down, i, inner);
        }
    }
}

static void merge(const op_batch *batch, const merge_args *a) {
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

void ref_soft_cap(const op_batch *batch, float *logits, uint32_t vocabulary, float cap) {
    for (size_t i = 0; i < (size_t)batch->token_count * vocabulary; i++) logits[i] = capped_logit(logits[i], cap);
}

const ops ref_ops = {
    .look_up = ref_look_up,
    .norm = norm,
    .add_norm = ref_add_norm,
    .multiply = multiply,
    .gate = gate,
    .attention = ref_attention,
    .deltanet = ref_deltanet,
    .choose_blocks = ref_choose_blocks,
    .norm_streams = ref_norm_streams,
    .mix_streams = ref_mix_streams,
    .add_ngrams = ref_add_ngrams,
    .route = ref_route,
    .dispatch = ref_dispatch,
    .predict = ref_predict,
    .copy_experts = ref_copy_experts,
    .expert_ffn = expert_ffn,
    .merge = merge,
    .soft_cap = ref_soft_cap,
    .select = ref_select,
};
