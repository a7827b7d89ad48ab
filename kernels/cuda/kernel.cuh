/* What every kernel file starts from: the launch helper, halting, and sums across threads. */
#pragma once

#include "cuda/intrinsics.cuh"
#include "cuda/launchers.h"
#include "ops/layer_rules.h"
#include "ops/scratch.h"

constexpr uint32_t WARP = 32, MOST_BLOCK_THREADS = 1024;
/* What any kernel may have of shared memory without asking. */
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;

struct launch_shape {
    dim3 blocks;
    uint32_t threads;
    size_t shared_bytes = 0;
    queue on = QUEUE_MAIN;
};

/* Every kernel takes op_batch.halt first. In decode, one that directly follows another on QUEUE_MAIN may start early,
 * by programmatic dependent launch: see is_halted. */
template <typename... Parameters, typename... Arguments>
void launch(const op_batch *batch, const char *name, void (*kernel)(uint32_t *, Parameters...), launch_shape shape,
            Arguments... arguments) {
    auto *context = static_cast<cuda_context *>(batch->context);
    cudaLaunchConfig_t config = {};
    config.gridDim = shape.blocks;
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = context->streams[shape.on];
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    config.attrs = &early;
    if (shape.on == QUEUE_MAIN) {
        cuda_launch_held(context);
        config.numAttrs = context->can_start_early && context->ends_in_decode_kernel && !batch->is_prefill;
        context->ends_in_decode_kernel = !batch->is_prefill;
    }
    if (shape.shared_bytes > DEFAULT_SHARED_BYTES) {
        int most_bytes = static_cast<int>(context->block_shared_bytes);
        cuda_note(context, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes), name);
    }
    context->launch_count++;
    cuda_note(context, cudaLaunchKernelEx(&config, kernel, batch->halt, arguments...), name);
}

/* On one multiprocessor, as far as shared memory goes. */
inline uint32_t blocks_that_fit(const cuda_context *c, uint32_t shared_bytes) {
    if (shared_bytes > c->block_shared_bytes) return 0;
    return c->processor_shared_bytes / (shared_bytes + c->reserved_shared_bytes);
}

inline bool has_fast_path(const op_batch *batch, uint32_t path) {
    return static_cast<const cuda_context *>(batch->context)->fast_paths & path;
}

inline bool takes_fast_path(const op_batch *batch, uint32_t path) {
    return is_long_ubatch(batch) && has_fast_path(batch, path);
}

/* A grid by runs has a block for each token that may start one, since a graph cannot know which do. */
inline uint32_t most_runs(const op_batch *batch) {
    return batch->is_prefill ? 1 : batch->token_count;
}

template <typename T> T *scratch_at(const op_batch *batch, uint64_t offset) {
    return reinterpret_cast<T *>(static_cast<uint8_t *>(batch->scratch) + offset);
}

ARITH uint32_t least(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

/* Whole warps for `count` items, as far as `most` threads go. */
inline uint32_t threads_for(uint32_t count, uint32_t most) {
    return least(ROUND_UP(count, WARP), most);
}

/* Each thread of a decode kernel calls this once, before it touches global memory or returns, since it waits for the
 * kernel before. A kernel's end thus implies the end of all earlier ones.
 * Only await_reply sets the flag, on QUEUE_MAIN and after all its own blocks have read it. So all threads of a kernel
 * on that queue get the same answer, and none leaves the others at a barrier. */
DEVICE bool is_halted(const uint32_t *halt) {
    follow_earlier_kernel();
    return halt && *halt;
}

/* Sums over each SPAN lanes. Naming all the lanes that call as the team spares the hardware a partial shuffle. */
template <uint32_t TEAM, uint32_t SPAN = TEAM, typename T> DEVICE T team_sum(T value) {
#pragma unroll
    for (uint32_t distance = SPAN / 2; distance; distance /= 2) value += shuffle_xor<TEAM>(value, distance);
    return value;
}

template <uint32_t TEAM, uint32_t SPAN = TEAM> DEVICE float team_max(float value) {
#pragma unroll
    for (uint32_t distance = SPAN / 2; distance; distance /= 2) {
        value = fmaxf(value, shuffle_xor<TEAM>(value, distance));
    }
    return value;
}

/* One value from each warp, in the block's shared memory. A barrier must lie between two reductions. */
struct warp_results {
    float values[MOST_BLOCK_THREADS / WARP];
};

/* Gives lane n the value of warp n, and lanes beyond the block's warps 0. */
DEVICE float gather_warps(float value) {
    float *values = shared_memory<warp_results>().values;
    uint32_t lane = threadIdx.x % WARP;
    if (lane == 0) values[threadIdx.x / WARP] = value;
    sync_block();
    return lane < blockDim.x / WARP ? values[lane] : 0.0f;
}

DEVICE float inverse_rms(float squares, uint32_t width, float epsilon) {
    return norm_factor(squares / static_cast<float>(width), epsilon);
}
