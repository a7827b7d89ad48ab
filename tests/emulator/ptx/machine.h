/* A kernel as it runs: an instruction works on all 32 lanes of a warp at once.
 *
 * A warp's registers are slots of 32 words, and a 64-bit register takes two. Numbers and special registers have slots
 * too, so every operand is read alike. A predicate is 0 or 1, and a narrower value lies in a word's low bits. */
#pragma once

#include "emulator/internal.h"
#include "emulator/ptx/syntax.h"

#include <algorithm>
#include <utility>

namespace ptx {

constexpr uint32_t LANES = 32, ALL_LANES = 0xffffffff;
/* The address of the block's array in shared memory. Not 0, as on a card it is not. */
constexpr uint32_t SHARED_ADDRESS = 1024;

struct alignas(32) slot {
    uint32_t words[LANES];
};
using slot_index = uint16_t;

/* The first slots of every kernel. Slot 0 stands for no operand. */
enum : slot_index { NO_SLOT, THREAD_SLOT, BLOCK_SIZE_SLOT, BLOCK_SLOTS, GRID_SLOTS = BLOCK_SLOTS + 3 };
constexpr slot_index FIXED_SLOTS = GRID_SLOTS + 3;

struct instruction;
struct warp;

/* Computes every lane of a result from the slots of operands 1 and on. */
using lane_function = void(void *result, const slot *slots, const instruction &i);
/* Acts for the lanes in `active`. */
using warp_function = void(warp &w, const instruction &i, uint32_t active);

/* A collective waits for its members, which are all lanes unless `members` names a slot. */
enum class flow : uint8_t { ARITHMETIC, EFFECT, COLLECTIVE, BRANCH, BARRIER, EXIT };

enum class address_space : uint8_t { PARAMETER, LOCAL, SHARED, GLOBAL, GENERIC };

struct instruction {
    flow kind;
    address_space space; /* of a load or store */
    bool negates_guard;
    bool is_read_only;              /* a load through the cache that stores do not update */
    bool is_wide, has_wide_address; /* the first is of the result, or of what is loaded or stored */
    uint8_t count;                  /* of elements in a vector */
    slot_index guard, members, address, operands[14];
    int32_t offset; /* from the address; or a branch's target */
    union {
        lane_function *compute;
        warp_function *act;
    };
    uint64_t runs;
};

struct constant {
    slot_index at;
    bool is_wide;
    uint64_t value;
};

struct traffic {
    uint64_t loaded_sectors, stored_sectors, bank_conflicts;
};

struct kernel {
    std::string name;
    const parsed_module *home;
    entry source;
    std::vector<instruction> code; /* one for each statement */
    std::vector<constant> constants;
    uint32_t slot_count;
    bool has_global_atomics;

    std::vector<slot> slots; /* of as many warps as a launch has had */
    uint64_t launches, longest_launch;
    traffic totals;
    std::string_view symbol;
};

struct moved_bytes {
    uint64_t loaded, stored;
    uint64_t narrow; /* of the loaded ones, those that came less than 16 at a time */
};

/* What the journal says of one launch. */
struct launch_record {
    std::vector<uint64_t> earlier_runs;            /* of each instruction */
    std::map<const uint8_t *, moved_bytes> memory; /* by the start of the allocation */
    uint32_t most_trips;                           /* of any block */
};

/* For each block by number, how many of its phases are known to be over. */
using horizon = std::vector<uint32_t>;

/* The block that is running. */
struct block {
    kernel &k;
    const uint8_t *parameters;
    uint32_t shared_bytes;
    bool counts_traffic;
    uint32_t number; /* from 1, in the order that they run */
    uint32_t phase;  /* the barriers that it has passed */
    horizon acquired;
    launch_record *record; /* or NULL */
};

/* Lanes that are at one instruction. They are parked while they wait there for others. */
struct path {
    uint32_t at, lanes;
    bool is_parked;
};

struct pending_copy {
    uint32_t lane;
    uint8_t *to, bytes[16];
};

/* Times in round trips to global memory: see trips.cpp. */
struct trip_clock {
    std::vector<uint32_t> arrivals; /* of each register's value */
    uint32_t stretch_start, latest_use, copies_arrive, block_start;
};

struct warp {
    block *b;
    slot *slots;
    uint32_t alive;
    uint32_t early; /* lanes that have yet to wait for the kernel before */
    std::vector<path> paths;
    std::vector<pending_copy> copies;
    std::vector<uint8_t> local; /* [lane][the entry's local_bytes] */
    trip_clock trips;           /* only with a record */
    horizon observed, acquired; /* by its atomics, and as of its last fence */

    uint32_t *words(slot_index at) const {
        return slots[at].words;
    }

    uint64_t *wide_words(slot_index at) const {
        return reinterpret_cast<uint64_t *>(slots + at);
    }
};

template <typename Action> void for_each_lane(uint32_t lanes, Action action) {
    for (; lanes; lanes &= lanes - 1) action(static_cast<uint32_t>(__builtin_ctz(lanes)));
}

/* ---- decode.cpp */

/* Turns one statement's terms into slots. Each call refuses a term of another width. */
struct decoder {
    virtual slot_index source(const term &t, bool is_wide) = 0;
    virtual slot_index result(const term &t, bool is_wide) = 0;
    /* A name or a number has no width of its own. */
    virtual bool is_wide(const term &t, bool otherwise) const = 0;
};

/* Refuses a statement unless its operands have so many terms. */
void expect_operands(const statement &t, std::initializer_list<size_t> term_counts);
kernel decode_kernel(std::string name, const parsed_module &home, std::string_view text);

/* ---- arithmetic.cpp, access.cpp and collectives.cpp. Each is false for an opcode that is not its own. */

bool decode_arithmetic(decoder &d, const statement &t, instruction &i);
bool decode_access(decoder &d, const statement &t, instruction &i);
bool decode_collective(decoder &d, const statement &t, instruction &i);

/* ---- access.cpp */

void decode_address(decoder &d, const operand &address, instruction &i);

/* ---- addresses.cpp */

alignas(16) inline uint8_t shared_memory[emulator::MOST_SHARED_BYTES];

/* Each gives the checked place of every active lane's `bytes`, and to the other lanes a place that may be read. */
void locate(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places, bool is_store);
void locate_global(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places,
                   bool is_store);
void locate_copy_target(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places);
void locate_shared(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places);

/* ---- races.cpp */

/* Before each launch. */
void forget_accesses(bool may_order_blocks);
void check_races(const warp &w, const instruction &i, uint8_t *const *places, uint32_t active, uint32_t bytes,
                 bool is_store);
void note_fence(warp &w);
void note_atomic(warp &w, const void *word);
void note_barrier(block &b, const std::vector<warp> &warps);

/* ---- traffic.cpp */

uint32_t count_sectors(uint8_t *const *places, uint32_t active);
/* The passes through shared memory beyond those that `bytes` for each lane need at best. */
uint32_t count_bank_conflicts(uint8_t *const *places, uint32_t active, uint32_t bytes);

/* ---- trips.cpp. Only for a launch that has a record. */

void start_trips(std::vector<warp> &warps);
/* For each instruction that the warp runs, even if its guard lets no lane through. */
void count_trips(warp &w, const instruction &i, bool is_active);
/* Whenever all the block's warps stand at a barrier or have ended. */
void join_trips(std::vector<warp> &warps);

/* ---- journal.cpp */

launch_record start_record(const kernel &k);
void record_access(launch_record &record, uint8_t *const *places, uint32_t active, uint32_t bytes, bool is_store);
void write_launch(const kernel &k, const cudaLaunchConfig_t &config, const launch_record &record);

/* ---- run.cpp */

/* Returns the instructions that its warps ran. */
uint64_t run_kernel(kernel &k, const cudaLaunchConfig_t &config, const uint8_t *parameters, bool counts_traffic,
                    launch_record *record = nullptr);
[[noreturn]] void fault_at(const warp &w, const instruction &i, const char *what);

} // namespace ptx
