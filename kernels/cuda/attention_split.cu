/* Decode's splits for any card, in the three phases of attention_tile.cuh. These are bound by their arithmetic, so each
 * token of a run goes alone.
 *
 * Quantised rows are not aligned for wide loads, so keys and values go through shared memory, as many whole rows at a
 * time as fit, in aligned 16-byte chunks. */
#include "cuda/attention_split.cuh"
#include "cuda/attention_tile.cuh"

namespace {

constexpr uint32_t FEW_ROWS = 4, MANY_ROWS = 8, STAGE_CHUNKS = 9 * TILE_THREADS;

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

    template <uint32_t ROWS>
    DEVICE staged_rows(split_memory<ROWS> &memory, cached_head<Format> from, uint32_t width)
        : head(from), cache_rows(memory.tile.cache_rows), stage(memory.stage), row_bytes(bytes_of<Format>(width)),
          row_chunks(staged_row_chunks(row_bytes)) {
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

    DEVICE uint8_t *row(uint32_t key) const {
        return reinterpret_cast<uint8_t *>(stage + (key & (batch - 1)) * row_chunks) + skew(key);
    }
};

/* The keys of a share that the block has in hand. */
struct share_tile {
    const attention_call &c;
    const step_share &s;
    uint32_t start, count;

    /* Brings the batch from key `first` of the tile, puts the run's own rows over the cache's, and returns its end. */
    template <typename Format, uint32_t ROWS>
    DEVICE uint32_t fetch(split_memory<ROWS> &memory, staged_rows<Format> rows, bool is_value, uint32_t first) const {
        uint32_t end = least(first + rows.batch, count), width = c.layer.head_width;
        rows.fetch(first, end);
        if (start + end <= s.first_new_key) return end;
        static_assert(sizeof memory.partial_scores >= sizeof(head_memory), "a head passes through the partial scores");
        uint32_t head_count = least(sizeof memory.partial_scores / sizeof(float) / width, TILE_THREADS / WARP);
        for_each_new_row(
            c, s, is_value, start + first, start + end, reinterpret_cast<float *>(memory.partial_scores), head_count,
            [&](uint32_t key, const float *head) { encode_head<Format>(rows.row(key - start), 0, head, width); });
        sync_block();
        return end;
    }
};

/* Where a batch has fewer keys than the block has threads, several threads share a key's units. They are a batch apart,
 * so that a warp's lanes read the same words of the queries. */
template <typename Format, uint32_t ROWS>
DEVICE void score_keys(split_memory<ROWS> &memory, staged_rows<Format> keys, share_tile tile) {
    uint32_t width = tile.c.layer.head_width;
    uint32_t sharers = TILE_THREADS / keys.batch, own_key = threadIdx.x % keys.batch, share = threadIdx.x / keys.batch;
    for (uint32_t first = 0; first < tile.count; first += keys.batch) {
        tile.fetch(memory, keys, false, first);
        uint32_t key = first + own_key;
        float4 dots[ROWS / QUAD] = {};
        if (key < tile.count) score_units<Format>(dots, memory.tile, keys.row(key), width, share, sharers);
#pragma unroll
        for (uint32_t r = 0; r < ROWS / QUAD; r++) memory.partial_scores[r][threadIdx.x] = dots[r];
        sync_block();
        for (uint32_t r = share; r < ROWS / QUAD; r += sharers) {
            float4 sum = quad_of(0.0f);
            for (uint32_t i = own_key; i < TILE_THREADS; i += keys.batch) sum = sum + memory.partial_scores[r][i];
            store(&memory.tile.weights[key][r * QUAD], sum * tile.c.score_scale());
        }
    }
}

template <typename Format, uint32_t ROWS>
DEVICE void add_staged_values(float4 (&sums)[ROWS], split_memory<ROWS> &memory, staged_rows<Format> values,
                              value_share share, share_tile tile) {
    for (uint32_t first = 0; first < tile.count; first += values.batch) {
        if (first) sync_block();
        uint32_t end = tile.fetch(memory, values, true, first);
        if (first == 0) rescale_sums(sums, memory.tile);
        if (share.group >= share.group_count) continue;
#pragma unroll 4
        for (uint32_t key = first + share.group; key < end; key += share.group_count) {
            add_value(sums, memory.tile, key, Format::quad(values.row(key), share.column));
        }
    }
}

template <uint32_t ROWS>
DEVICE void attend_to_share(const attention_call &c, const step_share &s, const split_results &results) {
    constexpr uint32_t TEAM = TILE_THREADS / ROWS;
    const attention_layer &l = c.layer;
    auto &memory = shared_memory<split_memory<ROWS>>();
    uint32_t width = l.head_width, row = threadIdx.x / TEAM;
    prepare_query<TEAM>(memory.tile.row(row, width), c, s.token, s.queries.head(c, least(row, s.queries.count - 1)));
    start_softmax(memory.tile);

    auto rows_in = [&](const uint8_t *cache, auto format) {
        return staged_rows<decltype(format)>(memory, {cache, l, s.where.sequence, s.queries.kv_head}, width);
    };
    value_share share(width);
    float4 sums[ROWS] = {};
#pragma unroll 1
    for (uint32_t start = s.start; start < s.end; start += TILE_KEYS) {
        share_tile tile = {.c = c, .s = s, .start = start, .count = least(s.end - start, TILE_KEYS)};
        uint32_t key = start + least(threadIdx.x, tile.count - 1);
        memory.tile.cache_rows[threadIdx.x] = key_position(&l.choice, s.token, key) % l.kv.capacity;
        sync_block();
        kv_formats::choose(l.kv.key_format, [&](auto format) { score_keys(memory, rows_in(l.kv.keys, format), tile); });
        sync_block();
        weigh_keys(memory.tile, start, tile.count, s.where.position, l.window);
        kv_formats::choose(l.kv.value_format, [&](auto format) {
            add_staged_values(sums, memory, rows_in(l.kv.values, format), share, tile);
        });
        sync_block();
    }
    add_up_groups(memory.tile, sums, share, width);
    store_split(results, memory.tile, c, s.queries, s.split - s.keys_of(l, 0).first_split());
    sync_block();
}

/* As many blocks as 100 KB of shared memory holds, for heads 256 wide. Left to itself, ptxas may spill to fit more. */
template <uint32_t ROWS> constexpr uint32_t RESIDENT_BLOCKS = ROWS == FEW_ROWS ? 3 : 2;

template <uint32_t ROWS>
__global__ void __launch_bounds__(TILE_THREADS, RESIDENT_BLOCKS<ROWS>)
    attend_split(uint32_t *halt, attention_call c, batch_runs runs, split_results results) {
    if (is_halted(halt)) return;
    for_each_share<1, ROWS>(c, runs, [&](const step_share &s) { attend_to_share<ROWS>(c, s, results); });
}

template <uint32_t ROWS>
void launch_splits(const op_batch *batch, const attention_call &c, const split_results &results) {
    size_t shared_bytes = split_memory<ROWS>::bytes(c.layer.head_width);
    uint32_t blocks = step_blocks(batch, c, results, ROWS, RESIDENT_BLOCKS<ROWS>, shared_bytes);
    launch(batch, "attention", attend_split<ROWS>, {blocks, TILE_THREADS, shared_bytes}, c, runs_of(batch), results);
}

} // namespace

void attend_in_step(const op_batch *batch, activation out, const attention_call &c) {
    split_results results = split_results_in(batch, c.layer, most_step_splits(&c.layer));
    if (has_fast_path(batch, FAST_SPLITS)) {
        attend_to_splits_on_tensor_cores(batch, c, results);
    } else if (c.group <= FEW_ROWS) {
        launch_splits<FEW_ROWS>(batch, c, results);
    } else {
        launch_splits<MANY_ROWS>(batch, c, results);
    }
    merge_attention(batch, out, c, results);
}
