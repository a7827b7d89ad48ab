/* What DeltaNet's two forms share: where their inputs lie, how a team holds the state, and the gated norm. */
#pragma once

#include "cuda/quad.cuh"

/* A team shares four columns of a head's state, and each member has four rows of every band. */
constexpr uint32_t STATE_TEAM = 8, BAND_ROWS = STATE_TEAM * QUAD, BANDS = MOST_STATE_WIDTH / BAND_ROWS;
static_assert(MOST_STATE_WIDTH <= WARP * QUAD, "a warp holds a head");

struct deltanet_call {
    deltanet_layer layer;
    deltanet_inputs in;
    const token_position *positions;
    float *mixed;  /* [tokens][channels] */
    float2 *rates; /* [tokens][value heads]: decay and beta */
    uint32_t channels, run_length;

    DEVICE float *history(size_t sequence) const {
        return layer.history + sequence * (layer.conv_taps - 1) * channels;
    }

    DEVICE float *state(size_t sequence, uint32_t head) const {
        return layer.state + (sequence * layer.value_head_count + head) * layer.head_width * layer.head_width;
    }

    /* Row `index` of the history followed by the run's tokens. */
    DEVICE float4 input(size_t first_token, token_position first, size_t index, uint32_t channel) const {
        uint32_t kept = layer.conv_taps - 1;
        if (index >= kept) return load<float4>(in.qkv + (first_token + index - kept) * channels + channel);
        return first.position ? load<float4>(history(first.sequence) + index * channels + channel) : quad_of(0.0f);
    }
};

/* The run's blocks share out the channels. Rows move towards the start, so none is overwritten before it is read. */
DEVICE void advance_history(const deltanet_call &c, size_t first_token, token_position first) {
    uint32_t stride = gridDim.x * blockDim.x * QUAD;
    for (uint32_t channel = (blockIdx.x * blockDim.x + threadIdx.x) * QUAD; channel < c.channels; channel += stride) {
        for (size_t n = 0; n + 1 < c.layer.conv_taps; n++) {
            store(c.history(first.sequence) + n * c.channels + channel,
                  c.input(first_token, first, c.run_length + n, channel));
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

/* All that follows the convolution, for a prompt ubatch. */
void apply_rule_in_chunks(const op_batch *batch, activation out, const deltanet_call &c);
