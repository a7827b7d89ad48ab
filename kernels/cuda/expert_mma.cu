/* The jobs of expert_ffn.cu on tensor cores, for quantised weights. One kernel serves both launches.
 *
 * A block owns 32 rows of a matrix and a job's 16 tokens, and goes a tile of 256 columns at a time, with the next tile
 * in flight. A warp owns four of a tile's units. Its lanes decode a row each into shared memory, and then one mma gives
 * a unit's exact dot products for 16 rows by 8 tokens.
 * A lane keeps a partial sum for each of its warp's units, so the floats are added in the order of arith.h: any other
 * order makes a hit differ from a miss. Those steps, and not the tensor cores, bound the arithmetic. */
#include "cuda/formats.cuh"
#include "cuda/watchdog.h"

namespace {

constexpr uint32_t ROWS = STEP_ELEMENTS, TOKENS = MOST_JOB_ROWS, WARP_UNITS = 4, WARPS = LANES / WARP_UNITS;
constexpr uint32_t THREADS = WARPS * WARP, RESIDENT_BLOCKS = 3, CHUNK_BYTES = sizeof(uint4);
constexpr uint32_t ROW_CHUNKS = DIVIDE_UP(quantised_formats::MOST_TILE_BYTES + CHUNK_BYTES - 1, CHUNK_BYTES);
constexpr uint32_t TOKEN_CHUNKS = sizeof(packed_tile) / CHUNK_BYTES;
/* The threads that fetch one row, and one token. */
constexpr uint32_t ROW_TEAM = THREADS / ROWS, TOKEN_TEAM = THREADS / TOKENS;
static_assert(ROWS == WARP && TOKEN_TEAM == STEP_TEAM, "a lane decodes a row, and a team packs a token");
static_assert(TOKEN_CHUNKS % TOKEN_TEAM == 0, "a team fetches a token in whole rounds");

/* A lane's results are for the rows lane / 4 + 8r, and the tokens lane % 4 * 2 + t % 2 + t / 2 * 8. */
constexpr uint32_t LANE_ROWS = 4, LANE_TOKENS = 4;
using lane_sums = float[LANE_TOKENS][LANE_ROWS];

DEVICE uint32_t lane_token(uint32_t t) {
    return threadIdx.x % 4 * 2 + t % 2 + t / 2 * 8;
}

/* One unit of every row. Scales and minimums are [row % 8][row / 8], so that a lane's are one load. */
struct decoded_unit {
    uint4 q[ROWS];
    float scales[8][LANE_ROWS], minimums[8][LANE_ROWS];
};

/* Odd numbers of chunks spread the rows over the banks. */
struct block_memory {
    uint4 rows[ROWS][ROW_CHUNKS | 1], tokens[TOKENS][TOKEN_CHUNKS | 1];
    /* These save registers: each thread's row of the input, and its gate while up is summed. */
    uint32_t sources[THREADS];
    float4 gates[THREADS];
    union {
        decoded_unit units[LANES];
        float folded[WARPS][TOKENS][ROWS + QUAD];
    };
};

struct weight_part {
    uint64_t offset;
    uint32_t format, row_bytes, tile_bytes;
};

/* Gate and up, or down alone. */
struct projection {
    weight_part first, second;
    uint64_t first_scale, first_bias, second_scale, second_bias; /* as in expert_layout.vector_offsets */
    activation in;
    bool is_down;
};

/* A thread's share of a tile, on its way from global to shared memory. */
struct tile_share {
    uint4 weights[DIVIDE_UP(ROW_CHUNKS, ROW_TEAM)] = {}, inputs[TOKEN_CHUNKS / TOKEN_TEAM];

    DEVICE void fetch(const uint8_t *row, const weight_part &part, const activation &in, uint32_t tile) {
        uint32_t done = tile * part.tile_bytes, skew = reinterpret_cast<uintptr_t>(row + done) % CHUNK_BYTES;
        uint32_t end = skew + least(part.row_bytes - done, part.tile_bytes);
#pragma unroll
        for (uint32_t i = 0; i < COUNT_OF(weights); i++) {
            uint32_t at = (i * ROW_TEAM + threadIdx.x % ROW_TEAM) * CHUNK_BYTES;
            if (at < end) weights[i] = load_constant<uint4>(row + done - skew + at);
        }
        /* Not as constants, or the first tile would wait in registers from gate to up, and spill. */
        const packed_tile *token = packed_row(in, shared_memory<block_memory>().sources[threadIdx.x]);
        const uint4 *chunks = reinterpret_cast<const uint4 *>(token + tile) + threadIdx.x % TOKEN_TEAM;
#pragma unroll
        for (size_t i = 0; i < COUNT_OF(inputs); i++) inputs[i] = load<uint4>(chunks + i * TOKEN_TEAM);
    }

    DEVICE void put(block_memory &memory, const weight_part &part) const {
#pragma unroll
        for (uint32_t i = 0; i < COUNT_OF(weights); i++) {
            uint32_t chunk = i * ROW_TEAM + threadIdx.x % ROW_TEAM;
            if (chunk * CHUNK_BYTES < part.tile_bytes + CHUNK_BYTES - 1) {
                store(&memory.rows[threadIdx.x / ROW_TEAM][chunk], weights[i]);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < COUNT_OF(inputs); i++) {
            store(&memory.tokens[threadIdx.x / TOKEN_TEAM][i * TOKEN_TEAM + threadIdx.x % TOKEN_TEAM], inputs[i]);
        }
    }
};

/* Decodes the warp's first `count` units of the lane's row. Returns whether the format has minimums. */
template <typename Formats, uint32_t UNROLLED>
DEVICE bool decode_units(decoded_unit *out, const uint8_t *row, uint32_t format, uint32_t count) {
    uint32_t lane = threadIdx.x % WARP, first = threadIdx.x / WARP % WARPS * WARP_UNITS;
    bool has_minimum = false;
    Formats::choose(format, [&](auto f) {
        using Format = decltype(f);
        has_minimum = Format::HAS_MINIMUM;
        /* Units that are decoded before any is stored share their loads. */
#pragma unroll 1
        for (uint32_t start = first; start < first + count; start += UNROLLED) {
            weight_unit units[UNROLLED];
#pragma unroll
            for (uint32_t u = 0; u < UNROLLED; u++) units[u] = unit_of<Format>(row, start / UNROLLED * UNROLLED + u);
#pragma unroll
            for (uint32_t u = 0; u < UNROLLED; u++) {
                store(&out[start + u].q[lane], units[u].q);
                out[start + u].scales[lane % 8][lane / 8] = units[u].scale;
                if (Format::HAS_MINIMUM) out[start + u].minimums[lane % 8][lane / 8] = units[u].minimum;
            }
        }
    });
    return has_minimum;
}

/* Adds a unit to the sums of tokens `t` and `t + 1`. The integer sums start at the bits of 1.5 * 2^23, so that a
 * subtraction turns them into floats exactly, where a conversion would take the card's slow pipe. */
DEVICE void add_unit(lane_sums &sums, uint32_t t, uint4 weights, uint32_t inputs, float4 scale, const float2 *steps) {
    constexpr int BIAS_BITS = 0x4b400000;
    const float scales[] = {scale.x, scale.y, scale.z, scale.w};
#pragma unroll
    for (uint32_t r = 0; r < LANE_ROWS; r += 2) {
        int dots[4] = {BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS};
        multiply_bytes(dots, r ? uint2{weights.z, weights.w} : uint2{weights.x, weights.y}, inputs);
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            float dot = float_from_bits(dots[i]) - float_from_bits(BIAS_BITS);
            float &sum = sums[t + i % 2][r + i / 2];
            sum = fmaf(scales[r + i / 2] * steps[i % 2].x, dot, sum);
        }
    }
}

DEVICE void subtract_minimums(lane_sums &sums, uint32_t t, float4 minimum, const float2 *steps) {
    const float minimums[] = {minimum.x, minimum.y, minimum.z, minimum.w};
#pragma unroll
    for (uint32_t i = 0; i < 2 * LANE_ROWS; i++) {
        float &sum = sums[t + i % 2][i / 2];
        sum = fmaf(-minimums[i / 2], steps[i % 2].y, sum);
    }
}

/* Adds the warp's first `count` units, for eight tokens at a time. */
DEVICE void add_tile(lane_sums (&sums)[WARP_UNITS], const block_memory &memory, uint32_t count, uint32_t token_count,
                     bool has_minimum) {
    uint32_t warp = threadIdx.x / WARP % WARPS, lane = threadIdx.x % WARP;
#pragma unroll
    for (uint32_t pair = 0; pair < WARP_UNITS; pair += 2) {
        if (pair >= count) break;
        uint4 inputs =
            load_fragments(&memory.tokens[lane % TOKENS][unit_lane(warp * WARP_UNITS + pair + lane / TOKENS)]);
        const uint32_t words[2][2] = {{inputs.x, inputs.y}, {inputs.z, inputs.w}};
        const decoded_unit *units = &memory.units[warp * WARP_UNITS + pair];
        const uint4 weights[] = {load_fragments(&units[0].q[lane]), load_fragments(&units[1].q[lane])};
#pragma unroll
        for (uint32_t t = 0; t < LANE_TOKENS; t += 2) {
            if (t && token_count <= TOKENS / 2) break;
            float2 steps[2][2];
#pragma unroll
            for (uint32_t u = 0; u < 2; u++) {
#pragma unroll
                for (uint32_t i = 0; i < 2; i++) {
                    const auto *token = reinterpret_cast<const packed_tile *>(memory.tokens[lane_token(t + i)]);
                    steps[u][i] = load<float2>(&token->steps[unit_lane(warp * WARP_UNITS + pair + u)]);
                }
                add_unit(sums[pair + u], t, weights[u], words[u][t / 2], load<float4>(units[u].scales[lane / 4]),
                         steps[u]);
            }
            if (!has_minimum) continue;
#pragma unroll
            for (uint32_t u = 0; u < 2; u++) {
                subtract_minimums(sums[pair + u], t, load<float4>(units[u].minimums[lane / 4]), steps[u]);
            }
        }
    }
}

/* Unit u of warp w is partial sum 4u + w, so the first two folds are within a lane, and the last two across warps. */
DEVICE float4 fold(const lane_sums (&sums)[WARP_UNITS], block_memory &memory) {
    sync_block();
#pragma unroll
    for (uint32_t i = 0; i < LANE_TOKENS * LANE_ROWS; i++) {
        uint32_t t = i / LANE_ROWS, r = i % LANE_ROWS;
        memory.folded[threadIdx.x / WARP][lane_token(t)][threadIdx.x % WARP / 4 + 8 * r] =
            (sums[0][t][r] + sums[2][t][r]) + (sums[1][t][r] + sums[3][t][r]);
    }
    sync_block();
    auto of_warp = [&](uint32_t warp) {
        return load<float4>(&memory.folded[warp][threadIdx.x / TOKEN_TEAM][threadIdx.x % TOKEN_TEAM * QUAD]);
    };
    return (of_warp(0) + of_warp(2)) + (of_warp(1) + of_warp(3));
}

/* Four of the block's rows times the token of the thread's team. */
DEVICE float4 project(const expert_job &job, const weight_part &part, const activation &in) {
    auto &memory = shared_memory<block_memory>();
    const uint8_t *first = job.weights + part.offset + static_cast<size_t>(blockIdx.x) * ROWS * part.row_bytes;
    const uint8_t *fetched_row = first + static_cast<size_t>(threadIdx.x / ROW_TEAM * part.row_bytes);
    uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, unit_count = in.width / UNIT_ELEMENTS;
    uint32_t decoded_row = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(first)) + lane * part.row_bytes;

    lane_sums sums[WARP_UNITS] = {};
    tile_share share;
    share.fetch(fetched_row, part, in, 0);
    for (uint32_t tile = 0; tile * LANES < unit_count; tile++) {
        if (tile) sync_block();
        share.put(memory, part);
        if ((tile + 1) * LANES < unit_count) share.fetch(fetched_row, part, in, tile + 1);
        sync_block();
        uint32_t first_unit = tile * LANES + warp * WARP_UNITS;
        if (first_unit >= unit_count) continue;

        uint32_t count = least(unit_count - first_unit, WARP_UNITS);
        const uint8_t *row =
            reinterpret_cast<const uint8_t *>(memory.rows[lane]) + (decoded_row + tile * part.tile_bytes) % CHUNK_BYTES;
        bool has_minimum = decode_units<common_formats, 2>(memory.units, row, part.format, count);
        has_minimum |= decode_units<other_formats, 1>(memory.units, row, part.format, count);
        sync_warp();
        add_tile(sums, memory, count, job.row_count, has_minimum);
    }
    return fold(sums, memory);
}

/* The grid is bands of rows by jobs. Tokens past the job's repeat its last. */
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    project_job(uint32_t *halt, expert_ffn_args a, projection p, uint32_t first_job) {
    if (!HAS_TENSOR_CORES || is_halted(halt) | (first_job + blockIdx.y >= *a.job_count)) return;
    expert_job job = a.jobs[blockIdx.y];
    uint32_t t = threadIdx.x / TOKEN_TEAM, row = job.first_row + least(t, job.row_count - 1);
    auto &memory = shared_memory<block_memory>();
    memory.sources[threadIdx.x] = p.is_down ? row : a.row_tokens[row];

    float4 &gate = memory.gates[threadIdx.x];
    float4 y = {};
    weight_part part = p.first; /* choosing between arguments by a variable would copy them to local memory */
#pragma unroll 1
    for (uint32_t i = 0; i < (p.is_down ? 1 : 2); i++) {
        gate = y;
        y = project(job, part, p.in);
        part = p.second;
    }
    job = a.jobs[blockIdx.y]; /* again, which spares a register until here */
    if (t >= job.row_count) return;
    row = job.first_row + t;
    uint32_t column = blockIdx.x * ROWS + threadIdx.x % TOKEN_TEAM * QUAD;
    if (p.is_down) {
        y = finish_expert_sums(y, job.weights, p.first_scale, p.first_bias, column);
        store(a.rows + static_cast<size_t>(row) * gridDim.x * ROWS + column, y);
    } else {
        float4 finished_gate = finish_expert_sums(gate, job.weights, p.first_scale, p.first_bias, column);
        float4 up = finish_expert_sums(y, job.weights, p.second_scale, p.second_bias, column);
        store_activation(a.inner, row, column, quad_gated(a.act, finished_gate, up));
    }
}

/* False for float weights, which this kernel does not take. */
bool describe_part(weight_part *out, const expert_layout &layout, uint32_t part) {
    uint32_t format = layout.formats[part], columns = part == EXPERT_DOWN ? layout.ffn_width : layout.width;
    *out = {.offset = layout.offsets[part],
            .format = format,
            .row_bytes = static_cast<uint32_t>(block_format_bytes(format, columns)),
            .tile_bytes = static_cast<uint32_t>(block_format_bytes(format, TILE_ELEMENTS))};
    return block_format_find(format)->block_elements > 1;
}

} // namespace

bool cuda_project_on_tensor_cores(const op_batch *batch, const expert_ffn_args *a, bool is_down) {
    const expert_layout &layout = *a->layout;
    projection p = {};
    p.first_scale = is_down ? 0 : layout.vector_offsets[GATE_SCALE];
    p.first_bias = layout.vector_offsets[is_down ? DOWN_BIAS : GATE_BIAS];
    p.second_scale = layout.vector_offsets[UP_SCALE];
    p.second_bias = layout.vector_offsets[UP_BIAS];
    p.in = is_down ? a->inner : a->in;
    p.is_down = is_down;
    if (!describe_part(&p.first, layout, is_down ? EXPERT_DOWN : EXPERT_GATE)) return false;
    if (!is_down && !describe_part(&p.second, layout, EXPERT_UP)) return false;
    uint32_t job_blocks = (is_down ? layout.width : layout.ffn_width) / ROWS, matrices = is_down ? 1 : 2;
    for_each_launch_of_jobs(
        batch, *a, job_blocks, matrices, TENSOR_RATE, [&](const expert_ffn_args &part, uint32_t first_job) {
            launch(batch, "expert_ffn", project_job, {{job_blocks, part.most_jobs}, THREADS, sizeof(block_memory)},
                   part, p, first_job);
        });
    return true;
}
