/* A kernel's launch, as far as it is the same for its source and for its PTX. */
#include "emulator/internal.h"
#include "emulator/ptx/library.h"

#include <map>

using namespace emulator;

namespace {

bool is_between(uint32_t value, uint32_t most) {
    return value >= 1 && value <= most;
}

/* Of the kernels that asked for more than the default. */
std::map<const void *, size_t> shared_limits;

} // namespace

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int value) {
    cudaDeviceProp card;
    cudaGetDeviceProperties(&card, 0);
    if (static_cast<size_t>(value) > card.sharedMemPerBlockOptin) return cudaErrorInvalidValue;
    shared_limits[kernel] = value;
    return cudaSuccess;
}

void argument_list::add(const void *argument, size_t size, size_t alignment) {
    const auto *start = static_cast<const uint8_t *>(argument);
    bytes.resize(ROUND_UP(bytes.size(), alignment));
    bytes.insert(bytes.end(), start, start + size);
    ends.push_back(bytes.size());
}

void emulator::for_each_block(dim3 grid, const std::function<void(dim3)> &run_block) {
    uint64_t count = MIN(static_cast<uint64_t>(grid.x) * grid.y * grid.z, settings.most_blocks);
    bool is_reversed = choose_below(2);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t n = is_reversed ? count - 1 - i : i;
        run_block(dim3(n % grid.x, n / grid.x % grid.y, n / grid.x / grid.y));
    }
}

cudaError_t emulator::queue_launch(const cudaLaunchConfig_t &config, work run) {
    bool is_early = config.numAttrs > 0;
    counts.kernel_launches++;
    auto counted = [is_early, run = std::move(run)] {
        reset_wait();
        if (++counts.kernels_run == settings.loss_kernel) return lose_context(cudaErrorIllegalAddress);
        counts.early_starts += is_early;
        run();
    };
    return queue_work(config.stream, std::move(counted), is_early ? work_kind::EARLY_KERNEL : work_kind::KERNEL);
}

cudaError_t emulator::queue_kernel(const cudaLaunchConfig_t &config, const void *kernel, argument_list arguments,
                                   work body) {
    dim3 grid = config.gridDim, threads = config.blockDim;
    if (!is_between(grid.x, INT32_MAX) || !is_between(grid.y, UINT16_MAX) || !is_between(grid.z, UINT16_MAX) ||
        !is_between(threads.x, MOST_THREADS) || threads.y != 1 || threads.z != 1) {
        return cudaErrorInvalidConfiguration;
    }
    size_t shared_limit = shared_limits.count(kernel) ? shared_limits[kernel] : DEFAULT_SHARED_LIMIT;
    if (config.dynamicSmemBytes > shared_limit) return cudaErrorInvalidValue;
    if (settings.ptx_folder) return ptx::queue_kernel(config, kernel, std::move(arguments));
    return queue_launch(config, [config, kernel, body = std::move(body)] { run_on_fibers(config, kernel, body); });
}
