/* The ops behind cuda_ops. Private to this module. */
#pragma once

#include "cuda/cuda.h"

#ifdef __cplusplus
extern "C" {
#endif

#define DECLARE_LAUNCHER(name) OP_SIGNATURE(cuda_##name, name);
EACH_OP(DECLARE_LAUNCHER)

/* The first half of a ubatch's attention: norms, RoPE and the store. It leaves the finished queries in `q`. */
void cuda_prepare_attention(const op_batch *batch, const attention_layer *layer, float *q, const float *k,
                            const float *v);

#ifdef __cplusplus
}
#endif
