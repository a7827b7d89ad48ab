/* Runs a kernel: one block at a time, and within it one warp at a time, each as far as the next barrier.
 *
 * So a missing barrier shows. Blocks and warps start from either end, by a seeded choice. Where a warp's lanes part,
 * those at the lowest instruction go first, and the others join them when they come by. */
#include "emulator/ptx/machine.h"

#include <immintrin.h>
#include <string.h>

using namespace ptx;

namespace {

void add_path(warp &w, uint32_t at, uint32_t lanes, bool is_parked = false) {
    auto there = std::ranges::lower_bound(w.paths, at, {}, &path::at);
    if (there == w.paths.end() || there->at != at) there = w.paths.insert(there, {at});
    there->lanes |= lanes;
    there->is_parked = is_parked;
}

uint32_t lanes_that_pass(const warp &w, const instruction &i) {
    uint32_t clear = 0;
    for (uint32_t lane = 0; lane < LANES; lane += 8) {
        __m256i words = _mm256_load_si256(reinterpret_cast<const __m256i *>(w.words(i.guard) + lane));
        uint32_t bits = _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(words, _mm256_setzero_si256())));
        clear |= bits << lane;
    }
    return i.negates_guard ? clear : ~clear;
}

template <typename Word> void compute_some(Word *results, const warp &w, const instruction &i, uint32_t active) {
    alignas(slot) Word all[LANES];
    i.compute(all, w.slots, i);
    for (Word lane = 0; lane < LANES; lane++) results[lane] = Word{active} >> lane & 1 ? all[lane] : results[lane];
}

void compute(const warp &w, const instruction &i, uint32_t active) {
    if (active == w.alive) return i.compute(w.slots + i.operands[0], w.slots, i);
    if (i.is_wide) return compute_some(w.wide_words(i.operands[0]), w, i, active);
    compute_some(w.words(i.operands[0]), w, i, active);
}

uint32_t members_of(const warp &w, const instruction &i, uint32_t active) {
    if (i.members == NO_SLOT) return w.alive;
    uint32_t members = 0;
    for_each_lane(active, [&](uint32_t lane) { members |= w.words(i.members)[lane]; });
    return members & w.alive;
}

void end_lanes(warp &w, const instruction &i, uint32_t lanes) {
    if (lanes & w.early) fault_at(w, i, "a kernel starts early, and a thread ends without waiting for the one before");
    w.alive &= ~lanes;
    for (path &p : w.paths) p.is_parked = false;
}

/* Until the lanes part, wait, end, or reach others at `meeting`. Returns the instructions that they ran. */
uint64_t follow_path(warp &w, uint32_t at, uint32_t lanes, uint32_t meeting) {
    instruction *code = w.b->k.code.data();
    for (uint64_t count = 0;; at++) {
        instruction &i = code[at];
        uint32_t active = i.guard ? lanes & lanes_that_pass(w, i) : lanes;
        bool waits = i.kind == flow::BARRIER || (i.kind == flow::COLLECTIVE && members_of(w, i, active) & ~lanes);
        if (waits || at == meeting) {
            add_path(w, at, lanes, at != meeting);
            return count;
        }
        i.runs++;
        count++;
        if (w.b->record) count_trips(w, i, active);
        if (!active) continue;
        if (i.kind == flow::ARITHMETIC) {
            compute(w, i, active);
        } else if (i.kind == flow::EFFECT || i.kind == flow::COLLECTIVE) {
            i.act(w, i, active);
        } else {
            if (i.kind == flow::BRANCH) {
                add_path(w, i.offset, active);
            } else {
                end_lanes(w, i, active);
            }
            if (active != lanes) add_path(w, at + 1, lanes & ~active);
            return count;
        }
    }
}

/* Until it has ended, or stands at a barrier. */
uint64_t run_warp(warp &w) {
    uint64_t count = 0;
    for (;;) {
        auto lowest = std::ranges::find(w.paths, false, &path::is_parked);
        if (lowest == w.paths.end()) break;
        path p = *lowest;
        auto next = w.paths.erase(lowest);
        count += follow_path(w, p.at, p.lanes, next == w.paths.end() ? UINT32_MAX : next->at);
    }
    if (w.paths.empty()) return count;
    const instruction &i = w.b->k.code[w.paths[0].at];
    if (w.paths.size() > 1 || i.kind != flow::BARRIER) fault_at(w, i, "lanes wait for others that never come");
    return count;
}

void fill(const warp &w, slot_index at, uint32_t value) {
    std::fill_n(w.words(at), LANES, value);
}

void start_warp(warp &w, uint32_t index, const cudaLaunchConfig_t &config, dim3 position) {
    const uint32_t fixed[] = {config.blockDim.x, position.x,       position.y,      position.z,
                              config.gridDim.x,  config.gridDim.y, config.gridDim.z};
    for (size_t n = 0; n < COUNT_OF(fixed); n++) fill(w, BLOCK_SIZE_SLOT + n, fixed[n]);
    for (uint32_t lane = 0; lane < LANES; lane++) w.words(THREAD_SLOT)[lane] = index * LANES + lane;
    w.alive = ALL_LANES >> (LANES - std::min(config.blockDim.x - index * LANES, LANES));
    w.early = config.numAttrs ? w.alive : 0;
    w.copies.clear();
    w.observed.clear();
    w.acquired.clear();
    add_path(w, 0, w.alive);
}

uint64_t run_block(std::vector<warp> &warps, const cudaLaunchConfig_t &config, dim3 position) {
    memset(shared_memory, 0xff, config.dynamicSmemBytes); /* NaN */
    for (uint32_t n = 0; n < warps.size(); n++) start_warp(warps[n], n, config, position);
    bool counts_trips = warps[0].b->record;
    if (counts_trips) start_trips(warps);
    uint64_t count = 0;
    for (bool is_running = true; std::exchange(is_running, false);) {
        bool is_reversed = emulator::choose_below(2);
        for (size_t n = 0; n < warps.size(); n++) {
            warp &w = warps[is_reversed ? warps.size() - 1 - n : n];
            count += run_warp(w);
            if (w.paths.empty()) continue;
            /* It passes the barrier in the next round, when all have come. */
            w.b->k.code[w.paths[0].at++].runs++;
            w.paths[0].is_parked = false;
            is_running = true;
            count++;
        }
        if (counts_trips) join_trips(warps);
        note_barrier(*warps[0].b, warps);
    }
    return count;
}

/* Registers start as NaN, and keep whatever the last block left. */
void make_slots(kernel &k, size_t warp_count) {
    if (k.slots.size() >= warp_count * k.slot_count) return;
    k.slots.resize(warp_count * k.slot_count);
    memset(k.slots.data(), 0xff, k.slots.size() * sizeof(slot));
    for (size_t n = 0; n < warp_count; n++) {
        warp w = {nullptr, &k.slots[n * k.slot_count]};
        for (const constant &c : k.constants) {
            if (c.is_wide) std::fill_n(w.wide_words(c.at), LANES, c.value);
            if (!c.is_wide) fill(w, c.at, static_cast<uint32_t>(c.value));
        }
    }
}

} // namespace

void ptx::fault_at(const warp &w, const instruction &i, const char *what) {
    const kernel &k = w.b->k;
    std::string text(k.source.statements[&i - k.code.data()].text);
    emulator::fault("%s, in %s: %s", what, k.name.c_str(), text.c_str());
}

uint64_t ptx::run_kernel(kernel &k, const cudaLaunchConfig_t &config, const uint8_t *parameters, bool counts_traffic,
                         launch_record *record) {
    block b = {k, parameters, static_cast<uint32_t>(config.dynamicSmemBytes), counts_traffic, 0, 0, {}, record};
    std::vector<warp> warps(DIVIDE_UP(config.blockDim.x, LANES));
    make_slots(k, warps.size());
    for (size_t n = 0; n < warps.size(); n++) {
        warps[n] = {&b, &k.slots[n * k.slot_count]};
        warps[n].local.assign(size_t{LANES} * k.source.local_bytes, 0xff);
    }
    uint64_t count = 0;
    forget_accesses(k.has_global_atomics && config.gridDim.x * config.gridDim.y * config.gridDim.z > 1);
    emulator::for_each_block(config.gridDim, [&](dim3 position) {
        b.number++;
        b.phase = 0;
        b.acquired.clear();
        count += run_block(warps, config, position);
    });
    k.launches++;
    k.longest_launch = std::max(k.longest_launch, count);
    return count;
}
