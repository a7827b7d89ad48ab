/* Decides which experts are in RAM when not all fit, and which to read next. It reads nothing itself: reader threads
 * ask it for work. Any thread may call it. */
#pragma once

#include "catalog/catalog.h"

typedef struct tier tier;

/* A layer's part of the RAM at start-up: its first `count` experts, one after another from `offset`. */
typedef struct {
    uint32_t count;
    uint64_t offset;
} layer_share;

typedef struct {
    uint64_t ram_hits, disk_misses, hinted_reads, hinted_hits;
} tier_totals;

typedef struct {
    uint32_t layer, expert;
    uint8_t *to;
} tier_read;

/* `shares`, one for each layer, says what `memory` holds at first. Each of those experts' ranges becomes a slot, which
 * any expert of the same size may take later. At most `most_hinted` reads run on hints at once. */
tier *tier_create(const catalog *c, uint8_t *memory, const layer_share *shares, uint32_t most_hinted, error *err);
void tier_destroy(tier *t);
tier_totals tier_report(tier *t);

/* For requests. store.h describes these, as store_expect and so on. */
void tier_expect(tier *t, uint32_t layer, const uint32_t *experts, uint32_t count);
void tier_hint(tier *t, uint32_t layer, uint32_t expert);
bool tier_hold(tier *t, uint32_t layer, uint32_t expert, bool may_wait);
const uint8_t *tier_peek(tier *t, uint32_t layer, uint32_t expert);
const uint8_t *tier_await(tier *t, uint32_t layer, uint32_t expert, error *err);
void tier_release(tier *t, uint32_t layer, uint32_t expert);

/* Waits for a read to do: one that a request waits for, or else a hinted one. False after tier_stop. */
bool tier_begin_read(tier *t, tier_read *read);
/* `failure` is NULL after a success. */
void tier_end_read(tier *t, const tier_read *read, const error *failure);
void tier_stop(tier *t);
