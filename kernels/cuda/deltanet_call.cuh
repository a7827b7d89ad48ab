/* What DeltaNet's two forms share: where their inputs lie, how a team holds the state, and the gated norm. */
#pragma once

#include "cuda/quad.cuh"

/* A team shares four columns of a head's state, and each member has four rows of every band. */
constexpr uint32_t STATE_TEAM = 8, BAND_ROWS = STATE_TEAM * QUAD, BANDS = MOST_STATE_WIDTH / BAND_ROWS;
static_assert(MOST_STATE_WIDTH <= WARP * QUAD, "a warp holds a head");

struct deltanet_call {
    deltanet_layer layer;
    deltanet_inputs in;
    batch_runs runs;
    float *mixed;  /* [tokens][channels] */
    float2 *rates; /* [tokens][value heads]: decay and beta */
    uint32_t channels;

    /* The convolution's input `lag` positions before a token, which is number `within` of its run. */
    DEVICE float4 input(size_t token, uint32_t within, token_position at, uint32_t lag, uint32_t channel) const {
        if (lag <= within) return load<float4>(in.qkv + (token - lag) * channels + channel);
        if (lag > at.position) return quad_of(0.0f);
        return load<float4>(deltanet_history(&layer, at.sequence, at.position - lag) + channel);
    }
};

/* Stores the last inputs of the run from token `first` to `end`, once the convolution's kernel has read the old ones.
 * The run's blocks share out the channels. */
DEVICE void advance_history(const deltanet_call &c, uint32_t first, uint32_t end, token_position start) {
    uint32_t stride = gridDim.x * blockDim.x * QUAD;
    for (uint32_t channel = (blockIdx.x * blockDim.x + threadIdx.x) * QUAD; channel < c.channels; channel += stride) {
        for (uint32_t t = end - least(end - first, deltanet_history_rows(&c.layer)); t < end; t++) {
            store(deltanet_history(&c.layer, start.sequence, start.position + t - first) + channel,
                  load<float4>(c.in.qkv + static_cast<size_t>(t) * c.channels + channel));
        }
    }
}

/* Calls `action` with each of a member's rows that the head has, and the row's offset in the head's state. */
template <typename Action>
DEVICE void for_each_row(float4 (&rows)[BANDS][QUAD], uint32_t member, uint32_t width, Action action) {
#pragma unroll
    for (uint32_t i = 0; i < BANDS * QUAD; i++) {
        uint32_t row = i / QUAD * BAND_ROWS + member * QUAD + i % QUAD;
        if (row < width) action(rows[i / QUAD][i % QUAD], row * width);
    }
}

DEVICE float4 add_rows(float4 sum, const float4 (&rows)[QUAD], float4 weights) {
    sum = quad_fma(weights.y, rows[1], quad_fma(weights.x, rows[0], sum));
    return quad_fma(weights.w, rows[3], quad_fma(weights.z, rows[2], sum));
}

/* The gated norm of one head's answer, in place. The whole warp makes the call. */
DEVICE void gate_answer(const activation &out, const deltanet_call &c, uint32_t token, uint32_t head) {
    const deltanet_layer &l = c.layer;
    uint32_t within = threadIdx.x % WARP * QUAD, column = head * l.head_width + within;
    size_t at = static_cast<size_t>(token) * out.width + column;
    float4 y = within < l.head_width ? load<float4>(out.values + at) : quad_of(0.0f);
    float factor = inverse_rms(team_sum<WARP>(quad_dot(y, y, 0.0f)), l.head_width, l.epsilon);
    if (within >= l.head_width) return;
    float4 gate = load<float4>(c.in.gate + at);
    y = y * factor * load<float4>(l.norm + within) * (l.has_sigmoid_gate ? quad_sigmoid(gate) : quad_silu(gate));
    store_activation(out, token, column, y);
}

/* All that follows the convolution, for a long ubatch. */
void apply_rule_in_chunks(const op_batch *batch, activation out, const deltanet_call &c);
