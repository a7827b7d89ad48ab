#include "ref/internal.h"

static void convolve(const deltanet_layer *l, float *row, float *history, size_t channels) {
    size_t last = l->conv_taps - 1;
    for (size_t c = 0; c < channels; c++) {
        float sum = 0;
        for (size_t n = 0; n < last; n++) sum += l->conv[c * l->conv_taps + n] * history[n * channels + c];
        sum += l->conv[c * l->conv_taps + last] * row[c];
        for (size_t n = 0; n < last; n++)
            history[n * channels + c] = n + 1 < last ? history[(n + 1) * channels + c] : row[c];
        row[c] = arith_silu(sum);
    }
}

static void scale_to_unit_length(float *head, size_t width, float epsilon) {
    double squares = 0;
    for (size_t i = 0; i < width; i++) squares += (double)head[i] * head[i];
    float length = unless_broken(sqrtf((float)squares + epsilon), (float)squares);
    for (size_t i = 0; i < width; i++) head[i] /= length;
}

/* Each column of the state belongs to one element of the value, and learns alone. */
static void apply_delta_rule(float *out, float *state, const float *q, const float *k, const float *v, size_t width,
                             float decay, float beta) {
    for (size_t j = 0; j < width; j++) {
        double recalled = 0, answer = 0;
        for (size_t i = 0; i < width; i++) recalled += (double)(state[i * width + j] *= decay) * k[i];
        float correction = beta * (v[j] - (float)recalled);
        for (size_t i = 0; i < width; i++) answer += (double)(state[i * width + j] += k[i] * correction) * q[i];
        out[j] = (float)answer / sqrtf((float)width);
    }
}

void ref_deltanet(const op_batch *batch, const deltanet_args *a) {
    const deltanet_layer *l = a->layer;
    const deltanet_inputs *in = &a->in;
    size_t width = l->head_width, key_heads = l->key_head_count, heads = l->value_head_count;
    size_t channels = (2 * key_heads + heads) * width;
    for (size_t t = 0; t < batch->token_count; t++) {
        float *history = l->history + (size_t)batch->positions[t].sequence * (l->conv_taps - 1) * channels;
        float *state = l->state + batch->positions[t].sequence * heads * width * width, *row = in->qkv + t * channels;
        if (batch->positions[t].position == 0) {
            memset(history, 0, (l->conv_taps - 1) * channels * sizeof(float));
            memset(state, 0, heads * width * width * sizeof(float));
        }
        convolve(l, row, history, channels);
        for (size_t h = 0; h < 2 * key_heads; h++) scale_to_unit_length(row + h * width, width, l->epsilon);

        for (size_t h = 0, at = t * heads; h < heads; h++, at++) {
            const float *q = row + h % key_heads * width, *k = q + key_heads * width;
            float decay = expf(decay_exponent(l->decay_rate[h], in->alpha[at] + l->decay_bias[h]));
            float *o = a->out.values + at * width;
            apply_delta_rule(o, state + h * width * width, q, k, row + (2 * key_heads + h) * width, width, decay,
                             arith_sigmoid(in->beta[at]));
            ref_normalise(o, o, l->norm, width, l->epsilon);
            for (size_t i = 0; i < width; i++) {
                o[i] *= (l->has_sigmoid_gate ? arith_sigmoid : arith_silu)(in->gate[at * width + i]);
            }
        }
    }
}
