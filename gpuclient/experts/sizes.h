/* The experts' settings, and the memory that they take. Pure functions, for the plan. */
#pragma once

#include "catalog/catalog.h"
#include "experts/stats.h"

enum { MOST_POOLS = 32 };

typedef enum { MISS_AUTO, MISS_COPY, MISS_COMPUTE } miss_mode;
typedef enum { PREFETCH_AUTO, PREFETCH_ON, PREFETCH_OFF } prefetch_mode;

typedef struct use_history use_history;

/* The slots for all experts of one size. */
typedef struct {
    uint64_t slot_bytes;
    uint32_t layer_count, landing_slots, cache_slots;
} pool_size;

typedef struct {
    const catalog *catalog;
    uint32_t top_k;
    uint32_t step_tokens, ubatch_tokens; /* the most in a decode step, and in a ubatch of a prompt */
    act_fn acts[MOST_LAYERS];            /* of each layer's experts */
    miss_mode miss;
    prefetch_mode prefetch;
    /* No slots: the CPU computes on the host experts, or leaves all to a daemon that shares none. */
    bool reads_in_place;
    bool is_remote;     /* some daemon is reached over a network */
    uint64_t pin_bytes; /* the most of the host experts to pin. At 0 they are not mapped, and FETCH brings each copy */

    uint32_t pool_count;
    pool_size pools[MOST_POOLS];
    uint64_t spare_bytes; /* after the cache, for a prefill workspace that is larger than the cache */

    /* The plan leaves these to the engine. */
    use_history *history;      /* borrowed until experts_destroy */
    experts_stats totals;      /* to go on counting from */
    bool degrades_predictions; /* to the quality of a trained model's, for measuring on a twin */
} experts_config;

typedef struct {
    uint64_t landing_bytes, cache_bytes, table_bytes; /* on the device */
    uint64_t pinned_bytes, heap_bytes;
    uint32_t cache_slots;
    uint32_t step_kernels;  /* at most, beyond those that would run if every expert were a hit */
    uint32_t layer_kernels; /* one layer's part of those */
} experts_sizes;

/* Fills in the pools, with their landing slots and an empty cache. */
bool experts_list_pools(experts_config *config, error *err);
/* Gives each layer the same share of its experts: `per_layer` of them, or what `bytes` can hold. */
void experts_size_cache_by_count(experts_config *config, uint32_t per_layer);
void experts_size_cache_by_bytes(experts_config *config, uint64_t bytes);
experts_sizes experts_measure(const experts_config *config);
/* The ballast is pinned while the host experts are being pinned, and then left to the driver. */
uint64_t experts_ballast_bytes(const catalog *c);
/* False where prefill never moves an expert, and so has no use for spans. */
bool experts_copy_in_prefill(const experts_config *config);
