/* The device's slots for experts: a pool for each size of expert, with its landing ring and its policy. It carries out
 * the policy's decisions between steps, and moves no weights itself. The table of cached experts lists only finished
 * copies, and a slot leaves the table before anything overwrites it. Private to this module. */
#pragma once

#include "experts/layout.h"
#include "experts/stats.h"

typedef struct slots slots;

typedef struct {
    uint32_t layer, expert;
} expert_id;

/* `memory` holds the landing slots, the cache and the spare bytes. All pointers are borrowed for the slots' life. */
slots *slots_create(const experts_config *config, uint8_t *memory, address_table cached, table_changes changes,
                    experts_stats *stats, error *err);
void slots_destroy(slots *s);

uint32_t slots_pool_count(const slots *s);
uint32_t slots_pool_of(const slots *s, uint32_t layer);

/* ---- The table: for each expert of a layer, its address in the cache, or NULL. */

const uint8_t *const *slots_cached(const slots *s, uint32_t layer);
const uint8_t *const *slots_cached_on_device(const slots *s, uint32_t layer);
/* Before a step, which brings them to the device: completes the list of changes. The table must then stay as it is
 * until the step has ended. */
void slots_stage_changes(slots *s);
/* After a step that has succeeded. One that failed may not have made them, so the next makes them again. */
void slots_clear_changes(slots *s);

/* ---- What the policy is told; see policy/cache.h. */

void slots_age(slots *s, uint32_t tokens);
void slots_rank_victims(slots *s);
void slots_note_use(slots *s, expert_id id, uint32_t tokens_ago);
void slots_expect_uses(slots *s, expert_id id, uint64_t uses, uint64_t tokens);

/* ---- The landing rings. An index goes round and round its ring. */

uint32_t slots_landing_count(const slots *s, uint32_t layer);
uint8_t *slots_landing(const slots *s, uint32_t layer, uint32_t index);
/* A landing slot that can hold any layer's expert; NULL where there are no slots. */
uint8_t *slots_scratch(const slots *s, uint32_t index);
/* Before a step: lists a pool's landing slots, with no owners. */
void slots_list_ring(const slots *s, uint32_t pool, landing_ring *ring);
/* After a step, with each pool's ring as the device left it: keeps the misses that have landed. */
void slots_admit_landed(slots *s, const landing_ring *rings);

/* ---- Fills. */

enum { MOST_FILLS = 32 };

/* A slot that is reserved for a copy on its way. */
typedef struct {
    expert_id id;
    uint32_t slot;
    uint8_t *address;
} slot_claim;

/* FOR_EMPTY_SLOTS searches all of a pool's experts, and lists so few that their claims evict nothing. FOR_VICTIMS lists
 * the recent misses, once the pool has no empty slot. */
typedef enum { FOR_EMPTY_SLOTS, FOR_VICTIMS } fill_target;

/* Up to `most` of MOST_FILLS absent experts, best first. */
uint32_t slots_list_wanted(slots *s, uint32_t pool, fill_target target, expert_id *ids, uint32_t most);
/* Whether the expert is absent, and has earned a copy of its own. If so, slots_claim may follow. */
bool slots_is_worth_copying(slots *s, expert_id id);
slot_claim slots_claim(slots *s, expert_id id);
/* Each ends a claim: the first once the copy has finished. */
void slots_publish(slots *s, slot_claim claim);
void slots_abandon(slots *s, slot_claim claim);

/* ---- Lending to prefill, only while no slot is claimed. */

uint64_t slots_lendable_bytes(const slots *s);
/* Evicts what lies in the memory's last `bytes`, and returns their start. */
uint8_t *slots_lend(slots *s, uint64_t bytes);
void slots_reclaim(slots *s);
