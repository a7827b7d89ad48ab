/* The ops on a residual of several streams: hyper-connections, and the n-gram layer. */
#include "ref/internal.h"

#include <assert.h>

void ref_norm_streams(const op_batch *batch, const norm_streams_args *a) {
    size_t width = a->width;
    for (size_t row = 0; row < (size_t)batch->token_count * a->count; row++) {
        float *stream = a->streams + row * width;
        const float *branch = a->branch + row / a->count * width;
        if (a->update == STREAMS_START) memcpy(stream, branch, width * sizeof(float));
        if (a->update == STREAMS_ADD) {
            float gate = stream_gate(a->gates[row]);
            for (size_t i = 0; i < width; i++) stream[i] = fmaf(gate, branch[i], stream[i]);
        }
        ref_normalise(a->out.values + row * width, stream, a->weight + row % a->count * width, a->width, a->epsilon);
    }
}

void ref_mix_streams(const op_batch *batch, const mix_streams_args *a) {
    size_t width = a->out.width;
    for (size_t t = 0; t < batch->token_count; t++) {
        for (size_t i = 0; i < width; i++) {
            float sum = 0;
            for (size_t n = 0; n < a->count; n++) {
                size_t at = (t * a->count + n) * width + i;
                sum = fmaf(arith_sigmoid(a->gates[at]), a->streams[at], sum);
            }
            a->out.values[t * width + i] = sum;
        }
    }
}

/* Adds the gated value to one stream, and leaves its norm in `key`. */
static void add_value(const ngram_layer *l, size_t index, float *stream, float *key, const float *query,
                      const float *value) {
    ref_normalise(key, key, l->key_norm + index * l->width, l->width, l->epsilon);
    double match = 0;
    for (uint32_t i = 0; i < l->width; i++) match += (double)key[i] * query[i];
    float gate = ngram_gate((float)match / sqrtf((float)l->width));
    for (uint32_t i = 0; i < l->width; i++) {
        key[i] = gate * value[i];
        stream[i] += key[i];
    }
    ref_normalise(key, key, l->conv_norm + index * l->width, l->width, l->epsilon);
}

static void add_convolution(const ngram_layer *l, float *streams, const float *row, token_position at) {
    size_t channels = (size_t)l->stream_count * l->width;
    assert(ngram_history_rows(l) > 0);
    for (size_t c = 0; c < channels; c++) {
        const float *tap = l->conv + c * l->conv_taps;
        float sum = 0;
        for (uint32_t lag = ngram_reach(l); lag; lag -= l->tap_spacing, tap++) {
            if (lag <= at.position) sum += *tap * ngram_history(l, at.sequence, at.position - lag)[c];
        }
        streams[c] += arith_silu(sum + *tap * row[c]);
    }
    memcpy(ngram_history(l, at.sequence, at.position), row, channels * sizeof(float));
}

void ref_add_ngrams(const op_batch *batch, const add_ngrams_args *a) {
    const ngram_layer *l = a->layer;
    const ngram_inputs *in = &a->in;
    for (size_t t = 0; t < batch->token_count; t++) {
        size_t first = t * l->stream_count * l->width;
        for (size_t n = 0, at = first; n < l->stream_count; n++, at += l->width) {
            add_value(l, n, a->streams + at, in->keys + at, in->queries + at, in->values + t * l->width);
        }
        add_convolution(l, a->streams + first, in->keys + first, batch->positions[t]);
    }
}
