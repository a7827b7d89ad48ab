/* The ops behind cuda_ops. Private to this module. */
#pragma once

#include "cuda/cuda.h"

#ifdef __cplusplus
extern "C" {
#endif

#define DECLARE_LAUNCHER(op) __typeof__(*cuda_ops.op) cuda_##op;
// clang-format off
#define CUDA_OPS(X)                                                                                                    \
    X(look_up) X(norm) X(add_norm) X(multiply) X(gate) X(attention) X(deltanet) X(route) X(dispatch) X(predict)          \
    X(copy_experts) X(expert_ffn) X(await_reply) X(merge) X(soft_cap) X(select) X(choose_blocks) X(norm_streams)       \
    X(mix_streams) X(add_ngrams)
// clang-format on
CUDA_OPS(DECLARE_LAUNCHER)

/* cuda_multiply for more tokens than a decode step has. */
void cuda_multiply_in_tiles(const op_batch *batch, const product *products, uint32_t count, activation in);
/* Either launch of cuda_expert_ffn, on tensor cores. False, with nothing queued, for float weights. */
bool cuda_project_on_tensor_cores(const op_batch *batch, const expert_ffn_args *a, bool is_down);
/* The first half of cuda_attention: norms, RoPE and the store. It leaves the finished queries in `q`. */
void cuda_prepare_attention(const op_batch *batch, const attention_layer *layer, float *q, const float *k,
                            const float *v);

#ifdef __cplusplus
}
#endif
