/* Norms, gates, a product's last step and the merge. The plain loops are left to the compiler to vectorise, so that
 * they share ops/arith.h. */
#pragma once

/* The smallest width of anything, and enough independent sums to hide a multiply-add's latency. */
enum { STRIP = 32, STRIP_VECTORS = STRIP / VECTOR_LANES };

INLINE float dot_floats(const float *a, const float *b, size_t width) {
    floats sums[STRIP_VECTORS] = {0};
    for (size_t i = 0; i < width; i += STRIP) {
        UNROLLED for (size_t v = 0; v < STRIP_VECTORS; v++) {
            sums[v] = floats_fma(floats_load(a + i + v * VECTOR_LANES), floats_load(b + i + v * VECTOR_LANES), sums[v]);
        }
    }
    UNROLLED for (size_t v = 0; v < STRIP_VECTORS / 2; v++) sums[v] += sums[v + STRIP_VECTORS / 2];
    return fold_8_lanes(fold_to_8_lanes(sums));
}

static void normalise(float *out, const float *in, const float *weight, uint32_t width, float epsilon) {
    float factor = norm_factor(dot_floats(in, in, width) / (float)width, epsilon);
    for (size_t i = 0; i < width; i++) out[i] = in[i] * factor * weight[i];
}

INLINE void gate_by(act_fn act, float *out, const float *gates, const float *up, size_t count) {
    for (size_t i = 0; i < count; i++) out[i] = gated_product(act, gates[i], up[i]);
}

/* The compiler makes vector code only of a loop whose kind it knows. */
INLINE void gate_by_kind(act_kind kind, act_fn act, float *out, const float *gates, const float *up, size_t count) {
    if (act.limit == 0.0f) {
        gate_by((act_fn){.kind = kind, .alpha = act.alpha}, out, gates, up, count);
    } else {
        gate_by((act_fn){.kind = kind, .alpha = act.alpha, .limit = act.limit}, out, gates, up, count);
    }
}

static void gate(float *out, act_fn act, const float *gates, const float *up, uint32_t count) {
    switch (act.kind) {
    case ACT_SILU:
        gate_by_kind(ACT_SILU, act, out, gates, up, count);
        break;
    case ACT_GELU:
        gate_by_kind(ACT_GELU, act, out, gates, up, count);
        break;
    case ACT_OFFSET_SWISH:
        gate_by_kind(ACT_OFFSET_SWISH, act, out, gates, up, count);
        break;
    default:
        gate_by(act, out, gates, up, count);
    }
}

static void store(const product *p, size_t token, uint32_t row, const float *restrict y, size_t count) {
    float *out = p->out + token * p->weights.rows + row, scale = p->residual_scale;
    for (size_t i = 0; i < count; i++) out[i] = scale != 0.0f ? fmaf(scale, y[i], out[i]) : y[i];
}

static void merge(const merge_args *a, uint32_t token) {
    size_t first_use = (size_t)token * a->top_k, row = (size_t)token * a->width;
    floats shared_weight = floats_splat(a->shared_gate ? arith_sigmoid(a->shared_gate[token]) : 1.0f);
    for (size_t i = 0; i < a->width; i += VECTOR_LANES) {
        floats y = floats_splat(0);
        for (size_t use = first_use; use < first_use + a->top_k; use++) {
            y = floats_fma(floats_splat(a->weights[use]), floats_load(a->use_outputs[use] + i), y);
        }
        if (a->shared) y = floats_fma(shared_weight, floats_load(a->shared + row + i), y);
        if (a->residual_scale != 0.0f) {
            y = floats_fma(floats_splat(a->residual_scale), y, floats_load(a->out + row + i));
        }
        floats_store(a->out + row + i, y);
    }
}
