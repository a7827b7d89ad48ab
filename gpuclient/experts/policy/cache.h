/* Decides which experts of one size stay in VRAM. It moves no bytes and reads no clock, so a trace replays exactly.
 * One thread at a time. Only cache_create allocates.
 *
 * An item's score is c1 + c32 / 8, where ch counts its uses with a half-life of h tokens. Absent items keep theirs.
 * A slot is empty, holds an item, or is reserved: for a copy on its way, for landing, or for a prompt's workspace.
 *
 * Letting time pass and ranking the victims go through all items, and need none of the new token's uses, so they can
 * run beside its step. Counting those uses, listing their misses and choosing victims then touch only the items
 * concerned. */
#pragma once

#include "base/base.h"

#define CACHE_NONE UINT32_MAX

typedef struct cache cache;

/* All slots start empty. */
cache *cache_create(uint32_t item_count, uint32_t slot_count, error *err);
void cache_destroy(cache *c);

/* Lets `tokens` pass. */
void cache_age(cache *c, uint32_t tokens);
/* Ranks them now. Otherwise the first call that needs a victim does, with the same result. */
void cache_rank_victims(cache *c);
/* Counts a use that happened `tokens_ago`. */
void cache_note_use(cache *c, uint32_t item, uint32_t tokens_ago);
/* Sets the count to where it would settle at a rate of `uses` in `tokens`. */
void cache_expect_uses(cache *c, uint32_t item, uint64_t uses, uint64_t tokens);

/* CACHE_NONE for an absent item. */
uint32_t cache_slot_of(const cache *c, uint32_t item);
uint32_t cache_empty_count(const cache *c);

/* Lists up to `most` absent items, best first: those used since time last passed, or with `any_absent` all of them. */
uint32_t cache_list_absent(cache *c, bool any_absent, uint32_t *items, uint32_t most);
/* Whether an item is worth a copy of its own: there is an empty slot, or it beats the next victim by a margin. */
bool cache_is_worth_copying(cache *c, uint32_t item);

/* Reserves an empty slot, or else that of the lowest score, whose item goes to `*evicted`. Items published since the
 * victims were ranked are safe from it. CACHE_NONE when there is no other. */
uint32_t cache_reserve(cache *c, uint32_t *evicted);
/* Reserves this very slot, and returns the item that it held. */
uint32_t cache_reserve_slot(cache *c, uint32_t slot);
/* Each ends a reservation. */
void cache_publish(cache *c, uint32_t slot, uint32_t item);
void cache_release(cache *c, uint32_t slot);
