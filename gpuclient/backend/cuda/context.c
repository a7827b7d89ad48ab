/* Finds the card, creates the context, and measures what that took. */
#include "backend/cuda/internal.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_CARD = 61, OLDEST_CARD_OF_CUDA_13 = 75 };

static bool find_card(bool *is_absent, error *err) {
    int count = 0, driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && count > 0) return true;

    cudaDriverGetVersion(&driver);
    *is_absent = driver == 0 || status == cudaSuccess || status == cudaErrorNoDevice || status == cudaErrorStubLibrary;
    if (*is_absent) return error_set(err, driver ? "no CUDA card is visible" : "no NVIDIA driver is installed");
    if (status != cudaErrorInsufficientDriver) return cuda_succeeded(status, "finding a card", err);
    return error_set(err, "the NVIDIA driver supports CUDA %d.%d, and this build needs CUDA %d: update the driver%s",
                     driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                     driver / 1000 == 12 ? ", or install expert-cuda12" : "");
}

/* The driver is asked, since it alone knows what it can compile from PTX. */
static bool check_code(const char *name, int card, error *err) {
    cudaError_t status = cuda_find_code();
    if (status == cudaErrorUnsupportedPtxVersion) {
        return error_set(err,
                         "%s is sm_%d, and the NVIDIA driver is too old to compile this build's PTX for it: update the "
                         "driver, or build with -DCMAKE_CUDA_ARCHITECTURES=%d",
                         name, card, card);
    }
    if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction) {
        return cuda_succeeded(status, "loading a kernel", err);
    }
    buffer covered = {0};
    for (char *next = (char *)cuda_architectures(); *next; next += *next == ',') {
        buffer_printf(&covered, "%ssm_%ld", covered.size ? ", " : "", strtol(next, &next, 10) / 10);
    }
    error_set(err, "%s is sm_%d, and this build has code only for %s: build with -DCMAKE_CUDA_ARCHITECTURES=%d", name,
              card, covered.failed ? "others" : covered.data, card);
    buffer_free(&covered);
    return false;
}

/* CUDA reports memory only from within a context. NVML, which comes with the driver, needs none. */
static bool read_used_bytes(uint64_t *used_bytes) {
    /* Never closed: the driver may keep threads in it. */
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!nvml) return false;
    int (*start)(void) = dlsym(nvml, "nvmlInit_v2"), (*stop)(void) = dlsym(nvml, "nvmlShutdown");
    int (*find)(const char *, void **) = dlsym(nvml, "nvmlDeviceGetHandleByPciBusId_v2");
    int (*measure)(void *, void *) = dlsym(nvml, "nvmlDeviceGetMemoryInfo");
    if (!start || !stop || !find || !measure || start() != 0) return false;

    char bus[32];
    void *card = NULL;
    struct {
        uint64_t total, free, used;
    } memory = {0};
    bool is_known = cudaDeviceGetPCIBusId(bus, sizeof bus, 0) == cudaSuccess && find(bus, &card) == 0 &&
                    measure(card, &memory) == 0;
    stop();
    *used_bytes = memory.used;
    return is_known;
}

/* The GTX 16 and MX cards are sm_75 with no tensor cores, and only their names tell. */
uint32_t backend_cuda_fast_paths(int generation, const char *name) {
    bool has_tensor_cores = generation >= 75 && !strstr(name, "GTX 16") && !strstr(name, "GeForce MX");
    return FAST_DELTANET | (has_tensor_cores ? FAST_PRODUCTS | FAST_ATTENTION | FAST_SPLITS : 0);
}

/* A wait that spun would hold a core against the daemon, which has a thread on each. */
static bool create_context(cuda_backend *c, error *err) {
    int processor_count = 0, clock_khz = 0;
    cudaError_t status = cudaSetDevice(0);
    if (status == cudaSuccess) status = cudaSetDeviceFlags(cudaDeviceScheduleYield);
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(&processor_count, cudaDevAttrMultiProcessorCount, 0);
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(&clock_khz, cudaDevAttrClockRate, 0);
    c->context.processor_count = (uint32_t)processor_count;
    c->context.clock_khz = (uint32_t)clock_khz;
    return cuda_succeeded(status, "creating the context", err);
}

bool open_card(cuda_backend *c, bool *is_absent, error *err) {
    struct cudaDeviceProp card;
    if (!find_card(is_absent, err) || !cuda_succeeded(cudaGetDeviceProperties(&card, 0), "querying the card", err)) {
        return false;
    }
    snprintf(c->base.description, sizeof c->base.description, "%.127s", card.name);
    int generation = card.major * 10 + card.minor;
    if (generation < OLDEST_CARD) {
        *is_absent = true;
        return error_set(err, "%s is sm_%d, and the kernels need sm_%d", card.name, generation, OLDEST_CARD);
    }
    if (CUDART_VERSION >= 13000 && generation < OLDEST_CARD_OF_CUDA_13) {
        return error_set(err, "%s is sm_%d, and CUDA %d starts at sm_%d: install expert-cuda12, or build with CUDA 12",
                         card.name, generation, CUDART_VERSION / 1000, OLDEST_CARD_OF_CUDA_13);
    }
    c->context.fast_paths = backend_cuda_fast_paths(generation, card.name);
    c->context.processor_shared_bytes = (uint32_t)card.sharedMemPerMultiprocessor;
    /* Every card allows a block 48 KiB, and some drivers are reported to give a lower figure. */
    c->context.block_shared_bytes = MAX((uint32_t)card.sharedMemPerBlockOptin, 48u << 10);
    c->context.reserved_shared_bytes = (uint32_t)card.reservedSharedMemPerBlock;

    uint64_t before_bytes = 0, after_bytes = 0;
    size_t free_bytes, total_bytes;
    bool is_measured = read_used_bytes(&before_bytes);
    if (!create_context(c, err) || !check_code(card.name, generation, err) ||
        !cuda_succeeded(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring memory", err)) {
        return false;
    }
    /* Without a measure, all that is in use counts as ours, which errs on the safe side of a budget. */
    is_measured = is_measured && read_used_bytes(&after_bytes) && after_bytes >= before_bytes;
    c->base.vram_bytes = total_bytes;
    c->generation = generation;
    c->free_without_us_bytes = is_measured ? free_bytes + (after_bytes - before_bytes) : total_bytes;
    return true;
}
