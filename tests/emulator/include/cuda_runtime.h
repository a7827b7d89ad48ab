/* CUDA's additions to C++: qualifiers, vector types, a thread's indices and the launch. */
#pragma once

#include "emulator/threads.h"

#include <math.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's */
#define __CUDA_ARCH_LIST__ 860, 900
#define __global__
#define __launch_bounds__(...)
/* NOLINTEND(bugprone-reserved-identifier) */

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) uint2 {
    uint32_t x, y;
};

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

namespace emulator {

template <typename T> void clear_padding([[maybe_unused]] T &value) {
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&value);
#endif
}

/* Padding may hold half of an old address, so only a compiler that can clear it looks for host addresses. */
template <typename T> void check_argument([[maybe_unused]] T argument) {
#if __has_builtin(__builtin_clear_padding)
    clear_padding(argument);
    if (alignof(T) >= alignof(void *)) check_addresses(&argument, sizeof argument);
#endif
}

template <typename... Parameters> struct bound_kernel {
    /* The arguments are copied now, so a graph keeps them as they were. */
    static cudaError_t launch(const cudaLaunchConfig_t &config, void (*kernel)(Parameters...),
                              Parameters... arguments) {
        (check_argument(arguments), ...);
        argument_list list;
        (list.add(&arguments, sizeof(Parameters), alignof(Parameters)), ...);
        return queue_kernel(config, reinterpret_cast<const void *>(kernel), std::move(list),
                            [=] { kernel(arguments...); });
    }
};

} // namespace emulator

template <typename Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, Kernel *kernel) {
    return cudaFuncGetAttributes(attributes, reinterpret_cast<const void *>(kernel));
}

template <typename Kernel> cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute attribute, int value) {
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), attribute, value);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
    return emulator::bound_kernel<Parameters...>::launch(*config, kernel, arguments...);
}
