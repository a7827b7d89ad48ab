/* The ops on a residual of several streams: hyper-connections, and the n-gram layer.
 *
 * Where there is a norm, a block owns one stream of one token, and a thread four columns at a time, which it alone
 * reads back. As in norm.cuh, the block's width depends only on the stream's. */
#include "cuda/quad.cuh"

namespace {

constexpr uint32_t THREADS = 128;

/* A kernel may call this any number of times. */
DEVICE float block_sum(float value) {
    sync_block();
    return team_sum<WARP>(gather_warps(team_sum<WARP>(value)));
}

template <typename Action> DEVICE void for_own_columns(uint32_t width, Action action) {
    for (uint32_t i = threadIdx.x * QUAD; i < width; i += blockDim.x * QUAD) action(i);
}

/* The grid is tokens by streams. */
__global__ void __launch_bounds__(MOST_BLOCK_THREADS) update_and_norm(uint32_t *halt, norm_streams_args a) {
    if (is_halted(halt)) return;
    size_t token = blockIdx.x, row = token * a.count + blockIdx.y;
    float *stream = a.streams + row * a.width, squares = 0;
    const float *branch = a.branch + token * a.width;
    float gate = a.update == STREAMS_ADD ? stream_gate(a.gates[row]) : 0.0f;
    for_own_columns(a.width, [&](uint32_t i) {
        float4 x = load<float4>((a.update == STREAMS_START ? branch : stream) + i);
        if (a.update == STREAMS_ADD) x = quad_fma(gate, load<float4>(branch + i), x);
        store(stream + i, x);
        squares = quad_dot(x, x, squares);
    });
    float factor = inverse_rms(block_sum(squares), a.width, a.epsilon);
    for_own_columns(a.width, [&](uint32_t i) {
        uint32_t column = blockIdx.y * a.width + i;
        store_activation(a.out, blockIdx.x, column,
                         load<float4>(stream + i) * factor * load<float4>(a.weight + column));
    });
}

/* The grid is tokens by columns. */
__global__ void mix_rows(uint32_t *halt, activation out, const float *streams, const float *gates, uint32_t count) {
    uint32_t column = (blockIdx.y * blockDim.x + threadIdx.x) * QUAD;
    if (is_halted(halt) || column >= out.width) return;
    size_t at = static_cast<size_t>(blockIdx.x) * count * out.width + column;
    float4 sum = quad_of(0.0f);
#pragma unroll 4
    for (uint32_t n = 0; n < count; n++, at += out.width) {
        float4 gate = quad_sigmoid(load<float4>(gates + at)), x = load<float4>(streams + at);
        sum = {fmaf(gate.x, x.x, sum.x), fmaf(gate.y, x.y, sum.y), fmaf(gate.z, x.z, sum.z), fmaf(gate.w, x.w, sum.w)};
    }
    store_activation(out, blockIdx.x, column, sum);
}

/* The grid is tokens by streams. It leaves the convolution's input in the keys. */
__global__ void __launch_bounds__(MOST_BLOCK_THREADS)
    add_values(uint32_t *halt, float *streams, ngram_layer l, ngram_inputs in) {
    if (is_halted(halt)) return;
    size_t token = blockIdx.x, first = static_cast<size_t>(blockIdx.y) * l.width;
    size_t at = token * l.stream_count * l.width + first;
    const float *value = in.values + token * l.width;
    float key_squares = 0, value_squares = 0, match = 0;
    for_own_columns(l.width, [&](uint32_t i) {
        float4 k = load<float4>(in.keys + at + i), v = load<float4>(value + i);
        key_squares = quad_dot(k, k, key_squares);
        value_squares = quad_dot(v, v, value_squares);
        match = quad_dot(k * load<float4>(l.key_norm + first + i), load<float4>(in.queries + at + i), match);
    });
    float key_factor = inverse_rms(block_sum(key_squares), l.width, l.epsilon);
    float gate = ngram_gate(block_sum(match) * key_factor / sqrtf(static_cast<float>(l.width)));
    float factor = inverse_rms(block_sum(value_squares) * gate * gate, l.width, l.epsilon);
    for_own_columns(l.width, [&](uint32_t i) {
        float4 v = load<float4>(value + i) * gate;
        store(streams + at + i, load<float4>(streams + at + i) + v);
        store(in.keys + at + i, v * factor * load<float4>(l.conv_norm + first + i));
    });
}

/* The grid is runs by channels. A thread takes its channels through the run, so the ring needs no barrier. That is slow
 * for a long run, but a model has one such layer. */
__global__ void add_convolution(uint32_t *halt, float *streams, ngram_layer l, const float *inputs, batch_runs runs) {
    size_t channel = static_cast<size_t>(blockIdx.y * blockDim.x + threadIdx.x) * QUAD, taps = l.conv_taps;
    size_t channels = static_cast<size_t>(l.stream_count) * l.width;
    uint32_t first = blockIdx.x;
    if (is_halted(halt) || channel >= channels || run_start(&runs, first) != first) return;
    token_position start = runs.positions[first];
    auto weights = [&](const float *tap) { return float4{tap[0], tap[taps], tap[2 * taps], tap[3 * taps]}; };
    auto history = [&](uint32_t position) { return ngram_history(&l, start.sequence, position) + channel; };

    for (uint32_t t = first, end = run_end(&runs, first); t < end; t++) {
        uint32_t position = start.position + t - first;
        size_t at = t * channels + channel;
        const float *tap = l.conv + channel * taps;
        float4 sum = quad_of(0.0f), x = load<float4>(inputs + at);
        for (uint32_t lag = ngram_reach(&l); lag; lag -= l.tap_spacing, tap++) {
            if (lag <= position) sum = sum + weights(tap) * load<float4>(history(position - lag));
        }
        store(streams + at, load<float4>(streams + at) + quad_silu(sum + weights(tap) * x));
        store(history(position), x);
    }
}

launch_shape block_per_stream(const op_batch *batch, uint32_t count, uint32_t width) {
    return {{batch->token_count, count}, threads_for(width / QUAD, MOST_BLOCK_THREADS), sizeof(warp_results)};
}

launch_shape thread_per_quad(uint32_t rows, uint32_t width) {
    return {{rows, DIVIDE_UP(width / QUAD, THREADS)}, threads_for(width / QUAD, THREADS)};
}

} // namespace

void cuda_norm_streams(const op_batch *batch, const norm_streams_args *a) {
    launch(batch, "norm_streams", update_and_norm, block_per_stream(batch, a->count, a->width), *a);
}

void cuda_mix_streams(const op_batch *batch, const mix_streams_args *a) {
    launch(batch, "mix_streams", mix_rows, thread_per_quad(batch->token_count, a->out.width), a->out, a->streams,
           a->gates, a->count);
}

void cuda_add_ngrams(const op_batch *batch, const add_ngrams_args *a) {
    const ngram_layer &l = *a->layer;
    launch(batch, "add_ngrams", add_values, block_per_stream(batch, l.stream_count, l.width), a->streams, l, a->in);
    launch(batch, "add_ngrams", add_convolution, thread_per_quad(most_runs(batch), l.stream_count * l.width),
           a->streams, l, a->in.keys, runs_of(batch));
}
