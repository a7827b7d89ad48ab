/* Decode's splits on tensor cores, for a cache of halves. Bound by VRAM bandwidth.
 *
 * An mma has 16 rows and a block 8 queries, so each query and weight goes in as two halves: its nearest, and what that
 * leaves out. The result is as good as f32's. A sum may take its terms in any order that both operands agree on, so
 * keys and values go from global memory straight into fragments, 16 bytes a lane.
 * A warp scores 32 of the keys, and then adds up 64 columns of all the values. */
#include "cuda/attention_split.cuh"

namespace {

constexpr uint32_t THREADS = SPLIT_KEYS, WARPS = THREADS / WARP, ROWS = 8, RESIDENT_BLOCKS = 3;
constexpr uint32_t CHUNK_HALVES = 8, KEY_COLUMNS = 4 * CHUNK_HALVES, VALUE_COLUMNS = 8 * CHUNK_HALVES, GROUP_KEYS = 16;
/* A lane has BATCH times four loads in flight. */
constexpr uint32_t BATCH = 4;
using chunk_batch = uint4[BATCH][4];
/* Keeps the second half out of the subnormals. */
constexpr float REST_SCALE = 2048.0f;

struct block_memory {
    uint32_t cache_rows[SPLIT_KEYS];
    float peaks[ROWS][WARPS], totals[ROWS][WARPS];
    uint4 weights[SPLIT_KEYS / GROUP_KEYS][WARP];
    uint4 queries[MOST_HEAD_WIDTH / 16][WARP]; /* last, and only as many as the width takes */
};

DEVICE uint32_t lane_row() {
    return threadIdx.x % WARP / 4;
}

DEVICE uint4 two_part_fragment(float4 x) {
    uint2 nearest = narrow(x);
    uint2 rest = narrow(quad_fma(-1.0f, f16::widen_quad(nearest.x, nearest.y), x) * REST_SCALE);
    return {nearest.x, rest.x, nearest.y, rest.y};
}

DEVICE float whole_sum(const float (&sums)[4], uint32_t column) {
    return fmaf(sums[2 + column], 1.0f / REST_SCALE, sums[column]);
}

/* Rows past the range repeat its last query. */
DEVICE void load_queries(block_memory &memory, const attention_call &c, query_range queries) {
    const float *query = c.query(blockIdx.z, queries.head(c, least(lane_row(), queries.count - 1)));
#pragma unroll 4
    for (uint32_t i = threadIdx.x / WARP; i < c.layer.head_width / 16; i += WARPS) {
        uint32_t column = i / 2 * KEY_COLUMNS + threadIdx.x % 4 * CHUNK_HALVES + i % 2 * QUAD;
        memory.queries[i][threadIdx.x % WARP] = two_part_fragment(load<float4>(query + column));
    }
}

struct warp_keys {
    const uint4 *rows[4]; /* the lane's key in each group of 8 */
    uint32_t step_count;

    DEVICE warp_keys(const attention_layer &l, const key_split &split) : step_count(l.head_width / KEY_COLUMNS) {
        cached_head<f16> keys(l.kv.keys, l, split.where.sequence, split.queries.kv_head);
#pragma unroll
        for (uint32_t n = 0; n < 4; n++) {
            uint32_t key = threadIdx.x / WARP * WARP + 8 * n + lane_row();
            rows[n] = reinterpret_cast<const uint4 *>(keys.row(split.cache_row(l, key))) + threadIdx.x % 4;
        }
    }

    DEVICE void fetch(chunk_batch &chunks, uint32_t first_step) const {
#pragma unroll
        for (uint32_t i = 0; i < BATCH * 4; i++) {
            size_t step = least(first_step + i % BATCH, step_count - 1);
            chunks[i % BATCH][i / BATCH] = load_once<uint4>(rows[i / BATCH] + 4 * step);
        }
    }

    /* The first batch has been fetched. */
    DEVICE void score(float (&sums)[4][4], chunk_batch &chunks, const block_memory &memory) const {
        for (uint32_t first = 0; first < step_count; first += BATCH) {
            if (first) fetch(chunks, first);
#pragma unroll
            for (uint32_t i = 0; i < BATCH; i++) {
                if (first + i >= step_count) break;
                const auto *queries = &memory.queries[2 * static_cast<size_t>(first + i)];
                uint4 low = queries[0][threadIdx.x % WARP], high = queries[1][threadIdx.x % WARP];
#pragma unroll
                for (uint32_t n = 0; n < 4; n++) {
                    multiply_halves(sums[n], low, {chunks[i][n].x, chunks[i][n].y});
                    multiply_halves(sums[n], high, {chunks[i][n].z, chunks[i][n].w});
                }
            }
        }
    }
};

/* Leaves the weights in `memory`, and returns the peak and total of the lane's query. */
DEVICE float2 weigh(block_memory &memory, const float (&sums)[4][4], float scale, uint32_t count) {
    uint32_t warp = threadIdx.x / WARP, first = warp * WARP + threadIdx.x % 4 * 2;
    float scores[8], peak = -INFINITY, total = 0;
#pragma unroll
    for (uint32_t i = 0; i < 8; i++) {
        scores[i] = first + i / 2 * 8 + i % 2 < count ? whole_sum(sums[i / 2], i % 2) * scale : -INFINITY;
        peak = fmaxf(peak, scores[i]);
    }
    peak = team_max<WARP, 4>(peak);
    if (threadIdx.x % 4 == 0) memory.peaks[lane_row()][warp] = peak;
    sync_block();
    peak = team_max<WARP, WARPS>(memory.peaks[lane_row()][threadIdx.x % WARPS]);
#pragma unroll
    for (float &score : scores) {
        score = expf(score - peak);
        total += score;
    }
#pragma unroll
    for (uint32_t i = 0; i < 8; i += QUAD) {
        memory.weights[2 * warp + i / QUAD][threadIdx.x % WARP] =
            two_part_fragment({scores[i], scores[i + 1], scores[i + 2], scores[i + 3]});
    }
    total = team_sum<WARP, 4>(total);
    if (threadIdx.x % 4 == 0) memory.totals[lane_row()][warp] = total;
    sync_block();
    return {peak, team_sum<WARP, WARPS>(memory.totals[lane_row()][threadIdx.x % WARPS])};
}

/* Mma n takes column n of each lane's chunk, which leaves a lane with 16 consecutive columns of its query's sum. */
struct warp_values {
    cached_head<f16> head;
    const block_memory &memory;
    uint32_t width;

    DEVICE void fetch(chunk_batch &chunks, uint32_t first_column, uint32_t first_key) const {
        uint32_t at = bytes_of<f16>(least(first_column + lane_row() * CHUNK_HALVES, width - CHUNK_HALVES));
#pragma unroll
        for (uint32_t i = 0; i < BATCH * 4; i++) {
            uint32_t key = first_key + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
            chunks[i / 4][i % 4] = load_once<uint4>(head.row(memory.cache_rows[key]) + at);
        }
    }

    DEVICE void add(float (&sums)[CHUNK_HALVES][4], const chunk_batch &chunks, uint32_t first_key) const {
#pragma unroll
        for (uint32_t i = 0; i < BATCH; i++) {
            uint4 weights = memory.weights[first_key / GROUP_KEYS + i][threadIdx.x % WARP];
#pragma unroll
            for (uint32_t n = 0; n < CHUNK_HALVES; n++) {
                auto word = [=](uint4 c) { return n < 2 ? c.x : n < 4 ? c.y : n < 6 ? c.z : c.w; };
                auto pair = [=](uint4 a, uint4 b) { return pick_bytes(word(a), word(b), n % 2 ? 0x7632 : 0x5410); };
                multiply_halves(sums[n], weights, {pair(chunks[i][0], chunks[i][1]), pair(chunks[i][2], chunks[i][3])});
            }
        }
    }
};

DEVICE void store_sums(float *out, const float (&sums)[CHUNK_HALVES][4]) {
#pragma unroll
    for (uint32_t i = 0; i < 2 * CHUNK_HALVES; i += QUAD) {
        auto column = [&](uint32_t n) { return whole_sum(sums[i % CHUNK_HALVES + n], i / CHUNK_HALVES); };
        store(out + i, float4{column(0), column(1), column(2), column(3)});
    }
}

__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attend_halves(uint32_t *halt, attention_call c, split_results results) {
    bool halted = is_halted(halt);
    const attention_layer &l = c.layer;
    key_split split(c, ROWS);
    if (!HAS_TENSOR_CORES || halted || !split.count) return;

    auto &memory = shared_memory<block_memory>();
    chunk_batch chunks;
    warp_keys keys(l, split);
    keys.fetch(chunks, 0);
    memory.cache_rows[threadIdx.x] = split.cache_row(l, threadIdx.x);
    load_queries(memory, c, split.queries);
    sync_block();
    float scores[4][4] = {};
    keys.score(scores, chunks, memory);

    warp_values values = {{l.kv.values, l, split.where.sequence, split.queries.kv_head}, memory, l.head_width};
    uint32_t first_column = threadIdx.x / WARP * VALUE_COLUMNS;
    if (first_column < l.head_width) values.fetch(chunks, first_column, 0);
    float2 softmax = weigh(memory, scores, l.scale, split.count);
    bool has_query = lane_row() < split.queries.count;
    size_t part = split.part(c, results, lane_row());
    if (has_query && threadIdx.x < WARP && threadIdx.x % 4 == 0) store(results.softmax + part, softmax);

    for (uint32_t column = first_column; column < l.head_width; column += WARPS * VALUE_COLUMNS) {
        float sums[CHUNK_HALVES][4] = {};
        for (uint32_t key = 0; key < split.count; key += BATCH * GROUP_KEYS) {
            if (key || column != first_column) values.fetch(chunks, column, key);
            values.add(sums, chunks, key);
        }
        uint32_t own = column + threadIdx.x % 4 * 2 * CHUNK_HALVES;
        if (has_query && own < l.head_width) store_sums(results.sums + part * l.head_width + own, sums);
    }
}

} // namespace

void attend_to_splits_on_tensor_cores(const op_batch *batch, const attention_call &c, const split_results &results) {
    size_t shared_bytes = offsetof(block_memory, queries) + sizeof(uint4[WARP]) * (c.layer.head_width / 16);
    launch(batch, "attention", attend_halves, {split_grid(batch, c, results, ROWS), THREADS, shared_bytes}, c, results);
}
