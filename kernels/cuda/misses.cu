/* Copies predicted and staged experts across the link. A miss that is demanded is copied by products_streamed.cu. */
#include "cuda/kernel.cuh"

namespace {

/* Bound by the link. 128 KiB in flight covers its latency, and so few threads leave the card to the hits. */
constexpr uint32_t COPY_BLOCKS = 16, COPY_THREADS = 128, COPY_LOADS = 4;

/* A halt at this layer or a later one may come while the kernel runs, and must not stop any of its threads. */
__global__ void __launch_bounds__(COPY_THREADS)
    copy_listed(uint32_t *halt, const dispatch_state *state, uint32_t list, uint64_t bytes, uint32_t layer) {
    follow_earlier_kernel();
    uint32_t halted = halt ? load_fresh<uint32_t>(halt) : 0;
    if (halted && halted <= layer) return;
    constexpr uint64_t STRIDE = sizeof(uint4) * COPY_BLOCKS * COPY_THREADS;
    uint64_t first = (blockIdx.x * COPY_THREADS + threadIdx.x) * sizeof(uint4);
    for (uint32_t n = 0, count = state->copy_counts[list]; n < count; n++) {
        expert_copy copy = state->copies[list][n];
        for (uint64_t at = first; at < bytes; at += COPY_LOADS * STRIDE) {
            uint4 chunks[COPY_LOADS] = {};
#pragma unroll
            for (uint32_t i = 0; i < COPY_LOADS; i++) {
                if (at + i * STRIDE < bytes) chunks[i] = load_fresh<uint4>(copy.from + at + i * STRIDE);
            }
#pragma unroll
            for (uint32_t i = 0; i < COPY_LOADS; i++) {
                if (at + i * STRIDE < bytes) store(copy.to + at + i * STRIDE, chunks[i]);
            }
        }
    }
}

} // namespace

void cuda_copy_experts(const op_batch *batch, const copy_experts_args *a) {
    launch(batch, "copy_experts", copy_listed, {COPY_BLOCKS, COPY_THREADS, 0, a->on}, a->state, a->list, a->bytes,
           a->layer);
}
