/* Decode's attention has few queries, so it splits the keys at multiples of SPLIT_KEYS, a block each, and a second
 * kernel merges the splits. The grid covers a full cache, and idle blocks exit. The order of every sum follows from the
 * layer and the position alone. */
#pragma once

#include "cuda/attention_call.cuh"

/* [tokens][heads][split_count], where a token's first split is the one that holds its first visible key. */
struct split_results {
    float *sums;
    float2 *softmax; /* peak and total */
    uint32_t split_count;

    DEVICE size_t first_of(const attention_call &c, size_t token, uint32_t head) const {
        return (token * c.layer.head_count + head) * split_count;
    }
};

/* A block's share, in a grid of splits by sets of `rows` query heads by tokens. An idle block has no keys. */
struct key_split {
    token_position where;
    query_range queries;
    uint32_t start, count;

    DEVICE key_split(const attention_call &c, uint32_t rows) : where(c.positions[blockIdx.z]) {
        uint32_t first = first_visible_key(where.position, c.layer.window);
        uint32_t last = last_key(&c.layer.choice, where.position);
        uint32_t boundary = (first / SPLIT_KEYS + blockIdx.x) * SPLIT_KEYS;
        start = blockIdx.x ? boundary : first;
        count = start > last ? 0 : least(boundary + SPLIT_KEYS, last + 1) - start;
        uint32_t sets = DIVIDE_UP(c.group, rows), skipped = blockIdx.y % sets * rows;
        queries = {blockIdx.y / sets, blockIdx.z * c.group + skipped, least(c.group - skipped, rows)};
    }

    /* Keys past the split repeat its last. */
    DEVICE uint32_t cache_row(const attention_layer &l, uint32_t key) const {
        return key_position(&l.choice, blockIdx.z, start + least(key, count - 1)) % l.kv.capacity;
    }

    DEVICE size_t part(const attention_call &c, const split_results &results, uint32_t row) const {
        return results.first_of(c, blockIdx.z, queries.head(c, row)) + blockIdx.x;
    }
};

inline dim3 split_grid(const op_batch *batch, const attention_call &c, const split_results &results, uint32_t rows) {
    return {results.split_count, c.layer.kv_head_count * DIVIDE_UP(c.group, rows), batch->token_count};
}

/* For a cache of halves. */
void attend_to_splits_on_tensor_cores(const op_batch *batch, const attention_call &c, const split_results &results);
