/* The ops behind ref_ops. Private to this module. */
#pragma once

#include "ref/ref.h"

/* out = in / sqrt(mean(in^2) + epsilon) * weight, where `weight` may be NULL. */
void ref_normalise(float *out, const float *in, const float *weight, uint32_t width, float epsilon);

/* RoPE on one head. */
void ref_rotate(const attention_layer *layer, float *head, uint32_t position);
/* Keeps `best` in descending order. It starts as zeros, below every ranking key. */
void ref_offer(uint64_t *best, uint32_t count, uint64_t key);

void ref_attention(const op_batch *batch, activation out, const attention_layer *layer, float *q, const float *k,
                   const float *v);
void ref_deltanet(const op_batch *batch, activation out, const deltanet_layer *layer, const deltanet_inputs *in);
void ref_choose_blocks(const op_batch *batch, const block_choice *out, const index_layer *layer, float *q,
                       const float *k);
void ref_norm_streams(const op_batch *batch, activation out, const streams_args *args);
void ref_mix_streams(const op_batch *batch, activation out, const float *streams, const float *gates, uint32_t count);
void ref_copy_experts(const op_batch *batch, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes,
                      uint32_t layer);
