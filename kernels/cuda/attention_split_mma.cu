/* Decode's splits on tensor cores, in any cache format. Up to four tokens of a run share each tile of keys and values.
 * Bound by VRAM bandwidth.
 *
 * A warp owns 64 columns, and keeps those of each token's 8 queries and sums in registers. A tile has three phases:
 *   score   each warp multiplies its columns of the keys, while the values arrive;
 *   weigh   a warp for each token adds up the warps' scores, and keeps a running peak and total;
 *   add     each warp adds its columns of the values, while the next keys arrive.
 * A query or a weight goes in as two halves: its nearest, and what that leaves out. The result is as good as f32's.
 * Tiles start at multiples of their size, and a key that a token does not see goes in as zeros. So a token's mma has
 * the same operands in any run. */
#include "cuda/attention_copier.cuh"
#include "cuda/attention_fragments.cuh"

namespace {

constexpr uint32_t MOST_TOKENS = 4, ROWS = 8, PARTS = 2, WARP_COLUMNS = PARTS * PART_COLUMNS;
constexpr uint32_t MOST_WARPS = MOST_HEAD_WIDTH / WARP_COLUMNS;
/* A tile is two groups of keys, or one of heads wider than this. */
constexpr uint32_t MOST_GROUPS = 2, NARROW_WIDTH = MOST_HEAD_WIDTH / MOST_GROUPS;
static_assert(SPLIT_UNIT % (MOST_GROUPS * GROUP_KEYS) == 0, "a split is whole tiles");
constexpr uint32_t QUERY_TEAM = 16;
constexpr uint32_t QUERY_PADDING = 8; /* floats, against bank conflicts */
/* Keeps a weight's second half out of the subnormals. */
constexpr float REST_SCALE = 2048.0f;

enum { KEYS, VALUES };

/* What follows block_memory, by byte offsets. The warps' scores take the place of the keys, and queries pass through
 * that of the values. */
struct memory_layout {
    struct {
        uint32_t at, row_bytes, stride;
        uint32_t cache_stride, warp_bytes; /* between the cache's rows, and between two warps' columns */
    } stages[2];
    uint32_t heads_at, head_count; /* for for_each_new_row */
    uint32_t bytes;
};

struct block_memory {
    uint4 weights[MOST_TOKENS][MOST_GROUPS][WARP]; /* an A for values of halves; otherwise four floats */
    float2 softmax[MOST_TOKENS][WARP];             /* a lane's total covers only its own keys */
    float rescales[MOST_TOKENS][WARP];
    uint32_t places[MOST_TOKENS][ROWS]; /* in the results, or NEVER */
    visible_keys seen[MOST_TOKENS];     /* registers are too few */

    template <typename T = uint8_t> DEVICE T *at(uint32_t offset) {
        return reinterpret_cast<T *>(reinterpret_cast<uint8_t *>(this) + offset);
    }
};

DEVICE float4 left_out(float4 x, uint2 nearest) {
    return quad_fma(-1.0f, f16::widen_quad(nearest.x, nearest.y), x);
}

/* An A whose row g has the nearest halves, and row g + 8 the rest. */
DEVICE uint4 weight_fragment(float4 weights) {
    uint2 nearest = narrow(weights), rest = narrow(left_out(weights, nearest) * REST_SCALE);
    return {nearest.x, rest.x, nearest.y, rest.y};
}

/* Where lane 4g + t leaves its scores of a group, so that neither its store nor weigh's loads meet in a bank. */
DEVICE uint32_t score_slot(uint32_t g, uint32_t t) {
    return (4 * g + t) ^ (g & 6);
}

/* Quantised rows are staged as if they were the widest that their tile takes, so that their loads' offsets are
 * constants. */
ARITH constexpr uint32_t staged_width(bool is_quantised, uint32_t groups, uint32_t width) {
    return is_quantised ? MOST_HEAD_WIDTH / groups : width;
}

/* One thread's work on a share. */
template <uint32_t TOKENS, uint32_t GROUPS> struct share_work {
    static constexpr uint32_t TILE_KEYS = GROUPS * GROUP_KEYS;
    using tile_scores = float[TOKENS][GROUPS][4];

    const attention_call &c;
    const memory_layout &layout;
    const step_share &s;
    block_memory &memory;
    head_copier copiers[2];
    uint4 queries[TOKENS][2 * PARTS] = {}; /* for each 16 columns, a B of the nearest halves and one of the rest */
    float2 sums[TOKENS][PARTS][4] = {};

    static DEVICE uint32_t column_of(uint32_t part) {
        return threadIdx.x / WARP * WARP_COLUMNS + part * PART_COLUMNS;
    }

    DEVICE bool has_part(uint32_t part) const {
        return part == 0 || column_of(part) < c.layer.head_width;
    }

    template <typename Format> DEVICE staged_tile<Format> tile_of(uint32_t stage) const {
        uint32_t row_bytes = bytes_of<Format>(staged_width(!Format::IS_FLOAT, GROUPS, c.layer.head_width));
        return {.first = memory.at(layout.stages[stage].at + copiers[stage].skew +
                                   threadIdx.x / WARP * layout.stages[stage].warp_bytes),
                .stride = CHUNK_BYTES * staged_row_chunks(row_bytes)};
    }

    DEVICE float4 *scores_of(uint32_t token, uint32_t warp, uint32_t group) const {
        return memory.at<float4>(layout.stages[KEYS].at +
                                 ((warp * TOKENS + token) * GROUPS + group) * sizeof(float4[WARP]));
    }

    /* Starts to bring the tile's rows. Those outside the share repeat its ends. No thread may still be reading the
     * stage. */
    template <uint32_t STAGE> DEVICE void fetch(uint32_t start) const {
        const attention_layer &l = c.layer;
        auto stage = layout.stages[STAGE];
#pragma unroll 1
        for (uint32_t key = threadIdx.x / COPY_TEAM; key < TILE_KEYS; key += blockDim.x / COPY_TEAM) {
            uint32_t position = key_position(&l.choice, s.token, least(MAX(start + key, s.start), s.end - 1));
            if (position >= s.cached_end) continue;
            copiers[STAGE].copy(memory.at(stage.at + key * stage.stride),
                                static_cast<size_t>(position % l.kv.capacity) * stage.cache_stride, stage.row_bytes);
        }
        if (start + TILE_KEYS <= s.first_new_key) return;
        auto encode = [&](uint32_t key, const float *head) {
            kv_formats::choose(STAGE == KEYS ? l.kv.key_format : l.kv.value_format, [&](auto format) {
                encode_head<decltype(format)>(memory.at(stage.at + (key - start) * stage.stride + copiers[STAGE].skew),
                                              0, head, l.head_width);
            });
        };
        for_each_new_row(c, s, STAGE == VALUES, MAX(start, s.start), least(start + TILE_KEYS, s.end),
                         memory.at<float>(layout.heads_at), layout.head_count, encode);
    }

    /* For one warp. A token of the share may have no key in this split. */
    DEVICE void start_token(uint32_t token, const split_results &results) const {
        memory.softmax[token][threadIdx.x] = {NO_PEAK, 0};
        uint32_t row = threadIdx.x;
        if (row >= ROWS) return;
        visible_keys keys = s.keys_of(c.layer, token);
        if (row == 0) memory.seen[token] = keys;
        bool has_result = row < s.queries.count && keys.first < s.end && keys.last >= s.start;
        uint32_t place = results.first_of(c, s.token + token, s.queries.head(c, row)) + (s.split - keys.first_split());
        memory.places[token][row] = has_result ? place : NEVER;
    }

    /* Rows past the range repeat its last query. */
    DEVICE void prepare_queries(const split_results &results) {
        size_t stride = c.layer.head_width + QUERY_PADDING;
        float *heads = memory.at<float>(layout.stages[VALUES].at);
        uint32_t last_row = s.queries.count - 1;
        const float *own = heads + least(lane_g(), last_row) * stride + (column_of(0) + 2 * lane_t());
#pragma unroll 1
        for (uint32_t token = 0; token < s.token_count; token++) {
            sync_block();
#pragma unroll 1
            for (uint32_t row = threadIdx.x / QUERY_TEAM; row <= (last_row | 1); row += blockDim.x / QUERY_TEAM) {
                prepare_query<QUERY_TEAM>(heads + row * stride, c, s.token + token,
                                          s.queries.head(c, least(row, last_row)));
            }
            if (threadIdx.x < WARP) start_token(token, results);
            sync_block();
#pragma unroll
            for (size_t i = 0; i < COUNT_OF(queries[0]); i++) {
                if (!has_part(i / 2)) break;
                float2 low = load<float2>(own + 16 * i), high = load<float2>(own + 16 * i + 8);
                float4 x = {low.x, low.y, high.x, high.y};
                uint2 nearest = narrow(x), rest = narrow(left_out(x, nearest));
#pragma unroll
                for (uint32_t t = 0; t < TOKENS; t++) {
                    if (t == token) queries[t][i] = {nearest.x, nearest.y, rest.x, rest.y};
                }
            }
        }
    }

    /* The rows of the sums are keys, and their columns queries. */
    template <typename Format> DEVICE void score(tile_scores &scores) const {
#pragma unroll
        for (uint32_t i = 0; i < PARTS * GROUPS; i++) {
            uint32_t part = i / GROUPS, group = i % GROUPS;
            if (group == 0 && !has_part(part)) break;
            key_fragments<Format> keys(tile_of<Format>(KEYS), group * GROUP_KEYS, part);
#pragma unroll
            for (uint32_t token = 0; token < TOKENS; token++) {
                if (token && token >= s.token_count) break;
                float dots[4] = {}, (&whole)[4] = scores[token][group];
#pragma unroll
                for (uint32_t n = 0; n < 2; n++) {
                    uint4 b = queries[token][2 * part + n];
                    multiply_halves(Format::IS_FLOAT ? whole : dots, keys.halves[n], {b.x, b.y});
                    multiply_halves(Format::IS_FLOAT ? whole : dots, keys.halves[n], {b.z, b.w});
                }
#pragma unroll
                for (uint32_t n = 0; !Format::IS_FLOAT && n < 4; n++) {
                    whole[n] = fmaf(dots[n], keys.scales[n / 2], whole[n]);
                }
            }
        }
    }

    DEVICE void share_scores(const tile_scores &scores) const {
#pragma unroll
        for (uint32_t token = 0; token < TOKENS; token++) {
            if (token && token >= s.token_count) break;
#pragma unroll
            for (uint32_t group = 0; group < GROUPS; group++) {
                const float *own = scores[token][group];
                store(scores_of(token, threadIdx.x / WARP, group) + score_slot(lane_g(), lane_t()),
                      float4{own[0], own[2], own[1], own[3]});
            }
        }
    }

    /* A lane has query g, and of each group keys 2t, 2t + 1, 2t + 8 and 2t + 9. */
    DEVICE void weigh(uint32_t token, uint32_t start, bool is_edge) const {
        uint32_t lane = threadIdx.x % WARP;
        float4 scores[GROUPS] = {};
        auto pair_of = [&](uint32_t key) {
            return reinterpret_cast<const float2 *>(scores_of(token, 0, 0) + score_slot(key, lane_g() / 2)) +
                   lane_g() % 2;
        };
        const float2 *evens = pair_of(2 * lane_t()), *odds = pair_of(2 * lane_t() + 1);
#pragma unroll
        for (size_t warp = 0; warp < MOST_WARPS / GROUPS; warp++) {
            if (warp && warp >= blockDim.x / WARP) break;
#pragma unroll
            for (uint32_t group = 0; group < GROUPS; group++) {
                size_t at = (warp * TOKENS * GROUPS + group) * 2 * WARP;
                float2 even = load<float2>(evens + at), odd = load<float2>(odds + at);
                float4 part = {even.x, odd.x, even.y, odd.y};
                scores[group] = warp ? scores[group] + part : part;
            }
        }
        float2 old = memory.softmax[token][lane];
        float peak = old.x, total = 0;
#pragma unroll
        for (uint32_t group = 0; group < GROUPS; group++) {
            float4 &x = scores[group];
            x = x * c.score_scale();
            if (is_edge) {
                visible_keys keys = memory.seen[token];
                uint32_t key = start + group * GROUP_KEYS + 2 * lane_t();
                x = {keys.has(key) ? x.x : -INFINITY, keys.has(key + 1) ? x.y : -INFINITY,
                     keys.has(key + 8) ? x.z : -INFINITY, keys.has(key + 9) ? x.w : -INFINITY};
            }
            peak = fmaxf(peak, fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)));
        }
        peak = team_max<WARP, 4>(peak);
#pragma unroll
        for (uint32_t group = 0; group < GROUPS; group++) {
            float4 weights = quad_map(scores[group], [=](float score) { return exp2f(score - peak); });
            total += (weights.x + weights.y) + (weights.z + weights.w);
            if (c.layer.kv.value_format == FORMAT_F16) {
                store(&memory.weights[token][group][lane], weight_fragment(weights));
            } else {
                store(&memory.weights[token][group][lane], weights);
            }
        }
        float rescale = exp2f(old.x - peak);
        memory.rescales[token][lane] = rescale;
        memory.softmax[token][lane] = {peak, fmaf(old.y, rescale, total)};
    }

    /* A quantised value's scale goes into its weight. */
    template <typename Format>
    DEVICE void add_part(float2 (&to)[4], const value_fragments<Format> (&values)[GROUPS], uint32_t token) const {
        float tile[4][4] = {};
#pragma unroll
        for (uint32_t group = 0; group < GROUPS; group++) {
            const uint4 *weights = &memory.weights[token][group][threadIdx.x % WARP];
            uint4 a =
                Format::IS_FLOAT ? load<uint4>(weights) : weight_fragment(load<float4>(weights) * values[group].scales);
#pragma unroll
            for (uint32_t n = 0; n < 4; n++) multiply_halves(tile[n], a, values[group].halves[n]);
        }
        float rescale = memory.rescales[token][threadIdx.x % WARP];
#pragma unroll
        for (uint32_t n = 0; n < 4; n++) {
            auto whole = [&](uint32_t i) { return fmaf(tile[n][i + 2], 1.0f / REST_SCALE, tile[n][i]); };
            to[n] = {fmaf(to[n].x, rescale, whole(0)), fmaf(to[n].y, rescale, whole(1))};
        }
    }

    /* At an edge the tokens see different keys, so each has a round of its own. */
    template <typename Format> DEVICE void add(uint32_t start, bool is_edge) {
        uint32_t round_tokens = is_edge ? 1 : s.token_count;
#pragma unroll 1
        for (uint32_t first = 0; first < s.token_count; first += round_tokens) {
#pragma unroll
            for (uint32_t part = 0; part < PARTS; part++) {
                if (!has_part(part)) break;
                value_fragments<Format> values[GROUPS];
#pragma unroll
                for (uint32_t group = 0; group < GROUPS; group++) {
                    values[group].read(tile_of<Format>(VALUES), group * GROUP_KEYS, part);
                }
                if (is_edge) {
                    visible_keys keys = memory.seen[first];
#pragma unroll
                    for (uint32_t group = 0; group < GROUPS; group++) {
                        values[group].keep([&](uint32_t key) { return keys.has(start + group * GROUP_KEYS + key); });
                    }
                }
#pragma unroll
                for (uint32_t token = 0; token < TOKENS; token++) {
                    if (token && token >= s.token_count) break;
                    if (!is_edge || token == first) add_part(sums[token][part], values, token);
                }
            }
        }
    }

    DEVICE void attend(const split_results &results) {
        const attention_layer &l = c.layer;
        uint32_t start = s.start / TILE_KEYS * TILE_KEYS;
        fetch<KEYS>(start);
        prepare_queries(results);
#pragma unroll 1
        for (; start < s.end; start += TILE_KEYS) {
            bool is_edge = start < memory.seen[s.token_count - 1].first || start + TILE_KEYS - 1 > memory.seen[0].last;
            finish_copies();
            sync_block();
            fetch<VALUES>(start);
            tile_scores scores = {};
            kv_formats::choose(l.kv.key_format, [&](auto format) { score<decltype(format)>(scores); });
            sync_block();
            share_scores(scores);
            sync_block();
#pragma unroll 1
            for (uint32_t token = threadIdx.x / WARP; token < s.token_count; token += blockDim.x / WARP) {
                weigh(token, start, is_edge);
            }
            finish_copies();
            sync_block();
            if (start + TILE_KEYS < s.end) fetch<KEYS>(start + TILE_KEYS);
            kv_formats::choose(l.kv.value_format, [&](auto format) { add<decltype(format)>(start, is_edge); });
        }
    }

    DEVICE void write(const split_results &results) const {
        const attention_layer &l = c.layer;
#pragma unroll
        for (uint32_t token = 0; token < TOKENS; token++) {
            if (token >= s.token_count) break;
            float2 softmax = memory.softmax[token][threadIdx.x % WARP];
            softmax.y = team_sum<WARP, 4>(softmax.y);
            size_t at = memory.places[token][lane_g()];
            if (at != NEVER && threadIdx.x < WARP && lane_t() == 0) store(results.softmax + at, softmax);
#pragma unroll
            for (uint32_t part = 0; part < PARTS; part++) {
                if (!has_part(part)) break;
                store_part(at == NEVER ? nullptr : results.sums + at * l.head_width + column_of(part),
                           sums[token][part], l.kv.value_format == FORMAT_F16);
            }
        }
    }
};

/* On one multiprocessor, as its registers allow. */
constexpr uint32_t resident_warps(uint32_t tokens) {
    return tokens == 1 ? 16 : 8;
}

template <uint32_t TOKENS, uint32_t GROUPS>
__global__ void __launch_bounds__(MOST_WARPS / GROUPS * WARP, resident_warps(TOKENS) * GROUPS / MOST_WARPS)
    attend_halves(uint32_t *halt, attention_call c, batch_runs runs, split_results results, memory_layout layout) {
    if (is_halted(halt) || !HAS_TENSOR_CORES) return;
    for_each_share<TOKENS, ROWS>(c, runs, [&](const step_share &s) {
        auto copier = [&](uint32_t stage) {
            uint32_t row_bytes = layout.stages[stage].row_bytes;
            return head_copier(s.cached_head(c.layer, stage == VALUES, row_bytes), row_bytes);
        };
        share_work<TOKENS, GROUPS> work = {.c = c,
                                           .layout = layout,
                                           .s = s,
                                           .memory = shared_memory<block_memory>(),
                                           .copiers = {copier(KEYS), copier(VALUES)}};
        work.attend(results);
        work.write(results);
    });
}

memory_layout lay_out_memory(const attention_layer &l, uint32_t tokens, uint32_t groups, uint32_t warps) {
    uint32_t score_bytes = warps * tokens * groups * static_cast<uint32_t>(sizeof(float4[WARP]));
    uint32_t head_bytes = l.head_width * sizeof(float),
             query_bytes = ROWS * (head_bytes + QUERY_PADDING * sizeof(float));
    memory_layout layout = {};
    uint32_t at = sizeof(block_memory);
    for (uint32_t stage = KEYS; stage <= VALUES; stage++) {
        uint32_t format = stage == KEYS ? l.kv.key_format : l.kv.value_format;
        uint32_t row_bytes = block_format_bytes(format, l.head_width),
                 width = staged_width(format != FORMAT_F16, groups, l.head_width);
        uint32_t stride = staged_row_chunks(block_format_bytes(format, width)) * CHUNK_BYTES;
        layout.stages[stage] = {.at = at,
                                .row_bytes = row_bytes,
                                .stride = stride,
                                .cache_stride = l.kv_head_count * row_bytes,
                                .warp_bytes = static_cast<uint32_t>(block_format_bytes(format, WARP_COLUMNS))};
        at += MAX(groups * GROUP_KEYS * stride, stage == KEYS ? score_bytes : query_bytes);
    }
    layout.heads_at = at;
    layout.head_count = least(warps, tokens);
    layout.bytes = at + layout.head_count * head_bytes;
    return layout;
}

template <uint32_t TOKENS, uint32_t GROUPS>
void launch_splits(const op_batch *batch, const attention_call &c, const split_results &results) {
    uint32_t warps = DIVIDE_UP(c.layer.head_width, WARP_COLUMNS);
    memory_layout layout = lay_out_memory(c.layer, TOKENS, GROUPS, warps);
    uint32_t blocks = step_blocks(batch, c, results, ROWS, resident_warps(TOKENS) / warps, layout.bytes);
    launch(batch, "attention", attend_halves<TOKENS, GROUPS>, {blocks, warps * WARP, layout.bytes}, c, runs_of(batch),
           results, layout);
}

} // namespace

void attend_to_splits_on_tensor_cores(const op_batch *batch, const attention_call &c, const split_results &results) {
    if (c.layer.head_width > NARROW_WIDTH) return launch_splits<MOST_TOKENS, 1>(batch, c, results);
    if (batch->token_count > 1) return launch_splits<MOST_TOKENS, MOST_GROUPS>(batch, c, results);
    launch_splits<1, MOST_GROUPS>(batch, c, results);
}
