/* The ops behind cuda_ops. Private to this module. */
#pragma once

#include "cuda/cuda.h"

#ifdef __cplusplus
extern "C" {
#endif

#define DECLARE_LAUNCHER(name) OP_SIGNATURE(cuda_##name, name);
EACH_OP(DECLARE_LAUNCHER)

/* cuda_multiply for more tokens than a decode step has. */
void cuda_multiply_in_tiles(const op_batch *batch, const multiply_args *a);
/* The up or the down launch of cuda_expert_ffn, on tensor cores. False, with nothing queued, for float weights. */
bool cuda_project_on_tensor_cores(const op_batch *batch, const expert_ffn_args *a, bool is_down);
/* The first half of a ubatch's attention: norms, RoPE and the store. It leaves the finished queries in `q`. */
void cuda_prepare_attention(const op_batch *batch, const attention_layer *layer, float *q, const float *k,
                            const float *v);

#ifdef __cplusplus
}
#endif
