/* What one access of a warp costs the memory system, by the rules of NVIDIA's programming guide. */
#include "emulator/ptx/machine.h"

using namespace ptx;

namespace {

constexpr uint32_t SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4, PASS_BYTES = BANKS * BANK_BYTES;

/* Lists the distinct units of `unit_bytes` that the lanes start in, and returns how many there are. */
uint32_t list_units(uint8_t *const *places, uint32_t lanes, uint32_t unit_bytes, uintptr_t *units) {
    uintptr_t *end = units;
    for_each_lane(lanes, [&](uint32_t lane) {
        uintptr_t unit = reinterpret_cast<uintptr_t>(places[lane]) / unit_bytes;
        if (std::find(units, end, unit) == end) *end++ = unit;
    });
    return static_cast<uint32_t>(end - units);
}

} // namespace

/* An aligned access of up to 16 bytes lies in one sector. */
uint32_t ptx::count_sectors(uint8_t *const *places, uint32_t active) {
    uintptr_t sectors[LANES];
    return list_units(places, active, SECTOR_BYTES, sectors);
}

/* Wide accesses go half or a quarter of a warp at a time. Lanes that want the same word share it. */
uint32_t ptx::count_bank_conflicts(uint8_t *const *places, uint32_t active, uint32_t bytes) {
    uint32_t unit_bytes = std::max(bytes, BANK_BYTES), group = PASS_BYTES / unit_bytes, conflicts = 0;
    for (uint32_t first = 0; first < LANES; first += group) {
        uintptr_t units[LANES];
        uint32_t count = list_units(places, active & ALL_LANES >> (LANES - group) << first, unit_bytes, units);
        uint32_t wanted[BANKS] = {}, passes = 1;
        for (uint32_t n = 0; n < count; n++) passes = std::max(passes, ++wanted[units[n] % group]);
        conflicts += passes - 1;
    }
    return conflicts;
}
