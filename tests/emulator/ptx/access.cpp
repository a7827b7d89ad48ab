/* Instructions that touch memory. Every lane's access must be aligned, and lie within one allocation. */
#include "emulator/ptx/machine.h"

#include <string.h>

using namespace ptx;
using emulator::reachable_range;
using std::string_view;

namespace {

enum class space { PARAMETER, LOCAL, SHARED, GLOBAL, GENERIC };

uint64_t address_of(const warp &w, const instruction &i, uint32_t lane) {
    if (i.has_wide_address) return w.wide_words(i.address)[lane] + i.offset;
    return w.words(i.address)[lane] + static_cast<uint32_t>(i.offset);
}

uint8_t *place_within(const warp &w, const instruction &i, const uint8_t *start, uint64_t size, uint64_t offset,
                      uint32_t bytes) {
    if (offset >= size || bytes > size - offset) fault_at(w, i, "an access is out of bounds");
    if (offset & (bytes - 1)) fault_at(w, i, "an access is misaligned");
    return const_cast<uint8_t *>(start) + offset;
}

/* A module's tables never change, so a kernel that starts early may read them at once. */
reachable_range find_global(const warp &w, const instruction &i, const uint8_t *at, uint32_t active, bool is_store) {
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

void locate_global(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places,
                   bool is_store) {
    reachable_range r = {};
    for_each_lane(active, [&](uint32_t lane) {
        uint64_t address = address_of(w, i, lane);
        places[lane] = reinterpret_cast<uint8_t *>(address);
        if (address - reinterpret_cast<uintptr_t>(r.start) >= r.bytes)
            r = find_global(w, i, places[lane], active, is_store);
        if (places[lane] + bytes > r.start + r.bytes) fault_at(w, i, "an access is out of bounds");
        if (address & (bytes - 1)) fault_at(w, i, "an access is misaligned");
        if (r.is_pinned && !is_store) emulator::counts.link_bytes += bytes;
    });
    check_races(w, i, places, active, bytes, is_store);
    traffic &totals = w.b->k.totals;
    if (w.b->counts_traffic)
        (is_store ? totals.stored_sectors : totals.loaded_sectors) += count_sectors(places, active);
}

void locate_shared_from(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places,
                        uint64_t first_address) {
    for_each_lane(active, [&](uint32_t lane) {
        places[lane] =
            place_within(w, i, shared_memory, w.b->shared_bytes, address_of(w, i, lane) - first_address, bytes);
    });
    if (w.b->counts_traffic) w.b->k.totals.bank_conflicts += count_bank_conflicts(places, active, bytes);
}

template <space SPACE>
void locate(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places, bool is_store) {
    const entry &e = w.b->k.source;
    if constexpr (SPACE == space::SHARED) {
        locate_shared(w, i, active, bytes, places);
    } else if constexpr (SPACE == space::GLOBAL) {
        locate_global(w, i, active, bytes, places, is_store);
    } else if constexpr (SPACE == space::GENERIC) {
        uint64_t window = reinterpret_cast<uintptr_t>(shared_memory);
        uint32_t in_shared = 0;
        for_each_lane(active, [&](uint32_t lane) {
            if (address_of(w, i, lane) - window < sizeof shared_memory) in_shared |= 1u << lane;
        });
        locate_shared_from(w, i, in_shared, bytes, places, window);
        locate_global(w, i, active & ~in_shared, bytes, places, is_store);
    } else {
        bool is_local = SPACE == space::LOCAL;
        for_each_lane(active, [&](uint32_t lane) {
            const uint8_t *start = is_local ? &w.local[size_t{lane} * e.local_bytes] : w.b->parameters;
            places[lane] =
                place_within(w, i, start, is_local ? e.local_bytes : e.parameter_bytes, address_of(w, i, lane), bytes);
        });
    }
}

/* A register may be wider than the element, which is then extended or cut. */
template <space SPACE, typename Element> void load(warp &w, const instruction &i, uint32_t active) {
    uint8_t *places[LANES];
    locate<SPACE>(w, i, active, i.count * sizeof(Element), places, false);
    for (uint32_t n = 0; n < i.count; n++) {
        auto fill = [&](auto *words) {
            /* NOLINTNEXTLINE(bugprone-signed-char-misuse): ld.s8 extends the sign */
            for_each_lane(active, [&](uint32_t lane) { words[lane] = reinterpret_cast<Element *>(places[lane])[n]; });
        };
        i.is_wide ? fill(w.wide_words(i.operands[n])) : fill(w.words(i.operands[n]));
    }
}

template <space SPACE, typename Element> void store(warp &w, const instruction &i, uint32_t active) {
    uint8_t *places[LANES];
    locate<SPACE>(w, i, active, i.count * sizeof(Element), places, true);
    for (uint32_t n = 0; n < i.count; n++) {
        auto drain = [&](const auto *words) {
            for_each_lane(active, [&](uint32_t lane) { reinterpret_cast<Element *>(places[lane])[n] = words[lane]; });
        };
        i.is_wide ? drain(w.wide_words(i.operands[n])) : drain(w.words(i.operands[n]));
    }
}

/* The kernels use a volatile load only to wait for the host. */
void poll(warp &w, const instruction &i, uint32_t active) {
    uint8_t *places[LANES];
    locate_global(w, i, active, sizeof(uint32_t), places, false);
    for_each_lane(active, [&](uint32_t lane) {
        w.words(i.operands[0])[lane] = emulator::poll_flag(reinterpret_cast<const uint32_t *>(places[lane]));
    });
}

void add_atomically(warp &w, const instruction &i, uint32_t active) {
    uint8_t *places[LANES];
    locate_shared(w, i, active, sizeof(uint32_t), places);
    for_each_lane(active, [&](uint32_t lane) {
        uint32_t &sum = *reinterpret_cast<uint32_t *>(places[lane]);
        w.words(i.operands[0])[lane] = std::exchange(sum, sum + w.words(i.operands[1])[lane]);
    });
}

/* Until the copy lands, its place holds NaN. The address is the source's, and operand 0 the place's. */
void start_copy(warp &w, const instruction &i, uint32_t active) {
    constexpr uint32_t BYTES = sizeof pending_copy::bytes;
    uint8_t *to[LANES], *from[LANES];
    locate_global(w, i, active, BYTES, from, false);
    for_each_lane(active, [&](uint32_t lane) {
        uint32_t offset = w.words(i.operands[0])[lane] - SHARED_ADDRESS;
        to[lane] = place_within(w, i, shared_memory, w.b->shared_bytes, offset, BYTES);
        memcpy(w.copies.emplace_back(pending_copy{lane, to[lane]}).bytes, from[lane], BYTES);
        memset(to[lane], 0xff, BYTES);
    });
    if (w.b->counts_traffic) w.b->k.totals.bank_conflicts += count_bank_conflicts(to, active, BYTES);
}

void finish_copies(warp &w, const instruction &, uint32_t active) {
    std::erase_if(w.copies, [=](const pending_copy &copy) {
        if (active >> copy.lane & 1) memcpy(copy.to, copy.bytes, sizeof copy.bytes);
        return active >> copy.lane & 1;
    });
}

void follow_earlier_kernel(warp &w, const instruction &, uint32_t active) {
    w.early &= ~active;
}

void fence(warp &, const instruction &, uint32_t) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void do_nothing(warp &, const instruction &, uint32_t) {}

bool take_prefix(string_view &text, string_view prefix) {
    if (!text.starts_with(prefix)) return false;
    text.remove_prefix(prefix.size());
    return true;
}

template <space SPACE> warp_function *find_transfer(string_view type, bool is_store) {
    if (type == "s8") return is_store ? store<SPACE, uint8_t> : load<SPACE, int8_t>;
    if (type == "s16") return is_store ? store<SPACE, uint16_t> : load<SPACE, int16_t>;
    if (type == "s32") return is_store ? store<SPACE, uint32_t> : load<SPACE, int32_t>;
    if (!take_prefix(type, "u") && !take_prefix(type, "b") && !take_prefix(type, "f")) return nullptr;
    if (type == "8") return is_store ? store<SPACE, uint8_t> : load<SPACE, uint8_t>;
    if (type == "16") return is_store ? store<SPACE, uint16_t> : load<SPACE, uint16_t>;
    if (type == "32") return is_store ? store<SPACE, uint32_t> : load<SPACE, uint32_t>;
    if (type == "64") return is_store ? store<SPACE, uint64_t> : load<SPACE, uint64_t>;
    return nullptr;
}

/* ld and st, then [volatile.] [SPACE.] [how it is cached.] [v2. or v4.] TYPE */
bool decode_transfer(decoder &d, const statement &t, instruction &i) {
    string_view rest = t.opcode;
    bool is_store = take_prefix(rest, "st.");
    if (!is_store && !take_prefix(rest, "ld.")) return false;
    if (is_store) take_prefix(rest, "volatile.");
    bool polls = t.opcode == "ld.volatile.global.u32";
    auto *find = take_prefix(rest, "global.")               ? find_transfer<space::GLOBAL>
                 : take_prefix(rest, "shared.")             ? find_transfer<space::SHARED>
                 : take_prefix(rest, "local.")              ? find_transfer<space::LOCAL>
                 : !is_store && take_prefix(rest, "param.") ? find_transfer<space::PARAMETER>
                                                            : find_transfer<space::GENERIC>;
    i.is_read_only = take_prefix(rest, "nc.");
    for (string_view caching : {"cs.", "cv."}) take_prefix(rest, caching);
    i.count = take_prefix(rest, "v4.") ? 4 : take_prefix(rest, "v2.") ? 2 : 1;
    i.act = polls ? poll : find(rest, is_store);
    if (!i.act) return false;

    is_store ? expect_operands(t, {1, i.count}) : expect_operands(t, {i.count, 1});
    decode_address(d, t.operands[!is_store], i);
    const std::vector<term> &values = t.operands[is_store].terms;
    i.is_wide = !polls && (rest.ends_with("64") || d.is_wide(values[0], false));
    for (size_t n = 0; n < i.count; n++)
        i.operands[n] = is_store ? d.source(values[n], i.is_wide) : d.result(values[n], i.is_wide);
    return true;
}

} // namespace

void ptx::locate_shared(const warp &w, const instruction &i, uint32_t active, uint32_t bytes, uint8_t **places) {
    locate_shared_from(w, i, active, bytes, places, SHARED_ADDRESS);
}

void ptx::decode_address(decoder &d, const operand &address, instruction &i) {
    if (!address.is_address || address.offset != static_cast<int32_t>(address.offset))
        throw refusal("an address is expected");
    i.has_wide_address = d.is_wide(address.terms[0], true);
    i.address = d.source(address.terms[0], i.has_wide_address);
    i.offset = static_cast<int32_t>(address.offset);
}

bool ptx::decode_access(decoder &d, const statement &t, instruction &i) {
    static const std::map<string_view, warp_function *> plain = {{"cp.async.wait_all", finish_copies},
                                                                 {"griddepcontrol.wait", follow_earlier_kernel},
                                                                 {"griddepcontrol.launch_dependents", do_nothing},
                                                                 {"prefetch.global.L2", do_nothing},
                                                                 {"membar.sys", fence}};
    i.kind = flow::EFFECT;
    if (auto found = plain.find(t.opcode); found != plain.end()) {
        i.act = found->second;
    } else if (t.opcode == "atom.shared.add.u32") {
        expect_operands(t, {1, 1, 1});
        decode_address(d, t.operands[1], i);
        i.operands[0] = d.result(t.operands[0].terms[0], false);
        i.operands[1] = d.source(t.operands[2].terms[0], false);
        i.act = add_atomically;
    } else if (t.opcode == "cp.async.cg.shared.global") {
        expect_operands(t, {1, 1, 1});
        if (t.operands[0].offset || t.operands[2].terms[0].name != "16") return false;
        i.operands[0] = d.source(t.operands[0].terms[0], false);
        decode_address(d, t.operands[1], i);
        i.act = start_copy;
    } else {
        return decode_transfer(d, t, i);
    }
    return true;
}
