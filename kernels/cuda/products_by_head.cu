/* A matrix for each head, in the order of arith.h.
 *
 * A block brings 32 rows of one head into shared memory in one trip, and takes them through its tokens, 16 at a time.
 * It packs their inputs itself. A lane owns a row, and a warp four tokens. Float weights are read where they lie.
 * A step is bound by latency, and a ubatch by dp4a. */
#include "cuda/formats.cuh"

namespace {

constexpr uint32_t ROWS = WARP, WARPS = 4, THREADS = WARPS * WARP, WARP_TOKENS = 4, ROUND_TOKENS = WARPS * WARP_TOKENS;
constexpr uint32_t BLOCK_TOKENS = 256, MOST_TILES = MOST_HEAD_WIDTH / TILE_ELEMENTS;

struct block_memory {
    uint4 inputs[ROUND_TOKENS * MOST_TILES * PACKED_TILE_BYTES / sizeof(uint4)];
    float results[ROUND_TOKENS][ROWS];
    uint4 rows[ROWS * MOST_TILES * quantised_formats::MOST_TILE_BYTES / sizeof(uint4) + 2];
};

struct heads_call {
    multiply_heads_args a;
    uint32_t token_count, row_bytes, head_rows;

    DEVICE const float *input(size_t token) const {
        return a.in + (token * a.head_count + blockIdx.x * ROWS / head_rows) * a.in_stride;
    }
};

DEVICE int dot_unit(uint4 a, uint4 b, int sum) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, sum))));
}

DEVICE float dot_floats(const heads_call &c, const uint8_t *row, const float *x) {
    float4 sums[4] = {};
#pragma unroll 1
    for (uint32_t unit = 0; unit < c.a.weights.columns / UNIT_ELEMENTS; unit++, x += UNIT_ELEMENTS) {
        float4 weights[4] = {};
        float_formats::choose(c.a.weights.format, [&](auto f) { expand_unit<decltype(f)>(weights, row, unit); });
#pragma unroll
        for (size_t i = 0; i < 4; i++) {
            float4 w = weights[i], in = load<float4>(x + i * QUAD), &s = sums[i];
            s = {fmaf(w.x, in.x, s.x), fmaf(w.y, in.y, s.y), fmaf(w.z, in.z, s.z), fmaf(w.w, in.w, s.w)};
        }
    }
    float4 four = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    return (four.x + four.z) + (four.y + four.w);
}

/* The sums of a row with the `count` packed tokens from `first`. A minimum of 0 changes no bit. */
DEVICE void dot_quantised(float (&results)[WARP_TOKENS], uint32_t format, const uint8_t *row, const activation &in,
                          uint32_t first, uint32_t count) {
    constexpr uint32_t TILE_UNITS = TILE_ELEMENTS / UNIT_ELEMENTS;
    float sums[WARP_TOKENS] = {};
    int dots[WARP_TOKENS] = {};
    uint32_t units = in.width / UNIT_ELEMENTS;
    bool has_unit_groups = HAS_UNIT_GROUPS(format);
#pragma unroll 1
    for (uint32_t unit = 0; unit < units; unit++) {
        weight_unit w = {};
        quantised_formats::choose(format, [&](auto f) { w = unit_of<decltype(f)>(row, unit); });
#pragma unroll
        for (uint32_t t = 0; t < WARP_TOKENS; t++) {
            if (t >= count) break;
            const packed_tile &tile = packed_row(in, first + t)[unit / TILE_UNITS];
            uint4 x = tile.q[unit % TILE_UNITS];
            dots[t] = dot_unit(w.q, x, dots[t]);
            if (!has_unit_groups && unit % 2 == 0) continue;
            float2 step = tile.steps[unit % TILE_UNITS / 2];
            if (has_unit_groups) {
                step.y = step.x * static_cast<float>(dot_unit({EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE}, x, 0));
            }
            sums[t] = fmaf(-w.minimum, step.y, fmaf(w.scale * static_cast<float>(dots[t]), step.x, sums[t]));
            dots[t] = 0;
            if ((unit + 1) % TILE_UNITS && unit + 1 < units) continue;
            results[t] += sums[t];
            sums[t] = 0;
        }
    }
}

/* blockIdx.x is the rows, and blockIdx.y the tokens. */
__global__ void __launch_bounds__(THREADS, 3) multiply_by_head(uint32_t *halt, heads_call c) {
    if (is_halted(halt)) return;
    auto &memory = shared_memory<block_memory>();
    const matrix &m = c.a.weights;
    bool is_float = is_float_format(m.format);
    const uint8_t *rows = m.data + static_cast<size_t>(blockIdx.x) * ROWS * c.row_bytes;
    uint32_t skew = reinterpret_cast<uintptr_t>(rows) % sizeof(uint4), row_at = threadIdx.x % WARP * c.row_bytes;
    for (size_t i = threadIdx.x; !is_float && i * sizeof(uint4) < skew + ROWS * c.row_bytes; i += THREADS) {
        start_copy(memory.rows + i, rows - skew + i * sizeof(uint4));
    }

    activation in = {.values = nullptr, .packed = memory.inputs, .width = m.columns};
    uint32_t end = least((blockIdx.y + 1) * BLOCK_TOKENS, c.token_count), own = threadIdx.x / WARP * WARP_TOKENS;
#pragma unroll 1
    for (uint32_t first = blockIdx.y * BLOCK_TOKENS; first < end; first += ROUND_TOKENS) {
        uint32_t count = least(end - first, ROUND_TOKENS);
#pragma unroll 1
        for (uint32_t i = threadIdx.x * QUAD; !is_float && i < count * m.columns; i += THREADS * QUAD) {
            uint32_t t = i / m.columns, column = i % m.columns;
            store_packed(in, t, column, load<float4>(c.input(first + t) + column));
        }
        finish_copies();
        sync_block();

        if (is_float) {
#pragma unroll 1
            for (uint32_t t = threadIdx.x / WARP; t < count; t += WARPS) {
                memory.results[t][threadIdx.x % WARP] = dot_floats(c, rows + row_at, c.input(first + t));
            }
        } else if (own < count) {
            float results[WARP_TOKENS] = {};
            const uint8_t *row = reinterpret_cast<const uint8_t *>(memory.rows) + skew + row_at;
            dot_quantised(results, m.format, row, in, own, count - own);
#pragma unroll
            for (uint32_t t = 0; t < WARP_TOKENS; t++) memory.results[own + t][threadIdx.x % WARP] = results[t];
        }
        sync_block();

        uint32_t t = threadIdx.x / STEP_TEAM, within = threadIdx.x % STEP_TEAM * QUAD;
        if (t >= count) continue;
        float4 y = load<float4>(&memory.results[t][within]);
        uint32_t column = blockIdx.x * ROWS + within;
        store(c.a.out.values + static_cast<size_t>(first + t) * c.a.out.width + column, y);
        if (c.a.out.packed) store_packed(c.a.out, first + t, column, y);
    }
}

} // namespace

void cuda_multiply_heads(const op_batch *batch, const multiply_heads_args *a) {
    const matrix &m = a->weights;
    heads_call c = {.a = *a,
                    .token_count = batch->token_count,
                    .row_bytes = static_cast<uint32_t>(block_format_bytes(m.format, m.columns)),
                    .head_rows = m.rows / a->head_count};
    launch_shape shape = {{m.rows / ROWS, DIVIDE_UP(batch->token_count, BLOCK_TOKENS)}, THREADS, sizeof(block_memory)};
    launch(batch, "multiply_heads", multiply_by_head, shape, c);
}
