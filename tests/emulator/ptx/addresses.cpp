/* Where the lanes of an access land. Each lane's access must be aligned, and lie within one allocation.
 *
 * A lane that is not active borrows the address of one that is, so the checks are vector loops with no mask. */
#include "emulator/ptx/machine.h"

#include <bit>

using namespace ptx;
using emulator::reachable_range;

namespace {

struct alignas(32) address_list {
    uint64_t lanes[LANES];
};

void fill_inactive(address_list &addresses, uint32_t active) {
    uint64_t borrowed = addresses.lanes[std::countr_zero(active)];
    for_each_lane(~active, [&](uint32_t lane) { addresses.lanes[lane] = borrowed; });
}

address_list read_addresses(const warp &w, slot_index at, bool is_wide, int32_t offset, uint32_t active) {
    address_list addresses;
    if (is_wide) {
        const uint64_t *bases = w.wide_words(at);
        for (uint32_t lane = 0; lane < LANES; lane++) addresses.lanes[lane] = bases[lane] + offset;
    } else {
        const uint32_t *bases = w.words(at);
        for (uint32_t lane = 0; lane < LANES; lane++)
            addresses.lanes[lane] = bases[lane] + static_cast<uint32_t>(offset);
    }
    fill_inactive(addresses, active);
    return addresses;
}

address_list read_addresses(const warp &w, const instruction &i, uint32_t active) {
    return read_addresses(w, i.address, i.has_wide_address, i.offset, active);
}

/* An access that starts too early or ends too late makes one of the two differences negative. */
bool are_within(const address_list &addresses, uint64_t start, uint64_t size, uint32_t bytes) {
    uint64_t last = start + size - bytes, signs = 0;
    for (uint64_t address : addresses.lanes) signs |= (address - start) | (last - address);
    return size >= bytes && signs >> 63 == 0;
}

/* Checks the alignment, and moves the addresses by `distance` to the host's. */
void place(const warp &w, const instruction &i, const address_list &addresses, uint64_t distance, uint32_t bytes,
           uint8_t **places) {
    uint64_t bits = 0;
    for (uint32_t lane = 0; lane < LANES; lane++) {
        bits |= addresses.lanes[lane];
        places[lane] = reinterpret_cast<uint8_t *>(addresses.lanes[lane] + distance);
    }
    if (bits & (bytes - 1)) fault_at(w, i, "an access is misaligned");
}

/* For an array whose first byte has the address `start` in the kernel's eyes. */
void place_in_array(const warp &w, const instruction &i, const address_list &addresses, const uint8_t *array,
                    uint64_t start, uint64_t size, uint32_t bytes, uint8_t **places) {
    if (!are_within(addresses, start, size, bytes)) fault_at(w, i, "an access is out of bounds");
    place(w, i, addresses, reinterpret_cast<uintptr_t>(array) - start, bytes, places);
}

void place_in_shared(const warp &w, const instruction &i, const address_list &addresses, uint64_t start,
                     uint32_t active, uint32_t bytes, uint8_t **places) {
    place_in_array(w, i, addresses, shared_memory, start, w.b->shared_bytes, bytes, places);
    if (w.b->counts_traffic) w.b->k.totals.bank_conflicts += count_bank_conflicts(places, active, bytes);
}

/* A module's tables never change, so a kernel that starts early may read them at once. */
reachable_range find_global(const warp &w, const instruction &i, uint64_t address, uint32_t active, bool is_store) {
    const auto *at = reinterpret_cast<const uint8_t *>(address);
    reachable_range r = emulator::find_reachable_range(at);
    if (r.bytes && active & w.early) fault_at(w, i, "a kernel starts early, and touches memory before it waits");
    for (auto table = w.b->k.home->tables.begin(); !r.bytes && table != w.b->k.home->tables.end(); ++table) {
        const std::vector<uint8_t> &bytes = table->second;
        if (at >= bytes.data() && at < bytes.data() + bytes.size()) r = {bytes.data(), bytes.size(), false, true};
    }
    if (!r.bytes) fault_at(w, i, "an address is neither device memory nor pinned");
    if (is_store && r.is_read_only) fault_at(w, i, "a store goes to memory that is read-only");
    return r;
}

/* Nearly always one allocation holds every lane's access. */
void check_global(const warp &w, const instruction &i, const address_list &addresses, uint32_t active, uint32_t bytes,
                  bool is_store) {
    reachable_range r = find_global(w, i, addresses.lanes[0], active, is_store);
    if (are_within(addresses, reinterpret_cast<uintptr_t>(r.start), r.bytes, bytes)) {
        if (r.is_pinned && !is_store) emulator::counts.link_bytes += uint64_t{bytes} * std::popcount(active);
        return;
    }
    for_each_lane(active, [&](uint32_t lane) {
        uint64_t address = addresses.lanes[lane];
        r = find_global(w, i, address, active, is_store);
        if (address + bytes > reinterpret_cast<uintptr_t>(r.start) + r.bytes)
            fault_at(w, i, "an access is out of bounds");
        if (r.is_pinned && !is_store) emulator::counts.link_bytes += bytes;
    });
}

/* Each lane has an array of its own. */
void locate_local(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places) {
    size_t size = w.b->k.source.local_bytes;
    place_in_array(w, i, read_addresses(w, i, active), w.local.data(), 0, size, bytes, places);
    for (uint32_t lane = 0; lane < LANES; lane++) places[lane] += lane * size;
}

/* Each lane's address is global, or lies in the window onto shared memory. */
void locate_generic(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places,
                    bool is_store) {
    auto window = reinterpret_cast<uintptr_t>(shared_memory);
    address_list addresses = read_addresses(w, i, active);
    uint32_t in_shared = 0;
    for_each_lane(active, [&](uint32_t lane) {
        if (addresses.lanes[lane] - window < sizeof shared_memory) in_shared |= 1u << lane;
    });
    if (in_shared) place_in_shared(w, i, read_addresses(w, i, in_shared), window, in_shared, bytes, places);
    if (active != in_shared) locate_global(w, i, active & ~in_shared, bytes, places, is_store);
    place(w, i, addresses, 0, bytes, places);
}

} // namespace

void ptx::locate_global(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places,
                        bool is_store) {
    address_list addresses = read_addresses(w, i, active);
    check_global(w, i, addresses, active, bytes, is_store);
    place(w, i, addresses, 0, bytes, places);
    check_races(w, i, places, active, bytes, is_store);
    if (w.b->record) record_access(*w.b->record, places, active, bytes, is_store);
    traffic &totals = w.b->k.totals;
    if (w.b->counts_traffic)
        (is_store ? totals.stored_sectors : totals.loaded_sectors) += count_sectors(places, active);
}

void ptx::locate_shared(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places) {
    place_in_shared(w, i, read_addresses(w, i, active), SHARED_ADDRESS, active, bytes, places);
}

void ptx::locate_copy_target(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places) {
    place_in_shared(w, i, read_addresses(w, i.operands[0], false, i.offset, active), SHARED_ADDRESS, active, bytes,
                    places);
}

void ptx::locate(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places,
                 bool is_store) {
    switch (i.space) {
    case address_space::PARAMETER:
        return place_in_array(w, i, read_addresses(w, i, active), w.b->parameters, 0, w.b->k.source.parameter_bytes,
                              bytes, places);
    case address_space::LOCAL:
        return locate_local(w, i, active, bytes, places);
    case address_space::SHARED:
        return locate_shared(w, i, active, bytes, places);
    case address_space::GLOBAL:
        return locate_global(w, i, active, bytes, places, is_store);
    case address_space::GENERIC:
        return locate_generic(w, i, active, bytes, places, is_store);
    }
}
