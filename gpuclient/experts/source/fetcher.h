/* A thread that brings experts for the cache into staging, on connections of its own, and makes no CUDA calls. While
 * requests are being made it moves small chunks, starts none while a request is open, and leaves the link idle for most
 * of the time: so a request finds at most one chunk ahead of it. Private to this module.
 *
 * An order is placed, arrives in staging, is taken for a copy to the device, and ends with the next fetcher_recycle,
 * which may come only once that copy has finished. */
#pragma once

#include "experts/daemons/fleet.h"
#include "experts/policy/costs.h"

typedef struct fetcher fetcher;

/* All is borrowed until fetcher_destroy. */
typedef struct {
    const catalog *catalog;
    fleet *daemons;          /* for its background connections alone */
    const miss_costs *costs; /* by layer */
    uint8_t *staging;
    uint32_t slot_count; /* each for the largest expert; up to MOST_STAGING_SLOTS */
} fetcher_config;

typedef struct {
    uint32_t layer, expert;
    uint8_t *staging;
} fetched_expert;

fetcher *fetcher_create(const fetcher_config *config, error *err);
void fetcher_destroy(fetcher *f);
/* Does nothing for an expert that is ordered already. False when there is no room. */
bool fetcher_order(fetcher *f, uint32_t layer, uint32_t expert);
bool fetcher_take(fetcher *f, fetched_expert *arrived);
/* Fails once a fetch has failed. */
bool fetcher_recycle(fetcher *f, error *err);
uint32_t fetcher_order_count(fetcher *f);
/* From the thread that holds the connections for requests. */
void fetcher_give_way(fetcher *f, bool has_open_request);
