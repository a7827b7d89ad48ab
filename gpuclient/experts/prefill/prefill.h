/* A prompt's experts, span by span and ubatch by ubatch. experts.h has the order of the calls. Private to this
 * module. */
#pragma once

#include "experts/call.h"
#include "experts/miss_paths.h"
#include "experts/slots/slots.h"
#include "experts/source/host_experts.h"

typedef struct prefill prefill;

/* The pointers are borrowed until prefill_destroy. */
typedef struct {
    const experts_config *config;
    miss_paths paths;
    const miss_costs *costs; /* by layer */
    prefill_memory memory;
    backend *backend;
    slots *slots;
    source *source;
    host_experts *host_experts;
    experts_stats *stats;
} prefill_parts;

prefill *prefill_create(const prefill_parts *parts, error *err);
/* Once the device is idle. Gives back what any span has borrowed. */
void prefill_destroy(prefill *p);

bool prefill_gains_from_span(const prefill *p, uint32_t ubatch_count);
/* Returns the workspace, as prefill_resume_span does. */
void *prefill_begin_span(prefill *p, uint32_t token_count, uint64_t workspace_bytes);
bool prefill_begin_ubatch(prefill *p, uint32_t tokens_after);
void prefill_run_layer(prefill *p, const op_batch *batch, const experts_call *call);
void prefill_merge_layer(const prefill *p, const op_batch *batch, const experts_call *call, merge_args merge);
/* Waits for the device, and gives the slots back unless a span is paused. */
bool prefill_finish(prefill *p, error *err);
void prefill_pause_span(prefill *p);
void *prefill_resume_span(prefill *p);
