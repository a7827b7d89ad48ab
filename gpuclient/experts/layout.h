/* Where each part's tables and buffers lie, in device and in pinned memory. Private to this module. */
#pragma once

#include "experts/sizes.h"
#include "ops/dispatch.h"
#include "ops/small_copies.h"
#include "wire/wire.h"

enum { MOST_STAGING_SLOTS = 8, PROBED_ROWS = 16 };

/* An address or NULL for each [layer][expert]. The host writes its own table, and the device's follows that. */
typedef struct {
    const uint8_t **host, **device;
} address_table;

/* Pinned. */
typedef struct {
    float *request_inputs, *reply_rows; /* request_row_count rows each */
    uint8_t *fetch_staging;             /* staging_slot_count experts */
} source_memory;

typedef struct {
    address_table addresses; /* of the pinned experts, as the device sees them */
    uint8_t *staging;        /* pinned; staging_slot_count experts */
} host_experts_memory;

/* From `halt` up to `routes` goes to the device before a step, and from `halt` up to `end` comes back after it. */
typedef struct {
    uint32_t *halt;
    landing_ring *rings; /* one for each pool */
    uint32_t *routes;    /* [layer][step_tokens * top_k] */
    uint8_t *end;
    dispatch_state *dispatch;
} step_tables;

/* All but `device` is pinned. */
typedef struct {
    step_tables host, device;
    mailbox *box;
    uint8_t *staging;   /* NULL unless a miss that is not pinned may be copied */
    uint32_t *hint_ids; /* [tokens][top_k], predicted for the next layer with experts after the mailbox's */
} decode_memory;

/* What the host works out for a layer of a ubatch, laid out alike in pinned memory and in the workspace. */
typedef struct {
    uint32_t *group_job_counts, *row_tokens;
    expert_job *jobs;
    const float **use_outputs;
    uint64_t bytes;
} prefill_tables;

/* Pinned. */
typedef struct {
    uint32_t *ids;  /* [tokens][top_k] */
    float *weights; /* the same */
    wire_weighted_use *summed_uses;
    void *tables;
} prefill_memory;

typedef struct {
    address_table cached;  /* under reads_in_place, the very table of the host experts */
    table_changes changes; /* to `cached`, with room for all of it; none under reads_in_place */
    source_memory source;
    host_experts_memory host_experts;
    decode_memory decode;
    prefill_memory prefill;
} experts_memory;

experts_memory lay_out_experts(const experts_config *config, arena *device, arena *pinned);
prefill_tables lay_out_prefill_tables(void *base, uint32_t use_count, uint32_t expert_count);

/* In one layer of a step. */
uint32_t most_distinct_experts(const experts_config *config);
uint32_t most_predictions(const experts_config *config);
uint32_t staging_slot_count(const experts_config *config);
uint32_t request_row_count(const experts_config *config);
