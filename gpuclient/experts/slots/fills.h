/* Copies experts into the cache on QUEUE_FILL, beside the steps, a batch at a time. Private to this module. */
#pragma once

#include "experts/slots/slots.h"
#include "experts/source/host_experts.h"

typedef struct fills fills;

/* All pointers are borrowed for the fills' life. */
fills *fills_create(const catalog *c, backend *b, slots *cache, source *from, host_experts *host, experts_stats *stats,
                    error *err);
/* Gives up a batch that was not finished. */
void fills_destroy(fills *f);

/* At start-up, with a progress bar. The stats leave these copies out. */
bool fills_fill_empty_cache(fills *f, uint64_t cache_bytes, error *err);
/* Only when the last batch is finished. Without `may_evict`, only empty slots are filled. */
bool fills_start(fills *f, bool may_evict, error *err);
/* Waits for the batch, and publishes it. */
bool fills_finish(fills *f, error *err);
/* Never waits: if the batch has arrived, publishes it and starts the next. */
bool fills_advance(fills *f, bool may_evict, error *err);
bool fills_are_pending(const fills *f);
