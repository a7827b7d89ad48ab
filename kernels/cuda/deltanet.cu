/* Gated DeltaNet, in two kernels.
 *
 * The convolution has a warp for each token and head, and writes to scratch, since its neighbours read the same input.
 * The delta rule has a block for each run and value head, and holds the head's state in registers through the run:
 * a team of eight owns four columns, and a lane four of every 32 rows. Decode is bound by reading and writing the state
 * once; prefill by the latency of each token, so the next token's inputs are in flight during this one's.
 * Long ubatches go to deltanet_chunks.cu after the convolution. */
#include "cuda/deltanet_call.cuh"

namespace {

constexpr uint32_t CONV_THREADS = 128, TEAM = STATE_TEAM;
constexpr uint32_t MOST_RULE_THREADS = MOST_STATE_WIDTH / QUAD * TEAM;

__global__ void __launch_bounds__(CONV_THREADS) convolve(uint32_t *halt, deltanet_call c) {
    const deltanet_layer &l = c.layer;
    uint32_t head = (blockIdx.y * CONV_THREADS + threadIdx.x) / WARP, column = threadIdx.x % WARP * QUAD;
    if (is_halted(halt) || head * l.head_width >= c.channels) return;
    size_t token = blockIdx.x, taps = l.conv_taps;
    uint32_t within = blockIdx.x - run_start(&c.runs, blockIdx.x);
    token_position position = c.runs.positions[token];

    uint32_t channel = head * l.head_width + column;
    float4 y = quad_of(0.0f);
#pragma unroll 4
    for (uint32_t n = 0; n < taps && column < l.head_width; n++) {
        const float *w = l.conv + channel * taps + n;
        y = y + float4{w[0], w[taps], w[2 * taps], w[3 * taps]} *
                    c.input(token, within, position, l.conv_taps - 1 - n, channel);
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

/* Calls `action` with each band that the head has, and the first of the thread's rows in it. */
template <typename Action> DEVICE void for_each_band(uint32_t width, Action action) {
#pragma unroll
    for (uint32_t band = 0; band < BANDS; band++) {
        uint32_t row = band * BAND_ROWS + threadIdx.x % TEAM * QUAD;
        if (row < width) action(band, row);
    }
}

DEVICE uint32_t team_column() {
    return threadIdx.x / TEAM * QUAD;
}

DEVICE rule_inputs read_inputs(const deltanet_call &c, size_t token) {
    size_t width = c.layer.head_width, key_heads = c.layer.key_head_count;
    const float *mixed = c.mixed + token * c.channels, *q = mixed + blockIdx.x % c.layer.key_head_count * width;
    rule_inputs in = {};
    for_each_band(c.layer.head_width, [&](uint32_t band, uint32_t row) {
        in.q[band] = load_constant<float4>(q + row);
        in.k[band] = load_constant<float4>(q + key_heads * width + row);
    });
    in.v = load_constant<float4>(mixed + (2 * key_heads + blockIdx.x) * width + team_column());
    in.rates = load_constant<float2>(c.rates + token * c.layer.value_head_count + blockIdx.x);
    return in;
}

/* Without the query, which an update does not need. */
DEVICE rule_inputs read_pending(const deltanet_layer &l, size_t sequence, uint32_t index) {
    pending_update update = find_pending(&l, sequence, blockIdx.x, index);
    rule_inputs in = {};
    for_each_band(l.head_width, [&](uint32_t band, uint32_t row) { in.k[band] = load<float4>(update.key + row); });
    in.v = load<float4>(update.value + team_column());
    in.rates = load<float2>(update.rates);
    return in;
}

/* Every team holds the whole key, and every member its team's values. */
DEVICE void keep_pending(const deltanet_layer &l, size_t sequence, uint32_t index, const rule_inputs &in) {
    pending_update update = find_pending(&l, sequence, blockIdx.x, index);
    if (threadIdx.x < TEAM) {
        for_each_band(l.head_width, [&](uint32_t band, uint32_t row) { store(update.key + row, in.k[band]); });
    }
    if (threadIdx.x % TEAM == 0) store(update.value + team_column(), in.v);
    if (threadIdx.x == 0) store(update.rates, in.rates);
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

DEVICE float *team_state(const deltanet_layer &l, size_t sequence) {
    return deltanet_state(&l, sequence, blockIdx.x) + team_column();
}

DEVICE void store_state(const deltanet_layer &l, size_t sequence, state_share &state) {
    float *stored = team_state(l, sequence);
    for_each_row(state.rows, threadIdx.x % TEAM, l.head_width,
                 [&](const float4 &row, uint32_t at) { store(stored + at, row); });
}

/* Applies the committed updates to a state that was just loaded, and records that the stored one will have taken
 * `learnt` tokens. Afterwards the block may overwrite the pending updates. */
DEVICE void catch_up(const deltanet_layer &l, token_position start, uint32_t learnt, state_share &state) {
    if (!l.spare_tokens) return;
    uint32_t count = committed_count(&l, start, blockIdx.x);
#pragma unroll 1
    for (uint32_t i = 0; i < count; i++) state.learn(read_pending(l, start.sequence, i));
    sync_block();
    if (threadIdx.x == 0) *learnt_count(&l, start.sequence, blockIdx.x) = learnt;
}

DEVICE state_share load_state(const deltanet_layer &l, token_position start) {
    state_share state = {};
    const float *stored = team_state(l, start.sequence);
    if (start.position) {
        for_each_row(state.rows, threadIdx.x % TEAM, l.head_width,
                     [&](float4 &row, uint32_t at) { row = load<float4>(stored + at); });
    }
    return state;
}

/* The grid is value heads by tokens, and only the blocks of a run's first token work. */
__global__ void __launch_bounds__(MOST_RULE_THREADS) apply_delta_rule(uint32_t *halt, activation out, deltanet_call c) {
    uint32_t first = blockIdx.y;
    if (is_halted(halt) || run_start(&c.runs, first) != first) return;
    const deltanet_layer &l = c.layer;
    token_position start = c.runs.positions[first];
    uint32_t end = run_end(&c.runs, first), last_stored = c.runs.awaits_commit ? first : end - 1;

    state_share state = load_state(l, start);
    rule_inputs next = read_inputs(c, first);
    advance_history(c, first, end, start);
    catch_up(l, start, start.position + last_stored - first + 1, state);

    float scale = 1.0f / sqrtf(static_cast<float>(l.head_width));
    uint32_t column = blockIdx.x * l.head_width + team_column();
    for (uint32_t t = first; t < end; t++) {
        rule_inputs in = next;
        if (t + 1 < end) next = read_inputs(c, t + 1);
        state.learn(in);
        float4 answer = state.recall(in.q) * scale;
        if (threadIdx.x % TEAM == 0) store(out.values + static_cast<size_t>(t) * out.width + column, answer);
        if (t == last_stored) store_state(l, start.sequence, state);
        if (t > last_stored) keep_pending(l, start.sequence, t - last_stored - 1, in);
    }
    sync_block();
    for (uint32_t t = first + threadIdx.x / WARP; t < end; t += blockDim.x / WARP) gate_answer(out, c, t, blockIdx.x);
}

/* Before a long ubatch, whose kernels know nothing of pending updates. The grid is value heads. */
__global__ void __launch_bounds__(MOST_RULE_THREADS) apply_committed(uint32_t *halt, deltanet_call c) {
    if (is_halted(halt)) return;
    token_position start = c.runs.positions[0];
    state_share state = load_state(c.layer, start);
    catch_up(c.layer, start, start.position + c.runs.token_count, state);
    store_state(c.layer, start.sequence, state);
}

} // namespace

void cuda_deltanet(const op_batch *batch, const deltanet_args *a) {
    const deltanet_layer *l = a->layer;
    deltanet_scratch at = deltanet_scratch_for(batch, l);
    deltanet_call c = {.layer = *l,
                       .in = a->in,
                       .runs = runs_of(batch),
                       .mixed = scratch_at<float>(batch, 0),
                       .rates = scratch_at<float2>(batch, at.rates_at),
                       .channels = at.channels};
    uint32_t conv_blocks = DIVIDE_UP(at.channels / l->head_width * WARP, CONV_THREADS);
    launch(batch, "deltanet", convolve, {{batch->token_count, conv_blocks}, CONV_THREADS}, c);

    uint32_t rule_threads = l->head_width / QUAD * TEAM;
    if (takes_fast_path(batch, FAST_DELTANET)) {
        if (l->spare_tokens) launch(batch, "deltanet", apply_committed, {l->value_head_count, rule_threads}, c);
        apply_rule_in_chunks(batch, a->out, c);
    } else {
        launch(batch, "deltanet", apply_delta_rule, {{l->value_head_count, most_runs(batch)}, rule_threads}, a->out, c);
    }
}
