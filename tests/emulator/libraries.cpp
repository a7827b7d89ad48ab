/* cuBLAS and NVML, which the back end finds through dlopen and dlsym. The build renames those two to the ones here. */
#include "emulator/internal.h"
#include "emulator/ptx/library.h"

#include <cublas_v2.h>
#include <immintrin.h>
#include <string.h>
#include <vector>

using namespace emulator;

struct emulated_blas {
    cudaStream_t stream;
    bool has_workspace;
};

namespace {

/* Column-major, with each of `count` columns `length` long. */
struct operand {
    const void *data;
    cudaDataType type;
    size_t length, count, stride;

    void check() const {
        check_device_range(data, ((count - 1) * stride + length) * (type == CUDA_R_16F ? 2 : 4), "cuBLAS");
    }

    std::vector<float> widen() const {
        std::vector<float> values(length * count);
        for (size_t i = 0; i < values.size(); i++) {
            size_t at = i / length * stride + i % length;
            values[i] = type == CUDA_R_16F ? _cvtsh_ss(static_cast<const uint16_t *>(data)[at])
                                           : static_cast<const float *>(data)[at];
        }
        return values;
    }
};

float dot(const float *a, const float *b, size_t count) {
    __m256 sums = _mm256_setzero_ps();
    size_t i = 0;
    for (; i + 8 <= count; i += 8) sums = _mm256_fmadd_ps(_mm256_loadu_ps(a + i), _mm256_loadu_ps(b + i), sums);
    float sum = 0;
    for (; i < count; i++) sum += a[i] * b[i];
    for (int lane = 0; lane < 8; lane++) sum += sums[lane];
    return sum;
}

int nvml_succeed() {
    return 0;
}

int nvml_find(const char *, void **card) {
    *card = &counts;
    return 0;
}

int nvml_measure(void *, void *memory) {
    const uint64_t total_free_used[] = {
        settings.vram_bytes, settings.vram_bytes - MIN(counts.device_bytes, settings.vram_bytes), counts.device_bytes};
    memcpy(memory, total_free_used, sizeof total_free_used);
    return 0;
}

} // namespace

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    *handle = new emulated_blas{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    finish_all_streams();
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, false};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes) {
    check_device_range(workspace, bytes, "cuBLAS");
    handle->has_workspace = true;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_ALLOC_FAILED) return "the resource allocation failed";
    return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid value" : "the call is not emulated";
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form, int m, int n,
                            int k, const void *alpha, const void *a, cudaDataType a_type, int a_stride, const void *b,
                            cudaDataType b_type, int b_stride, const void *beta, void *c, cudaDataType c_type,
                            int c_stride, cublasComputeType_t, cublasGemmAlgo_t) {
    if (!handle->has_workspace) fault("cuBLAS has no workspace, and would take one outside the plan");
    if (a_form != CUBLAS_OP_T || b_form != CUBLAS_OP_N || a_type != b_type || c_type != CUDA_R_32F ||
        *static_cast<const float *>(alpha) != 1.0f || *static_cast<const float *>(beta) != 0.0f) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    if (m < 1 || n < 1 || k < 1 || a_stride < k || b_stride < k || c_stride < m) return CUBLAS_STATUS_INVALID_VALUE;
    if (!load_blas_kernel(a_type == CUDA_R_16F, m, n, k)) return CUBLAS_STATUS_ALLOC_FAILED;
    auto describe = [](const void *data, cudaDataType type, size_t length, size_t count, size_t stride) {
        operand o = {data, type, length, count, stride};
        o.check();
        return o;
    };
    operand left = describe(a, a_type, k, m, a_stride), right = describe(b, b_type, k, n, b_stride);
    operand result = describe(c, c_type, m, n, c_stride);
    if (a == b) return CUBLAS_STATUS_SUCCESS; /* a rehearsal on zeros, which would take the host seconds */
    queue_work(handle->stream, [=] {
        if (settings.journal_path) ptx::write_blas_call();
        if (settings.most_blocks != UINT64_MAX) return;
        std::vector<float> x = left.widen(), y = right.widen();
        for (size_t j = 0; j < right.count; j++) {
            float *column = static_cast<float *>(c) + j * result.stride;
            for (size_t i = 0; i < left.count; i++)
                column[i] = dot(&x[i * left.length], &y[j * left.length], left.length);
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}

extern "C" void *emulator_dlopen(const char *, int) {
    return &settings;
}

extern "C" void *emulator_dlsym(void *, const char *name) {
#define OFFER(symbol, function)                                                                                        \
    if (strcmp(name, #symbol) == 0) return reinterpret_cast<void *>(function)
#define OFFER_AS_NAMED(function) OFFER(function, function)
    OFFER_AS_NAMED(cublasCreate_v2);
    OFFER_AS_NAMED(cublasDestroy_v2);
    OFFER_AS_NAMED(cublasSetStream_v2);
    OFFER_AS_NAMED(cublasSetWorkspace_v2);
    OFFER_AS_NAMED(cublasGetStatusString);
    OFFER_AS_NAMED(cublasGemmEx);
    OFFER(nvmlInit_v2, nvml_succeed);
    OFFER(nvmlShutdown, nvml_succeed);
    OFFER(nvmlDeviceGetHandleByPciBusId_v2, nvml_find);
    OFFER(nvmlDeviceGetMemoryInfo, nvml_measure);
    return nullptr;
}
