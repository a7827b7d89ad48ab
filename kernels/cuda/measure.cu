/* The kernels that only measure: one keeps the totals, and one reads memory as fast as the card can. */
#include "cuda/kernel.cuh"

namespace {

constexpr uint32_t READ_THREADS = 256, READ_LOADS = 16;
static_assert(sizeof(uint4) * READ_THREADS * READ_LOADS == CUDA_READ_UNIT_BYTES, "a block reads one unit");

/* One thread. */
__global__ void keep_totals(uint32_t *halt, profile_totals *totals, profile_sample sample) {
    bool has_read = !is_halted(halt);
    add_sample(totals, &sample, device_clock_ns(), has_read);
}

/* The store never happens on zeros. It keeps the loads in the program. */
__global__ void __launch_bounds__(READ_THREADS) read_zeros(uint32_t *halt, uint4 *data) {
    if (is_halted(halt)) return;
    uint4 *first = data + static_cast<size_t>(blockIdx.x) * READ_THREADS * READ_LOADS + threadIdx.x;
    uint32_t bits = 0;
#pragma unroll
    for (size_t i = 0; i < READ_LOADS; i++) {
        uint4 chunk = load_once<uint4>(first + i * READ_THREADS);
        bits |= chunk.x | chunk.y | chunk.z | chunk.w;
    }
    if (bits) store(first, bits);
}

} // namespace

void cuda_profile_sample(const op_batch *batch, profile_totals *totals, const profile_sample *sample) {
    launch(batch, "the profile", keep_totals, {1, 1}, totals, *sample);
}

void cuda_read(const op_batch *batch, void *zeros, uint64_t bytes) {
    launch(batch, "a timed read", read_zeros, {static_cast<uint32_t>(bytes / CUDA_READ_UNIT_BYTES), READ_THREADS},
           static_cast<uint4 *>(zeros));
}

bool cuda_kernels_can_start_early(void) {
    cudaFuncAttributes attributes = {};
    return cudaFuncGetAttributes(&attributes, keep_totals) == cudaSuccess && attributes.ptxVersion >= 90;
}
