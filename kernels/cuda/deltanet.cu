/* Gated DeltaNet, in two kernels. A run is the tokens of one sequence: a whole prompt ubatch, or one decode token.
 *
 * The convolution has a warp for each token and head, and writes to scratch, since its neighbours read the same input.
 * The delta rule has a block for each run and value head, and holds the head's state in registers through the run:
 * a team of eight owns four columns, and a lane four of every 32 rows. Decode is bound by reading and writing the state
 * once; a prompt by the latency of each token, so the next token's inputs are in flight during this one's.
 * Long ubatches go to deltanet_chunks.cu after the convolution. */
#include "cuda/deltanet_call.cuh"

namespace {

constexpr uint32_t CONV_THREADS = 128, TEAM = STATE_TEAM;
constexpr uint32_t MOST_RULE_THREADS = MOST_STATE_WIDTH / QUAD * TEAM;

__global__ void __launch_bounds__(CONV_THREADS) convolve(uint32_t *halt, deltanet_call c) {
    const deltanet_layer &l = c.layer;
    uint32_t head = (blockIdx.y * CONV_THREADS + threadIdx.x) / WARP, column = threadIdx.x % WARP * QUAD;
    if (is_halted(halt) || head * l.head_width >= c.channels) return;
    size_t token = blockIdx.x, within = blockIdx.x % c.run_length, taps = l.conv_taps;
    token_position first = c.positions[token - within];

    uint32_t channel = head * l.head_width + column;
    float4 y = quad_of(0.0f);
#pragma unroll 4
    for (uint32_t n = 0; n < taps && column < l.head_width; n++) {
        const float *w = l.conv + channel * taps + n;
        y = y + float4{w[0], w[taps], w[2 * taps], w[3 * taps]} * c.input(token - within, first, within + n, channel);
    }
    y = quad_silu(y);

    if (head < 2 * l.key_head_count) {
        y = y * norm_factor(team_sum<WARP>(quad_dot(y, y, 0.0f)), l.epsilon);
    } else if (column == 0) {
        uint32_t h = head - 2 * l.key_head_count;
        size_t at = token * l.value_head_count + h;
        float decay = expf(decay_exponent(l.decay_rate[h], c.in.alpha[at] + l.decay_bias[h]));
        store(c.rates + at, float2{decay, arith_sigmoid(c.in.beta[at])});
    }
    if (column < l.head_width) store(c.mixed + token * c.channels + channel, y);
}

/* A thread's share of one token. Bands past the head's width hold zeros. */
struct rule_inputs {
    float4 q[BANDS], k[BANDS], v;
    float2 rates;
};

DEVICE rule_inputs read_inputs(const deltanet_call &c, size_t token) {
    size_t width = c.layer.head_width, key_heads = c.layer.key_head_count;
    const float *mixed = c.mixed + token * c.channels, *q = mixed + blockIdx.x % c.layer.key_head_count * width;
    rule_inputs in = {};
#pragma unroll
    for (uint32_t band = 0; band < BANDS; band++) {
        uint32_t row = band * BAND_ROWS + threadIdx.x % TEAM * QUAD;
        if (row >= width) break;
        in.q[band] = load_constant<float4>(q + row);
        in.k[band] = load_constant<float4>(q + key_heads * width + row);
    }
    uint32_t column = threadIdx.x / TEAM * QUAD;
    in.v = load_constant<float4>(mixed + (2 * key_heads + blockIdx.x) * width + column);
    in.rates = load_constant<float2>(c.rates + token * c.layer.value_head_count + blockIdx.x);
    return in;
}

struct state_share {
    float4 rows[BANDS][QUAD];

    /* The team's columns of S^T x. */
    DEVICE float4 recall(const float4 (&x)[BANDS]) const {
        float4 sum = quad_of(0.0f);
#pragma unroll
        for (uint32_t b = 0; b < BANDS; b++) sum = add_rows(sum, rows[b], x[b]);
        return quad_map(sum, [](float part) { return team_sum<WARP, TEAM>(part); });
    }

    DEVICE void learn(const rule_inputs &in) {
        float decay = in.rates.x;
        float4 correction = quad_fma(-decay, recall(in.k), in.v) * in.rates.y;
#pragma unroll
        for (uint32_t b = 0; b < BANDS; b++) {
            float k[QUAD] = {in.k[b].x, in.k[b].y, in.k[b].z, in.k[b].w};
#pragma unroll
            for (uint32_t i = 0; i < QUAD; i++) rows[b][i] = quad_fma(k[i], correction, rows[b][i] * decay);
        }
    }
};

__global__ void __launch_bounds__(MOST_RULE_THREADS) apply_delta_rule(uint32_t *halt, activation out, deltanet_call c) {
    if (is_halted(halt)) return;
    uint32_t width = c.layer.head_width, first_token = blockIdx.y * c.run_length, end = first_token + c.run_length;
    token_position first = c.positions[first_token];
    float *stored = c.state(first.sequence, blockIdx.x) + static_cast<size_t>(threadIdx.x / TEAM) * QUAD;

    state_share state = {};
    if (first.position)
        for_each_row(state.rows, threadIdx.x % TEAM, width,
                     [&](float4 &row, uint32_t at) { row = load<float4>(stored + at); });
    rule_inputs next = read_inputs(c, first_token);
    advance_history(c, first_token, first);

    float scale = 1.0f / sqrtf(static_cast<float>(width));
    uint32_t column = blockIdx.x * width + threadIdx.x / TEAM * QUAD;
    for (size_t t = first_token; t < end; t++) {
        rule_inputs in = next;
        if (t + 1 < end) next = read_inputs(c, t + 1);
        state.learn(in);
        float4 answer = state.recall(in.q) * scale;
        if (threadIdx.x % TEAM == 0) store(out.values + t * out.width + column, answer);
    }
    for_each_row(state.rows, threadIdx.x % TEAM, width,
                 [&](const float4 &row, uint32_t at) { store(stored + at, row); });
    sync_block();
    for (uint32_t t = first_token + threadIdx.x / WARP; t < end; t += blockDim.x / WARP)
        gate_answer(out, c, t, blockIdx.x);
}

} // namespace

void cuda_deltanet(const op_batch *batch, const deltanet_args *a) {
    const deltanet_layer *l = a->layer;
    activation out = a->out;
    deltanet_scratch at = deltanet_scratch_for(batch, l);
    deltanet_call c = {*l,
                       a->in,
                       batch->positions,
                       scratch_at<float>(batch, 0),
                       scratch_at<float2>(batch, at.rates_at),
                       at.channels,
                       batch->is_prefill ? batch->token_count : 1};
    uint32_t conv_blocks = DIVIDE_UP(at.channels / l->head_width * WARP, CONV_THREADS);
    launch(batch, "deltanet", convolve, {{batch->token_count, conv_blocks}, CONV_THREADS}, c);
    if (takes_fast_path(batch, FAST_DELTANET)) return apply_rule_in_chunks(batch, out, c);
    launch(batch, "deltanet", apply_delta_rule,
           {{l->value_head_count, batch->token_count / c.run_length}, l->head_width / QUAD * TEAM}, out, c);
}
