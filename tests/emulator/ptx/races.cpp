/* Races in global memory, which blocks that run one at a time would hide.
 *
 * A card runs a launch's blocks at once, so none may touch what another stores; and its read-only cache does not see
 * the launch's stores at all. One thing orders two blocks: the first passes a barrier, a fence and an atomic; then the
 * second passes an atomic on that word, a fence and, for its other warps, a barrier.
 *
 * In most kernels only stores are remembered: blocks start from either end, so a load that comes before the other's
 * store in one launch comes after it in another. But the block that draws the last ticket is last from either end, so a
 * kernel with atomics has its loads remembered too. */
#include "emulator/ptx/machine.h"

#include <array>
#include <unordered_map>

using namespace ptx;

namespace {

/* An aligned access lies in one line. */
constexpr uintptr_t LINE_BYTES = 128;
using byte_mask = unsigned __int128;

/* What one block did to a line between two barriers. */
struct touch {
    byte_mask bytes;
    uint32_t block, phase;
};

struct line_history {
    std::vector<touch> loads, stores;
};

std::unordered_map<uintptr_t, line_history> lines;
/* By a line's low bits. It spares most loads the look-up. */
std::array<bool, 1 << 14> may_be_stored;
bool remembers_loads;
/* What has been released at each word that an atomic touched. */
std::unordered_map<const void *, horizon> released;

bool may_any_be_stored(uint8_t *const *places) {
    bool is_possible = false;
#pragma GCC unroll 8
    for (uint32_t lane = 0; lane < LANES; lane++)
        is_possible |= may_be_stored[reinterpret_cast<uintptr_t>(places[lane]) / LINE_BYTES % may_be_stored.size()];
    return is_possible;
}

void widen(horizon &h, const horizon &other) {
    h.resize(std::max(h.size(), other.size()));
    for (size_t block = 0; block < other.size(); block++) h[block] = std::max(h[block], other[block]);
}

bool is_within(const touch &t, const horizon &h) {
    return t.block < h.size() && t.phase < h[t.block];
}

void check_order(const warp &w, const instruction &i, const std::vector<touch> &earlier, byte_mask bytes) {
    for (const touch &t : earlier) {
        if (!(t.bytes & bytes)) continue;
        if (i.is_read_only) fault_at(w, i, "a read-only load meets a store of its launch");
        if (t.block != w.b->number && !is_within(t, w.b->acquired) && !is_within(t, w.acquired))
            fault_at(w, i, "two blocks race for the same memory");
    }
}

void remember(std::vector<touch> &touches, const block &b, byte_mask bytes) {
    if (touches.empty() || touches.back().block != b.number || touches.back().phase != b.phase)
        touches.push_back({0, b.number, b.phase});
    touches.back().bytes |= bytes;
}

void touch_line(const warp &w, const instruction &i, uintptr_t line, byte_mask bytes, bool is_store) {
    bool &may_be = may_be_stored[line % may_be_stored.size()];
    may_be |= is_store;
    bool is_remembered = is_store || remembers_loads;
    if (!is_remembered && (!may_be || !lines.contains(line))) return;
    line_history &history = lines[line];
    check_order(w, i, history.stores, bytes);
    if (is_store) check_order(w, i, history.loads, bytes);
    if (is_remembered) remember(is_store ? history.stores : history.loads, *w.b, bytes);
}

} // namespace

void ptx::forget_accesses(bool may_order_blocks) {
    lines = {};
    may_be_stored = {};
    released = {};
    remembers_loads = may_order_blocks;
}

void ptx::check_races(const warp &w, const instruction &i, uint8_t *const *places, uint32_t active, uint32_t bytes,
                      bool is_store) {
    if (!is_store && !remembers_loads && !may_any_be_stored(places)) return;
    uintptr_t line = 0;
    byte_mask touched = 0;
    for_each_lane(active, [&](uint32_t lane) {
        uintptr_t address = reinterpret_cast<uintptr_t>(places[lane]);
        if (touched && address / LINE_BYTES != line) touch_line(w, i, line, std::exchange(touched, 0), is_store);
        line = address / LINE_BYTES;
        touched |= ((byte_mask{1} << bytes) - 1) << address % LINE_BYTES;
    });
    touch_line(w, i, line, touched, is_store);
}

void ptx::note_fence(warp &w) {
    widen(w.acquired, w.observed);
    widen(w.acquired, w.b->acquired);
    w.acquired.resize(std::max<size_t>(w.acquired.size(), w.b->number + 1));
    w.acquired[w.b->number] = w.b->phase;
}

void ptx::note_atomic(warp &w, const void *word) {
    widen(released[word], w.acquired);
    widen(w.observed, released[word]);
}

void ptx::note_barrier(block &b, const std::vector<warp> &warps) {
    b.phase++;
    for (const warp &w : warps) widen(b.acquired, w.acquired);
}
