/* Caps the logits, a thread each. blockIdx.x is the token. */
#include "cuda/kernel.cuh"

namespace {

constexpr uint32_t THREADS = 128;

__global__ void cap_logits(uint32_t *halt, float *logits, uint32_t vocabulary, float cap) {
    uint32_t id = blockIdx.y * THREADS + threadIdx.x;
    if (is_halted(halt) || id >= vocabulary) return;
    float *logit = logits + static_cast<size_t>(blockIdx.x) * vocabulary + id;
    *logit = capped_logit(*logit, cap);
}

} // namespace

void cuda_soft_cap(const op_batch *batch, const soft_cap_args *a) {
    launch(batch, "soft_cap", cap_logits, {{batch->token_count, DIVIDE_UP(a->vocabulary, THREADS)}, THREADS}, a->logits,
           a->vocabulary, a->cap);
}
