/* The grid of a ubatch's attention: groups of queries, by KV heads, by splits of the keys.
 *
 * A ubatch with too few groups to fill a large card divides each group's keys evenly. The splits follow from the layer
 * and from the ubatch's position and length, and not from the card. */
#pragma once

#include "cuda/attention_call.cuh"
#include "cuda/watchdog.h"

/* On tensor cores weights go up to 2^10, which keeps those of a long tail of keys out of f16's subnormals. */
constexpr float WEIGHT_EXPONENT = 10.0f;

/* The block's share of its group's keys, from `first` to `last`. Splits meet at multiples of SPLIT_UNIT. */
struct prefill_split {
    uint32_t start, end;

    DEVICE prefill_split(uint32_t first, uint32_t last) {
        uint32_t skipped = first / SPLIT_UNIT, units = last / SPLIT_UNIT + 1 - skipped;
        start = blockIdx.z ? (skipped + units * blockIdx.z / gridDim.z) * SPLIT_UNIT : first;
        end = least((skipped + units * (blockIdx.z + 1) / gridDim.z) * SPLIT_UNIT, last + 1);
    }
};

/* Even the first token has SPLIT_KEYS for each, so no split is empty. */
inline uint32_t prefill_split_count(const op_batch *batch, const attention_layer &l, uint32_t group_count) {
    uint32_t keys = batch->first.position + 1;
    if (l.window) keys = least(keys, l.window);
    if (l.choice.lists) keys = least(keys, l.choice.most_blocks * l.choice.block_tokens);
    uint32_t wanted = DIVIDE_UP(PREFILL_BLOCKS, group_count * l.kv_head_count);
    return MAX(least(wanted, keys / SPLIT_KEYS), 1u);
}

/* Calls `launch_groups(blocks, results, end_group)` for each launch that the watchdog allows, and merges any splits.
 * The last queries see the most keys, so they start first. */
template <typename Launch>
void for_each_launch_of_queries(const op_batch *batch, activation out, const attention_call &c, uint32_t group_count,
                                uint32_t block_queries, double rate, Launch launch_groups) {
    split_results results = split_results_in(batch, c.layer, prefill_split_count(batch, c.layer, group_count));
    uint32_t most_groups = query_groups_per_launch(batch, c.layer, block_queries, results.split_count, rate);
    for (uint32_t end = group_count; end; end -= least(end, most_groups)) {
        launch_groups(dim3(least(end, most_groups), c.layer.kv_head_count, results.split_count), results, end);
    }
    if (results.split_count > 1) merge_attention(batch, out, c, results);
}
