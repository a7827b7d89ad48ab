/* Decode's splits for any card and cache format, in the three phases of attention_tile.cuh; and their merge.
 *
 * Quantised rows are not aligned for wide loads, so keys and values go through shared memory, as many whole rows at a
 * time as fit, in aligned 16-byte chunks. */
#include "cuda/attention_split.cuh"
#include "cuda/attention_tile.cuh"

namespace {

constexpr uint32_t FEW_ROWS = 4, MANY_ROWS = 8, CHUNK_BYTES = sizeof(uint4), STAGE_CHUNKS = 9 * TILE_THREADS;

template <uint32_t ROWS> struct split_memory {
    uint4 stage[STAGE_CHUNKS];
    float4 partial_scores[ROWS / QUAD][TILE_THREADS];
    tile_memory<ROWS> tile; /* last, since the queries follow it */

    static size_t bytes(uint32_t width) {
        return offsetof(split_memory, tile) + tile_memory<ROWS>::bytes(width);
    }
};

/* A tile's keys or values, `batch` rows at a time. */
template <typename Format> struct staged_rows {
    cached_head<Format> head;
    const uint32_t *cache_rows;
    uint4 *stage;
    uint32_t row_bytes, row_chunks, batch = TILE_KEYS;

    /* An odd number of chunks puts neighbouring rows in different banks. */
    template <uint32_t ROWS>
    DEVICE staged_rows(split_memory<ROWS> &memory, cached_head<Format> from, uint32_t width)
        : head(from), cache_rows(memory.tile.cache_rows), stage(memory.stage), row_bytes(bytes_of<Format>(width)),
          row_chunks((DIVIDE_UP(row_bytes, CHUNK_BYTES) + (row_bytes % CHUNK_BYTES != 0)) | 1) {
        while (batch * row_chunks > STAGE_CHUNKS) batch /= 2;
    }

    DEVICE uint32_t skew(uint32_t key) const {
        return Format::IS_FLOAT ? 0 : reinterpret_cast<uintptr_t>(head.row(cache_rows[key])) % CHUNK_BYTES;
    }

    /* The batch from key `first`, as far as `end`. No thread may still be reading the stage. */
    DEVICE void fetch(uint32_t first, uint32_t end) const {
        constexpr uint32_t SHIFT = 20; /* enough to divide any chunk's number exactly */
        uint32_t reciprocal = (1 << SHIFT) / row_chunks + 1;
#pragma unroll
        for (uint32_t i = 0; i < STAGE_CHUNKS / TILE_THREADS; i++) {
            uint32_t chunk = i * TILE_THREADS + threadIdx.x, row = chunk * reciprocal >> SHIFT, key = first + row;
            uint32_t at = (chunk - row * row_chunks) * CHUNK_BYTES;
            if (key < end && at < skew(key) + row_bytes) {
                start_copy(stage + chunk, head.row(cache_rows[key]) - skew(key) + at);
            }
        }
        finish_copies();
        sync_block();
    }

    DEVICE const uint8_t *row(uint32_t key) const {
        return reinterpret_cast<const uint8_t *>(stage + (key & (batch - 1)) * row_chunks) + skew(key);
    }
};

/* Where a batch has fewer keys than the block has threads, several threads share a key's units. They are a batch apart,
 * so that a warp's lanes read the same words of the queries. */
template <typename Format, uint32_t ROWS>
DEVICE void score_keys(split_memory<ROWS> &memory, staged_rows<Format> keys, const attention_layer &l, uint32_t count) {
    uint32_t sharers = TILE_THREADS / keys.batch, own_key = threadIdx.x % keys.batch, share = threadIdx.x / keys.batch;
    for (uint32_t first = 0; first < count; first += keys.batch) {
        keys.fetch(first, least(first + keys.batch, count));
        uint32_t key = first + own_key;
        float4 dots[ROWS / QUAD] = {};
        if (key < count) score_units<Format>(dots, memory.tile, keys.row(key), l.head_width, share, sharers);
#pragma unroll
        for (uint32_t r = 0; r < ROWS / QUAD; r++) memory.partial_scores[r][threadIdx.x] = dots[r];
        sync_block();
        for (uint32_t r = share; r < ROWS / QUAD; r += sharers) {
            float4 sum = quad_of(0.0f);
            for (uint32_t i = own_key; i < TILE_THREADS; i += keys.batch) sum = sum + memory.partial_scores[r][i];
            store(&memory.tile.weights[key][r * QUAD], sum * l.scale);
        }
    }
}

template <typename Format, uint32_t ROWS>
DEVICE void add_staged_values(float4 (&sums)[ROWS], tile_memory<ROWS> &tile, staged_rows<Format> values,
                              value_share share, uint32_t count) {
    for (uint32_t first = 0; first < count; first += values.batch) {
        uint32_t end = least(first + values.batch, count);
        if (first) sync_block();
        values.fetch(first, end);
        if (share.group >= share.group_count) continue;
#pragma unroll 4
        for (uint32_t key = first + share.group; key < end; key += share.group_count) {
            add_value(sums, tile, key, Format::quad(values.row(key), share.column));
        }
    }
}

/* As many blocks as 100 KB of shared memory holds, for heads 256 wide. Left to itself, ptxas may spill to fit more. */
template <uint32_t ROWS> constexpr uint32_t RESIDENT_BLOCKS = ROWS == FEW_ROWS ? 3 : 2;

template <uint32_t ROWS>
__global__ void __launch_bounds__(TILE_THREADS, RESIDENT_BLOCKS<ROWS>)
    attend_split(uint32_t *halt, attention_call c, split_results results) {
    bool halted = is_halted(halt);
    const attention_layer &l = c.layer;
    key_split split(c, ROWS);
    if (halted || !split.count) return;

    query_range queries = split.queries;
    uint32_t width = l.head_width, count = split.count;
    auto &memory = shared_memory<split_memory<ROWS>>();
    tile_memory<ROWS> &tile = memory.tile;
    start_queries(tile, c, queries);
    tile.cache_rows[threadIdx.x] = split.cache_row(l, threadIdx.x);
    sync_block();

    auto rows_in = [&](const uint8_t *cache, auto format) {
        return staged_rows<decltype(format)>(memory, {cache, l, split.where.sequence, queries.kv_head}, width);
    };
    kv_formats::choose(l.kv.key_format, [&](auto format) { score_keys(memory, rows_in(l.kv.keys, format), l, count); });
    sync_block();
    weigh_keys(tile, split.start, count, split.where.position, l.window);

    value_share share(width);
    float4 sums[ROWS] = {};
    kv_formats::choose(l.kv.value_format,
                       [&](auto format) { add_staged_values(sums, tile, rows_in(l.kv.values, format), share, count); });
    add_up_groups(tile, sums, share, width);

    for (uint32_t i = threadIdx.x * QUAD; i < queries.count * width; i += TILE_THREADS * QUAD) {
        uint32_t r = i / width, column = i % width;
        size_t part = split.part(c, results, r);
        store(results.sums + part * width + column, load<float4>(tile.row(r, width) + column));
        if (column == 0) store(results.softmax + part, float2{tile.peaks[r], tile.totals[r]});
    }
}

/* A long context has hundreds of splits, so the teams of a block take turns at them, and are then added in order. */
constexpr uint32_t MERGE_TEAMS = 16, MERGE_THREADS = MERGE_TEAMS * STEP_TEAM;

struct merge_memory {
    float4 sums[MERGE_TEAMS][STEP_TEAM];
    float totals[MERGE_TEAMS];
};

/* The grid is groups of 32 columns by heads by tokens. */
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_splits(uint32_t *halt, activation out, attention_call c, split_results results) {
    if (is_halted(halt)) return;
    uint32_t token = blockIdx.z, position = c.positions[token].position, width = c.layer.head_width;
    uint32_t last = last_key(&c.layer.choice, position);
    uint32_t count = last / SPLIT_KEYS - first_visible_key(position, c.layer.window) / SPLIT_KEYS + 1;
    size_t first = results.first_of(c, token, blockIdx.y);

    float peak = -INFINITY, total = 0;
#pragma unroll 8
    for (uint32_t i = threadIdx.x % WARP; i < count; i += WARP) peak = fmaxf(peak, results.softmax[first + i].x);
    peak = team_max<WARP>(peak);

    uint32_t team = threadIdx.x / STEP_TEAM, lane = threadIdx.x % STEP_TEAM;
    uint32_t column = blockIdx.x * STEP_ELEMENTS + lane * QUAD;
    float4 sum = quad_of(0.0f);
#pragma unroll 8
    for (uint32_t i = team; i < count; i += MERGE_TEAMS) {
        float2 softmax = load<float2>(results.softmax + first + i);
        float weight = expf(softmax.x - peak);
        total = fmaf(weight, softmax.y, total);
        sum = quad_fma(weight, load<float4>(results.sums + (first + i) * width + column), sum);
    }
    auto &memory = shared_memory<merge_memory>();
    memory.sums[team][lane] = sum;
    if (lane == 0) memory.totals[team] = total;
    sync_block();
    if (team) return;
    for (uint32_t other = 1; other < MERGE_TEAMS; other++) {
        sum = sum + memory.sums[other][lane];
        total += memory.totals[other];
    }
    store_output(out, c, token, blockIdx.y, column, sum, total);
}

template <uint32_t ROWS>
void launch_splits(const op_batch *batch, const attention_call &c, const split_results &results) {
    dim3 blocks = split_grid(batch, c, results, ROWS);
    launch(batch, "attention", attend_split<ROWS>,
           {blocks, TILE_THREADS, split_memory<ROWS>::bytes(c.layer.head_width)}, c, results);
}

} // namespace

void attend_in_splits(const op_batch *batch, activation out, const attention_call &c) {
    attention_scratch at = attention_scratch_for(batch, &c.layer);
    split_results results = {.sums = scratch_at<float>(batch, 0),
                             .softmax = scratch_at<float2>(batch, at.softmax_at),
                             .split_count = at.split_count};
    if (has_fast_path(batch, FAST_SPLITS) && c.layer.kv.key_format == FORMAT_F16 &&
        c.layer.kv.value_format == FORMAT_F16) {
        attend_to_splits_on_tensor_cores(batch, c, results);
    } else if (c.group <= FEW_ROWS) {
        launch_splits<FEW_ROWS>(batch, c, results);
    } else {
        launch_splits<MANY_ROWS>(batch, c, results);
    }
    dim3 blocks(c.layer.head_width / STEP_ELEMENTS, c.layer.head_count, batch->token_count);
    launch(batch, "attention", merge_splits, {blocks, MERGE_THREADS, sizeof(merge_memory)}, out, c, results);
}
