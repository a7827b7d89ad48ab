/* Bringing bytes from global to shared memory, in aligned chunks of 16. */
#pragma once

#include "cuda/kernel.cuh"

#include <utility>

constexpr uint32_t CHUNK_BYTES = sizeof(uint4);

/* For a layout of shared memory that the launcher chose. `offset` is whole chunks. */
template <typename T> DEVICE T *shared_at(uint32_t offset) {
    return reinterpret_cast<T *>(&shared_memory<uint4>() + offset / CHUNK_BYTES);
}

template <typename Action, uint32_t... I>
DEVICE void for_each_of(std::integer_sequence<uint32_t, I...>, Action action) {
    (action(std::integral_constant<uint32_t, I>()), ...);
}

/* A loop whose index is a constant, as an instruction's offset must be. */
template <uint32_t COUNT, typename Action> DEVICE void for_each_constant(Action action) {
    for_each_of(std::make_integer_sequence<uint32_t, COUNT>(), action);
}

/* Chunk `first` and every STRIDEth after it, up to COUNT of them and below `end`, as `first` is. They land by the
 * thread's next finish_copies. A card that copies through registers asks for all before it waits for any. */
template <uint32_t COUNT, uint32_t STRIDE>
DEVICE void start_copies(uint4 *to, const uint4 *from, uint32_t first, uint32_t end) {
    to += first;
    from += first;
    if constexpr (HAS_ASYNC_COPIES) {
        for_each_constant<COUNT>([&](auto i) {
            constexpr uint32_t SKIP = decltype(i)::value * STRIDE;
            if (SKIP == 0 || first + SKIP < end) start_copy<SKIP>(to, from);
        });
    } else {
        uint4 held[COUNT] = {};
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++) {
            if (first + i * STRIDE < end) held[i] = load_once<uint4>(from + i * STRIDE);
        }
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++) {
            if (first + i * STRIDE < end) store(to + i * STRIDE, held[i]);
        }
    }
}

/* The aligned chunks around some bytes, which start `skew` into the first. */
struct chunk_span {
    const uint4 *first;
    uint32_t skew, count;

    DEVICE chunk_span(const uint8_t *start, uint32_t bytes, bool is_aligned = false)
        : skew(is_aligned ? 0 : reinterpret_cast<uintptr_t>(start) % CHUNK_BYTES) {
        first = reinterpret_cast<const uint4 *>(start - skew);
        count = DIVIDE_UP(skew + bytes, CHUNK_BYTES);
    }
};

/* The whole block calls. Returns where the bytes now lie. */
DEVICE const uint8_t *stage_bytes(uint4 *stage, const uint8_t *start, uint32_t bytes) {
    constexpr uint32_t TOGETHER = 9; /* a tile of 4-bit weights for each thread */
    chunk_span span(start, bytes);
#pragma unroll 1
    for (uint32_t chunk = threadIdx.x / WARP * WARP * TOGETHER + threadIdx.x % WARP; chunk < span.count;
         chunk += TOGETHER * blockDim.x) {
        start_copies<TOGETHER, WARP>(stage + chunk, span.first + chunk, 0, span.count - chunk);
    }
    finish_copies();
    sync_block();
    return reinterpret_cast<const uint8_t *>(stage) + span.skew;
}
