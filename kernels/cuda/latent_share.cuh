/* A block's part in latent attention: up to 16 queries, and a split of the rows that they see. Each row comes into
 * shared memory once, as halves, and serves as key and as value. */
#pragma once

#include "cuda/attention_prefill.cuh"
#include "cuda/attention_split.cuh"

constexpr uint32_t LATENT_WARPS = 4, LATENT_THREADS = LATENT_WARPS * WARP, LATENT_QUERIES = 16, LATENT_KEYS = 32;
static_assert(SPLIT_UNIT % LATENT_KEYS == 0, "splits are whole tiles");

/* An odd number of chunks spreads the rows over the banks. */
using latent_tile = uint4[LATENT_KEYS][MOST_LATENT_ROW * sizeof(uint16_t) / CHUNK_BYTES + 1];

struct latent_call {
    attention_call c; /* `q` has the queries' latent parts, and without splits takes the results */
    float *rope_parts;
    uint32_t rope_stride;
    split_results results;
    uint32_t query_count, end_group; /* of a ubatch; 0 in a step */
};

/* A ubatch's grid is that of attention_prefill.cuh. A step's is groups of heads by tokens by splits, so that a token's
 * sums follow from its position alone; a block past the token's splits has no keys. */
struct latent_share {
    const latent_call &call;
    query_range queries;
    uint32_t sequence, start, end;

    DEVICE explicit latent_share(const latent_call &of) : call(of) {
        const attention_call &c = call.c;
        if (call.query_count) {
            uint32_t skipped = (call.end_group - 1 - blockIdx.x) * LATENT_QUERIES;
            queries = {0, skipped, least(call.query_count - skipped, LATENT_QUERIES)};
            token_position last = c.positions[queries.token(c, queries.count - 1)];
            prefill_split split(0, last.position);
            sequence = last.sequence;
            start = split.start;
            end = split.end;
        } else {
            uint32_t skipped = blockIdx.x * LATENT_QUERIES;
            queries = {0, blockIdx.y * c.group + skipped, least(c.group - skipped, LATENT_QUERIES)};
            token_position where = c.positions[blockIdx.y];
            uint32_t split_keys = visible_keys(c.layer, where.position).split_keys();
            sequence = where.sequence;
            start = blockIdx.z * split_keys;
            end = least(start + split_keys, where.position + 1);
        }
    }

    /* Rows past the range repeat its last query. */
    DEVICE uint32_t position(uint32_t row) const {
        return call.c.positions[queries.token(call.c, least(row, queries.count - 1))].position;
    }

    /* Two columns of a query, scaled so that its scores are exponents of 2. */
    DEVICE float2 query_pair(uint32_t row, uint32_t column) const {
        size_t query = queries.first + least(row, queries.count - 1);
        uint32_t width = call.c.layer.head_width;
        float2 pair = load<float2>(column < width ? call.c.q + query * width + column
                                                  : call.rope_parts + query * call.rope_stride + (column - width));
        return {pair.x * call.c.score_scale(), pair.y * call.c.score_scale()};
    }

    /* Keys past the end repeat the last, since a weight of 0 would not cancel a NaN that the cache holds there. */
    DEVICE void load_rows(latent_tile &tile, uint32_t first) const {
        constexpr uint32_t TEAM = LATENT_THREADS / LATENT_KEYS;
        const attention_layer &l = call.c.layer;
        uint32_t key = threadIdx.x / TEAM, width = latent_row_width(&l);
        size_t index = static_cast<size_t>(sequence) * l.kv.capacity + least(first + key, end - 1);
        sync_block();
        kv_formats::choose(l.kv.key_format, [&](auto f) {
            using Format = decltype(f);
            const uint8_t *row = l.kv.keys + index * bytes_of<Format>(width);
            if constexpr (Format::IS_FLOAT) {
#pragma unroll 6
                for (uint32_t i = threadIdx.x % TEAM; i < bytes_of<Format>(width) / CHUNK_BYTES; i += TEAM) {
                    start_copy(tile[key] + i, reinterpret_cast<const uint4 *>(row) + i);
                }
            } else {
#pragma unroll 1
                for (size_t unit = threadIdx.x % TEAM; unit < width / UNIT_ELEMENTS; unit += TEAM) {
                    float4 values[4];
                    expand_unit<Format>(values, row, unit);
                    tile[key][2 * unit] = narrow(values[0], values[1]);
                    tile[key][2 * unit + 1] = narrow(values[2], values[3]);
                }
            }
        });
        finish_copies();
        sync_block();
    }

    /* Where a query's sums go, and what multiplies them. One thread of each query gives `is_first`. */
    struct output {
        float *at, factor;
    };

    DEVICE output finish(uint32_t row, float peak, float total, bool is_first) const {
        size_t query = queries.first + row, width = call.c.layer.head_width;
        if (call.query_count && call.results.split_count == 1) return {call.c.q + query * width, 1.0f / total};
        size_t part = query * call.results.split_count + blockIdx.z;
        if (is_first) store(call.results.softmax + part, float2{peak, total});
        return {call.results.sums + part * width, 1.0f};
    }
};
