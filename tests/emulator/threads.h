/* What the code of a kernel needs from the emulator. */
#pragma once

#include <cuda_runtime_api.h>
#include <functional>
#include <stdint.h>
#include <vector>

struct dim3 {
    uint32_t x, y, z;
    constexpr dim3(uint32_t across = 1, uint32_t down = 1, uint32_t deep = 1) : x(across), y(down), z(deep) {}
};

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 6 };

struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

/* Those of the fiber that is running. */
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

/* One mapping holds the fibers' stacks, shared memory and device memory, so one comparison admits most accesses. */
inline uint8_t *space;
constexpr uint64_t SHARED_START = 1ull << 29, GLOBAL_START = SHARED_START + (1 << 20), SPACE_BYTES = 1ull << 37;

/* For EMULATOR_FAULT. */
inline uint32_t dp4a_flipped_bits, mma_swapped_columns;

/* For what would crash a card, or be undefined on one. */
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Aborts, unless it is an aligned access to pinned memory. */
void check_link_access(const void *at, size_t bytes, bool is_write);

inline void check_access(const void *at, size_t bytes, bool is_write, uint64_t start = 0) {
    uint64_t offset = reinterpret_cast<uintptr_t>(at) - reinterpret_cast<uintptr_t>(space);
    if (offset - start >= SPACE_BYTES - start || offset % bytes) check_link_access(at, bytes, is_write);
}

inline void check_shared(const void *at) {
    uint64_t offset = reinterpret_cast<uintptr_t>(at) - reinterpret_cast<uintptr_t>(space);
    if (offset < SHARED_START || offset >= GLOBAL_START)
        fault("an instruction for shared memory was given other memory");
}

constexpr uint32_t MOST_THREADS = 1024;

/* Those that each thread has started and not yet waited for. */
struct pending_copy {
    void *to;
    uint32_t words[4];
};
inline std::vector<pending_copy> copies[MOST_THREADS];

/* Aborts when a word of a kernel's argument points to host memory that the device cannot reach. */
void check_addresses(const void *argument, size_t bytes);

/* As a card takes them: each at its own alignment. */
struct argument_list {
    std::vector<uint8_t> bytes;
    std::vector<uint32_t> ends;

    void add(const void *argument, size_t size, size_t alignment);
};

cudaError_t queue_kernel(const cudaLaunchConfig_t &config, const void *kernel, argument_list arguments,
                         std::function<void()> body);
void follow_earlier_kernel();

void meet_block();
/* Waits for the caller's `team` aligned lanes, and returns the word of the lane `distance` away. */
uint32_t meet_team(uint32_t team, uint32_t word, uint32_t distance);

/* What a warp's lanes write before their next meeting, and may read until the one after it. */
constexpr size_t WARP_TABLE_BYTES = 768;
void *next_warp_table();

template <typename T> T &warp_table() {
    static_assert(sizeof(T) <= WARP_TABLE_BYTES, "the table holds it");
    return *static_cast<T *>(next_warp_table());
}

uint32_t poll_flag(const uint32_t *at);
uint64_t read_clock_ns();

} // namespace emulator
