/* How often each expert was used, in this process and in earlier runs, so that a cache starts with the likely ones. It
 * outlives any `experts` that counts in it. The stored counts are only a hint: whatever goes wrong with their file
 * costs a notice. One thread at a time. */
#pragma once

#include "catalog/catalog.h"

typedef struct use_history use_history;

/* One expert's totals in this process, which wrap. Uses count prefill too, and misses only decode. */
typedef struct {
    uint32_t uses, misses;
    bool is_cached;
} expert_uses;

/* Borrows the catalog. Without `is_stored`, no file is ever read or written. */
use_history *use_history_open(const catalog *c, uint32_t top_k, bool is_stored, error *err);
/* Saves first. */
void use_history_close(use_history *h);
/* False when there was nothing new to save. A failure costs a notice, and ends the saving. */
bool use_history_save(use_history *h);
/* Fills [layer][expert], with none cached. */
void use_history_list(const use_history *h, expert_uses *out);

/* ---- For `experts`. */

/* Reads the model's file, on the first call only. Nothing is saved before it, so a run with no cache leaves no file. */
void use_history_load(use_history *h, uint64_t fingerprint);
void use_history_count(use_history *h, uint32_t layer, uint32_t expert, bool is_miss);
/* Both include the earlier runs. */
uint64_t use_history_uses(const use_history *h, uint32_t layer, uint32_t expert);
uint64_t use_history_tokens(const use_history *h, uint32_t layer);
/* What the last cache held when it was destroyed. This is not stored. */
void use_history_set_cached(use_history *h, uint32_t layer, uint32_t expert, bool is_cached);
bool use_history_was_cached(const use_history *h, uint32_t layer, uint32_t expert);
