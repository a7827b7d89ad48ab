/* Races in global memory, which blocks that run one at a time would hide.
 *
 * A card runs a launch's blocks at once, so none may touch what another stores; and its read-only cache does not see
 * the launch's stores at all. Only stores are remembered: blocks start from either end, so a load that comes before
 * the other's store in one launch comes after it in another. */
#include "emulator/ptx/machine.h"

#include <array>
#include <unordered_map>

using namespace ptx;

namespace {

/* An aligned access lies in one line. */
constexpr uintptr_t LINE_BYTES = 128;
constexpr uint32_t NO_BLOCK = 0;

/* For each byte of a line, the number of the block that stored it. */
std::unordered_map<uintptr_t, std::array<uint32_t, LINE_BYTES>> writers;
/* By a line's low bits. It spares most loads the look-up. */
std::array<bool, 1 << 14> may_be_stored;

bool may_any_be_stored(uint8_t *const *places) {
    bool is_possible = false;
#pragma GCC unroll 8
    for (uint32_t lane = 0; lane < LANES; lane++)
        is_possible |= may_be_stored[reinterpret_cast<uintptr_t>(places[lane]) / LINE_BYTES % may_be_stored.size()];
    return is_possible;
}

} // namespace

void ptx::forget_stores() {
    writers = {};
    may_be_stored = {};
}

void ptx::check_races(const warp &w, const instruction &i, uint8_t *const *places, uint32_t active, uint32_t bytes,
                      bool is_store) {
    if (!is_store && !may_any_be_stored(places)) return;
    for_each_lane(active, [&](uint32_t lane) {
        uintptr_t address = reinterpret_cast<uintptr_t>(places[lane]), line = address / LINE_BYTES;
        if (is_store) {
            may_be_stored[line % may_be_stored.size()] = true;
        } else if (!may_be_stored[line % may_be_stored.size()] || !writers.contains(line)) {
            return;
        }
        uint32_t *first = writers[line].data() + address % LINE_BYTES;
        for (uint32_t *writer = first; writer < first + bytes; writer++) {
            if (*writer != NO_BLOCK && i.is_read_only) fault_at(w, i, "a read-only load meets a store of its launch");
            if (*writer != NO_BLOCK && *writer != w.b->number) fault_at(w, i, "two blocks race for the same memory");
            if (is_store) *writer = w.b->number;
        }
    });
}
