/* What the daemons give: an expert's bytes, or its outputs. It makes no calls to the device, so the mailbox thread may
 * use it; one thread at a time. Every request for a step or a ubatch goes through here, and holds back the fetcher.
 * Private to this module. */
#pragma once

#include "experts/daemons/fleet.h"
#include "experts/layout.h"
#include "experts/policy/costs.h"
#include "experts/source/fetcher.h"

typedef struct source source;

/* Maps the host experts, where the daemon shares them and --pin allows. All pointers are borrowed until source_close.
 */
source *source_open(const experts_config *config, fleet *daemons, const source_memory *memory, error *err);
/* Stops the fetcher, and takes the reply to a request that is still open, so that the fleet can be used again. */
void source_close(source *s);

/* The host experts; all zeros unless they are mapped. */
region source_mapping(const source *s);
bool source_is_local(const source *s, uint32_t layer);
bool source_has_same_daemon(const source *s, uint32_t layer, uint32_t other_layer);

/* From the mapping, or by FETCH. */
bool source_read_expert(source *s, uint32_t layer, uint32_t expert, uint8_t *to, error *err);

/* ---- Arithmetic, one request at a time. Both buffers are pinned, and have request_row_count rows. */

float *source_inputs(const source *s);
float *source_outputs(const source *s);
/* Fills in the request's activation, and sends the inputs of its tokens. The end leaves an output for each use. */
bool source_begin_compute(source *s, wire_compute *request, error *err);
bool source_end_compute(source *s, error *err);
/* Leaves a weighted sum for each token. `uses` is sorted by expert. */
bool source_compute_sums(source *s, uint32_t layer, const wire_weighted_use *uses, uint32_t use_count,
                         uint32_t token_count, error *err);

/* ---- The fetcher. */

/* `costs` is by layer. */
bool source_start_fetcher(source *s, const miss_costs *costs, error *err);
/* NULL unless it was started. */
fetcher *source_fetcher(const source *s);
/* Keeps the fetcher to its slow pace, as a request does. */
void source_expect_requests(source *s);
