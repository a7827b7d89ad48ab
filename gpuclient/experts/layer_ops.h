/* The ops that a layer's experts need in decode and in prefill alike. Private to this module. */
#pragma once

#include "experts/call.h"

/* Jobs in device memory, for expert_ffn. */
typedef struct {
    const expert_job *jobs;
    const uint32_t *count;
    uint32_t most_count; /* a bound on *count that the host knows */
    const uint32_t *row_tokens;
    const dispatch_state *copying; /* as in expert_ffn_args */
    const multiply_args *beside;
} job_list;

void take_call_workspace(const op_batch *batch, arena *workspace, experts_call *call);
/* Shows sizing_ops the largest that the ops below can be. */
void size_layer_ops(const op_batch *batch, const experts_call *call);

/* Each fills `ids`, which is [tokens][top_k]: by this layer's router, and by that of the next layer with experts. */
void route_tokens(const op_batch *batch, const experts_call *call, uint32_t *ids);
void predict_next_layer(const op_batch *batch, const experts_call *call, uint32_t *ids);

/* The most jobs in a list that has one for each distinct expert. */
uint32_t most_distinct_jobs(const op_batch *batch, const experts_call *call);
void run_jobs(const op_batch *batch, const experts_call *call, act_fn act, job_list list);
void merge_outputs(const op_batch *batch, const experts_call *call, const float *const *use_outputs, merge_args merge);
