/* What a real driver does to a program: it takes memory of its own, and may lose the context. */
#include "emulator/internal.h"

#include <set>
#include <tuple>
#include <unistd.h>

using namespace emulator;

namespace {

/* The sizes in VRAM are those reported of NVIDIA's driver, except cuBLAS's, which is a guess. */
constexpr uint64_t ALLOCATION_UNIT_BYTES = 2 * MIB, GRAPH_KERNEL_BYTES = 10 * KIB, BLAS_KERNEL_BYTES = 128 * KIB;
constexpr uint64_t PAGE_ENTRY_BYTES = 8, GRAPH_KERNEL_PINNED_BYTES = 256;

cudaError_t loss = cudaSuccess;
std::set<std::tuple<bool, int, int, int>> blas_kernels;

} // namespace

bool emulator::take_vram(uint64_t bytes) {
    if (!settings.spills && counts.device_bytes + bytes > settings.vram_bytes) return false;
    counts.device_bytes += bytes;
    counts.peak_device_bytes = MAX(counts.peak_device_bytes, counts.device_bytes);
    return true;
}

bool emulator::take(cost c) {
    if (c.pinned_bytes > settings.pin_limit_bytes - MIN(counts.pinned_bytes, settings.pin_limit_bytes)) return false;
    if (!take_vram(c.vram_bytes)) return false;
    counts.pinned_bytes += c.pinned_bytes;
    return true;
}

void emulator::give_back(cost c) {
    counts.device_bytes -= c.vram_bytes;
    counts.pinned_bytes -= c.pinned_bytes;
}

cost emulator::cost_of_allocation(uint64_t bytes) {
    /* Small allocations share a unit. */
    bool is_rounded = settings.has_driver_costs && bytes > ALLOCATION_UNIT_BYTES / 2;
    return {is_rounded ? ROUND_UP(bytes, ALLOCATION_UNIT_BYTES) : bytes, 0};
}

cost emulator::cost_of_pinning(uint64_t bytes, bool is_registered) {
    return {settings.has_driver_costs ? bytes / PAGE_BYTES * PAGE_ENTRY_BYTES : 0,
            is_registered || counts.pinned_bytes ? bytes : 0};
}

cost emulator::cost_of_graph(uint64_t kernel_count) {
    return {settings.has_driver_costs ? kernel_count * GRAPH_KERNEL_BYTES : 0,
            counts.pinned_bytes ? kernel_count * GRAPH_KERNEL_PINNED_BYTES : 0};
}

bool emulator::load_blas_kernel(bool is_half, int rows, int tokens, int columns) {
    std::tuple kernel = {is_half, rows, __builtin_clz(tokens - 1), columns};
    if (!settings.has_driver_costs || blas_kernels.count(kernel)) return true;
    if (!take_vram(BLAS_KERNEL_BYTES)) return false;
    blas_kernels.insert(kernel);
    return true;
}

void emulator::unload_blas_kernels() {
    give_back({blas_kernels.size() * BLAS_KERNEL_BYTES, 0});
    blas_kernels.clear();
}

void emulator::lose_context(cudaError_t cause) {
    if (loss == cudaSuccess) loss = cause;
}

cudaError_t emulator::context_status() {
    if (settings.loss_file && access(settings.loss_file, F_OK) == 0) lose_context(cudaErrorIllegalAddress);
    return loss;
}
