/* Copies experts into the cache on QUEUE_FILL, beside the steps, a batch at a time. A batch claims its victims between
 * two steps, so that the second step's table lacks them. Its copies are sent while that step runs. Private to this
 * module. */
#pragma once

#include "backend/backend.h"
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
/* Outside steps, and only when the last batch is finished: sends one for the empty slots, and for what was fetched. */
bool fills_start(fills *f, error *err);
/* Outside steps: waits for the batch, and publishes it. */
bool fills_finish(fills *f, error *err);

/* After a step. It never waits: if the batch has arrived, it publishes that, and claims the victims of the next.
 * Without `may_evict`, only empty slots are filled. */
bool fills_advance(fills *f, bool may_evict, error *err);
/* In each step: adds experts for the empty slots to that batch, and queues it. The slot table stays as it is. */
bool fills_send(fills *f, error *err);
bool fills_are_pending(const fills *f);
