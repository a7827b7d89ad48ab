#include "ref/internal.h"

static void convolve(const deltanet_layer *l, float *row, token_position at) {
    uint32_t last = l->conv_taps - 1;
    for (size_t c = 0; c < deltanet_channels(l); c++) {
        const float *taps = l->conv + c * l->conv_taps;
        float sum = 0;
        for (uint32_t lag = last; lag > 0; lag--) {
            float earlier = lag <= at.position ? deltanet_history(l, at.sequence, at.position - lag)[c] : 0.0f;
            sum += taps[last - lag] * earlier;
        }
        deltanet_history(l, at.sequence, at.position)[c] = row[c];
        row[c] = arith_silu(sum + taps[last] * row[c]);
    }
}

static void scale_to_unit_length(float *head, size_t width, float epsilon) {
    double squares = 0;
    for (size_t i = 0; i < width; i++) squares += (double)head[i] * head[i];
    float length = unless_broken(sqrtf((float)squares + epsilon), (float)squares);
    for (size_t i = 0; i < width; i++) head[i] /= length;
}

/* One token's part in one head. */
typedef struct {
    const float *key, *value;
    float decay, beta;
} head_update;

/* Each column of the state belongs to one element of the value, and learns alone. */
static void learn(float *state, head_update u, size_t width) {
    for (size_t j = 0; j < width; j++) {
        double recalled = 0;
        for (size_t i = 0; i < width; i++) {
            state[i * width + j] *= u.decay;
            recalled += (double)state[i * width + j] * u.key[i];
        }
        float correction = u.beta * (u.value[j] - (float)recalled);
        for (size_t i = 0; i < width; i++) state[i * width + j] += u.key[i] * correction;
    }
}

static void answer(const deltanet_layer *l, float *out, const float *state, const float *query, const float *gates) {
    size_t width = l->head_width;
    for (size_t j = 0; j < width; j++) {
        double sum = 0;
        for (size_t i = 0; i < width; i++) sum += (double)state[i * width + j] * query[i];
        out[j] = (float)sum / sqrtf((float)width);
    }
    ref_normalise(out, out, l->norm, width, l->epsilon);
    for (size_t i = 0; i < width; i++) out[i] *= l->has_sigmoid_gate ? arith_sigmoid(gates[i]) : arith_silu(gates[i]);
}

void ref_keep_pending(const deltanet_layer *l, pending_update to, const float *key, const float *value, float decay,
                      float beta) {
    memcpy(to.key, key, l->head_width * sizeof(float));
    memcpy(to.value, value, l->head_width * sizeof(float));
    to.rates[0] = decay;
    to.rates[1] = beta;
}

/* Takes one head through the run of tokens from `first` to `end`. */
static void take_run(const op_batch *batch, const deltanet_args *a, uint32_t head, uint32_t first, uint32_t end) {
    const deltanet_layer *l = a->layer;
    size_t width = l->head_width, key_heads = l->key_head_count, state_bytes = width * width * sizeof(float);
    token_position start = batch->positions[first];
    float *stored = deltanet_state(l, start.sequence, head), state[MOST_STATE_WIDTH * MOST_STATE_WIDTH];
    if (start.position == 0) memset(stored, 0, state_bytes);
    memcpy(state, stored, state_bytes);
    for (uint32_t i = 0; i < committed_count(l, start, head); i++) {
        pending_update p = find_pending(l, start.sequence, head, i);
        learn(state, (head_update){.key = p.key, .value = p.value, .decay = p.rates[0], .beta = p.rates[1]}, width);
    }

    uint32_t last_stored = batch->awaits_commit ? first : end - 1;
    for (size_t t = first; t < end; t++) {
        const float *row = a->in.qkv + t * deltanet_channels(l), *query = row + key_head_of(l, head) * width;
        size_t at = t * l->value_head_count + head;
        head_update u = {.key = query + key_heads * width,
                         .value = row + (2 * key_heads + head) * width,
                         .decay = expf(decay_exponent(l->decay_rate[head], a->in.alpha[at] + l->decay_bias[head])),
                         .beta = arith_sigmoid(a->in.beta[at])};
        learn(state, u, width);
        answer(l, a->out.values + at * width, state, query, a->in.gate + at * width);
        if (t == last_stored) memcpy(stored, state, state_bytes);
        if (t > last_stored) {
            ref_keep_pending(l, find_pending(l, start.sequence, head, t - last_stored - 1), u.key, u.value, u.decay,
                             u.beta);
        }
    }
    if (l->spare_tokens) *learnt_count(l, start.sequence, head) = batch->positions[last_stored].position + 1;
}

void ref_deltanet(const op_batch *batch, const deltanet_args *a) {
    const deltanet_layer *l = a->layer;
    for (size_t t = 0; t < batch->token_count; t++) {
        float *row = a->in.qkv + t * deltanet_channels(l);
        convolve(l, row, batch->positions[t]);
        for (size_t head = 0; head < 2 * (size_t)l->key_head_count; head++) {
            scale_to_unit_length(row + head * l->head_width, l->head_width, l->epsilon);
        }
    }
    batch_runs runs = runs_of(batch);
    for (uint32_t first = 0; first < batch->token_count; first = run_end(&runs, first)) {
        for (uint32_t head = 0; head < l->value_head_count; head++) {
            take_run(batch, a, head, first, run_end(&runs, first));
        }
    }
}
