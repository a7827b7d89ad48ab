/* Hyper-connections, for one token. */
#pragma once

#include "cpu/generic/elementwise.h"

static void norm_streams(const norm_streams_args *a, size_t token) {
    size_t width = a->width;
    const float *branch = a->branch + token * width;
    for (size_t n = 0, row = token * a->count; n < a->count; n++, row++) {
        float *stream = a->streams + row * width;
        if (a->update == STREAMS_START) memcpy(stream, branch, width * sizeof(float));
        if (a->update == STREAMS_ADD) {
            floats gate = floats_splat(stream_gate(a->gates[row]));
            for (size_t i = 0; i < width; i += VECTOR_LANES) {
                floats_store(stream + i, floats_fma(gate, floats_load(branch + i), floats_load(stream + i)));
            }
        }
        normalise(a->out.values + row * width, stream, a->weight + n * width, a->width, a->epsilon);
    }
}

static void mix_streams(float *restrict out, const float *streams, const float *gates, uint32_t count, uint32_t width) {
    memset(out, 0, width * sizeof(float));
    for (; count; count--, streams += width, gates += width) {
        for (size_t i = 0; i < width; i++) out[i] = fmaf(arith_sigmoid(gates[i]), streams[i], out[i]);
    }
}
