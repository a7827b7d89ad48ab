#include "cuda/launchers.h"

#define TABLE_ENTRY(op) .op = cuda_##op,
const ops cuda_ops = {EACH_OP(TABLE_ENTRY)};

const char *cuda_advice(cudaError_t status) {
    if (status == cudaErrorMemoryAllocation) {
        return "; a larger -fitt leaves more VRAM, and a smaller --pin more pinned RAM";
    }
    if (status == cudaErrorLaunchTimeout) return "; if that happens again, try --step host";
    return "";
}

bool cuda_succeeded(cudaError_t status, const char *doing, error *err) {
    return status == cudaSuccess ||
           error_set(err, "CUDA failed in %s: %s%s", doing, cudaGetErrorString(status), cuda_advice(status));
}

bool cuda_note(cuda_context *c, cudaError_t status, const char *doing) {
    if (status == cudaSuccess) return true;
    if (!c->has_failed) cuda_succeeded(status, doing, &c->failure);
    c->has_failed = true;
    return false;
}
