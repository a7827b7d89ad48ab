/* The blocks of memory that the loader lays out, and the pools of the plan that they appear as. To add one, give it a
 * row here and take from `l->areas[AREA_NAME]` while loading: it is then planned, reported, allocated and locked. */
#pragma once

#include "model/model.h"

/* A row's fields are those of area_rule in areas.c. The plan lists the pools in this order. */
// clang-format off
#define MODEL_AREAS(AREA) \
    AREA(AREA_DENSE, .name = "dense", .memory = ON_DEVICE, .holds_weights = true, .describe = describe_dense) \
    AREA(AREA_HOST_DENSE, .name = "dense", .memory = PINNED, .holds_weights = true, .describe = describe_host_dense) \
    AREA(AREA_DRAFTER, .name = "draft_head", .memory = ON_DEVICE, .holds_weights = true, \
         .detail = "the model's own head, apart from its KV and experts; --spec-type") \
    AREA(AREA_DRAFT_ROWS, .name = "draft_vocabulary", .memory = PINNED, .holds_weights = true, \
         .describe = describe_draft_rows) \
    AREA(AREA_KV, .name = "kv", .choose_memory = memory_of_kv, .is_kv = true, .describe = describe_kv, \
         .is_listed_when_empty = true) \
    AREA(AREA_STATE, .name = "state", .memory = ON_DEVICE, .detail = "recurrent layers, for each slot") \
    AREA(AREA_EMBEDDINGS, .name = "embeddings", .choose_memory = memory_of_embeddings, .holds_weights = true, \
         .measure_in_file = embedding_table_bytes, .describe = describe_embeddings, .is_listed_when_empty = true) \
    AREA(AREA_NGRAM_TABLE, .name = "ngram_table", .memory = IN_FILE, .measure_in_file = ngram_table_bytes, \
         .describe = describe_ngram_table) \
    AREA(AREA_TOKENS, .memory = PINNED) /* no pool of its own: it counts in model_sizes.pinned_bytes */
// clang-format on

#define AREA_NAME(id, ...) id,
typedef enum { MODEL_AREAS(AREA_NAME) AREA_COUNT } area;
#undef AREA_NAME

typedef enum { TIER_VRAM, TIER_RAM, TIER_DAEMON, TIER_FILE, TIER_COUNT } memory_tier;

/* A line of the memory plan. A name occurs once in each tier. */
typedef struct {
    const char *name;
    memory_tier tier;
    uint64_t bytes;
    bool is_pinned, holds_weights, is_kv; /* set for the model's pools only */
    char detail[112];                     /* for a person: what is in it */
} memory_pool;

/* Returns how many pools it wrote. The workspaces are not among them, since prefill's overlaps the expert cache. */
uint32_t model_list_pools(const model *m, memory_pool pools[AREA_COUNT]);

/* ---- For model.c, once the loader has measured the areas. */

bool areas_allocate(model *m, error *err);
/* Frees the areas that the back end does not own. */
void areas_release(model *m);
/* What a load reads from the file: the weights, and the embedding tables whose rows it hashes. */
uint64_t areas_read_bytes(const model *m);
