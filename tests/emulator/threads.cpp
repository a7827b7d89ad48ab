/* Runs a kernel's source: one block at a time, with its threads as fibers.
 *
 * A thread runs until it must wait, and those that a barrier lets go run before any other. So a warp gets as far ahead
 * as it may, and a missing barrier shows. Blocks and threads start from either end, by a seeded choice. A thread that
 * ends hands its stack to the next, so a kernel with no barrier makes no switches. */
#include "emulator/internal.h"

#include <sanitizer/asan_interface.h>
#include <set>
#include <string.h>

/* Saves the registers that a call keeps and the stack pointer, and takes up those saved at `to`. */
extern "C" void emulator_switch(void **from, void *to);
asm(R"(
    .pushsection .text
    .type emulator_switch, @function
emulator_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .size emulator_switch, . - emulator_switch
    .popsection
)");

/* The scheduler's own tables need no checks, and are most of what a small kernel touches. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

using namespace emulator;

namespace {

constexpr uint32_t TEAM_SIZES = 6, SAVED_REGISTERS = 6;
/* Not a power of two, or the tops of all stacks would share a few cache sets. */
constexpr uint64_t STACK_BYTES = 256 * KIB + 320;
static_assert((MOST_THREADS + 1) * STACK_BYTES < SHARED_START - PAGE_BYTES, "the stacks lie below shared memory");

/* For one size of team, by the team's first thread. Two rounds of words are kept, since a lane that has left one
 * meeting may write for the next before its partner has read. */
struct team_table {
    uint8_t arrived[MOST_THREADS], round[MOST_THREADS];
    uint32_t words[2][MOST_THREADS];
};

struct {
    const work *body;
    uint32_t started, ended, stacks_used, at_block_barrier, ready_count;
    bool is_reversed;
    void *host, *waiting[MOST_THREADS];
    uint32_t ready[MOST_THREADS];
    team_table teams[TEAM_SIZES];
    alignas(32) uint8_t warp_tables[MOST_THREADS / 32][2][WARP_TABLE_BYTES];
} block;

void run_threads();

UNCHECKED void *new_fiber() {
    auto **top = reinterpret_cast<void **>(space + ++block.stacks_used * STACK_BYTES);
    top[-1] = nullptr; /* run_threads never returns */
    top[-2] = reinterpret_cast<void *>(run_threads);
    top[-3] = nullptr; /* its frame pointer ends a backtrace */
    return top - 2 - SAVED_REGISTERS;
}

/* Gives way to a thread that is ready, or one that has not started, or at the end the host. */
UNCHECKED inline void give_way(void **from) {
    if (block.ready_count) {
        threadIdx.x = block.ready[--block.ready_count];
        return emulator_switch(from, block.waiting[threadIdx.x]);
    }
    emulator_switch(from, block.started < blockDim.x ? new_fiber() : block.host);
}

UNCHECKED void run_threads() {
    while (block.started < blockDim.x && !block.ready_count) {
        threadIdx.x = block.is_reversed ? blockDim.x - 1 - block.started : block.started;
        block.started++;
        (*block.body)();
        if (!copies[threadIdx.x].empty()) fault("a thread ends with copies in flight");
        block.ended++;
    }
    void *abandoned;
    give_way(&abandoned);
}

/* The last to arrive goes on, and the others follow. */
UNCHECKED inline void release_others(uint32_t first, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        uint32_t thread = first + (block.is_reversed ? i : count - 1 - i);
        if (thread != threadIdx.x) block.ready[block.ready_count++] = thread;
    }
}

void run_block(size_t shared_bytes) {
    memset(space + SHARED_START, 0xff, shared_bytes); /* NaN */
    block.started = block.ended = block.stacks_used = 0;
    block.is_reversed = choose_below(2);
    give_way(&block.host);
    if (block.ended < blockDim.x)
        fault("%u threads wait at a barrier that others never reach", blockDim.x - block.ended);
}

/* To AddressSanitizer, all the fibers' stacks are one. */
template <typename Action> void on_fiber_stacks(Action action) {
#ifdef __SANITIZE_ADDRESS__
    void *fake_stack;
    const void *bottom;
    size_t bytes;
    __sanitizer_start_switch_fiber(&fake_stack, space, SHARED_START);
    __sanitizer_finish_switch_fiber(fake_stack, &bottom, &bytes);
    action();
    __sanitizer_start_switch_fiber(&fake_stack, bottom, bytes);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#else
    action();
#endif
}

void run_kernel(const cudaLaunchConfig_t &config, const work &body) {
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    threadIdx = {0, 0, 0};
    block.body = &body;
    ASAN_POISON_MEMORY_REGION(space + SHARED_START - PAGE_BYTES, MOST_SHARED_BYTES + 2 * PAGE_BYTES);
    ASAN_UNPOISON_MEMORY_REGION(space + SHARED_START, config.dynamicSmemBytes);
    on_fiber_stacks([&] {
        for_each_block(gridDim, [&](dim3 position) {
            blockIdx = position;
            run_block(config.dynamicSmemBytes);
        });
    });
}

uint64_t follower_count;
bool is_memory_hidden;

/* Every thread must wait for the kernel before. At a kernel's first early start there is no device memory until one
 * has: doing that at each would be slow. */
void run_kernel_early(const cudaLaunchConfig_t &config, const void *kernel, const work &body) {
    static std::set<const void *> seen;
    is_memory_hidden = seen.insert(kernel).second;
    if (is_memory_hidden) expose_device_memory(false);
    follower_count = 0;
    run_kernel(config, body);
    if (follower_count != static_cast<uint64_t>(gridDim.x) * gridDim.y * gridDim.z * blockDim.x)
        fault("a kernel starts early, and not each of its threads waits once for the one before");
}

} // namespace

UNCHECKED void emulator::meet_block() {
    if (++block.at_block_barrier < blockDim.x) return give_way(&block.waiting[threadIdx.x]);
    block.at_block_barrier = 0;
    release_others(0, blockDim.x);
}

UNCHECKED uint32_t emulator::meet_team(uint32_t team, uint32_t word, uint32_t distance) {
    if (distance >= team) fault("a shuffle reads a lane outside its team");
    team_table &table = block.teams[__builtin_ctz(team)];
    uint32_t thread = threadIdx.x, first = thread & -team, *words = table.words[table.round[first]];
    words[thread] = word;
    if (++table.arrived[first] < team) {
        give_way(&block.waiting[thread]);
    } else {
        table.arrived[first] = 0;
        table.round[first] ^= 1;
        release_others(first, team);
    }
    return words[thread ^ distance];
}

UNCHECKED void *emulator::next_warp_table() {
    return block.warp_tables[threadIdx.x / 32][block.teams[TEAM_SIZES - 1].round[threadIdx.x & -32]];
}

void emulator::follow_earlier_kernel() {
    follower_count++;
    if (is_memory_hidden) expose_device_memory(true);
    is_memory_hidden = false;
}

void emulator::run_on_fibers(const cudaLaunchConfig_t &config, const void *kernel, const work &body) {
    if (config.numAttrs) {
        run_kernel_early(config, kernel, body);
    } else {
        run_kernel(config, body);
    }
}
