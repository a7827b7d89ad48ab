/* Instructions that touch memory. */
#include "emulator/ptx/machine.h"

#include <string.h>

using namespace ptx;
using std::string_view;

namespace {

/* Lanes that have ended may take a value too. A whole warp's loop needs no mask, and is unrolled. */
template <typename Element, typename Word>
void fill_register(Word *words, const warp &w, uint8_t *const *places, uint32_t n, uint32_t active) {
    /* NOLINTNEXTLINE(bugprone-signed-char-misuse): ld.s8 extends the sign */
    auto fill = [=](uint32_t lane) { words[lane] = reinterpret_cast<const Element *>(places[lane])[n]; };
    if (active != w.alive) return for_each_lane(active, fill);
#pragma GCC unroll 8
    for (uint32_t lane = 0; lane < LANES; lane++) fill(lane);
}

/* A register may be wider than the element, which is then extended or cut. */
template <typename Element> void load(warp &w, const instruction &i, uint32_t active) {
    uint8_t *places[LANES];
    locate(w, i, active, i.count * sizeof(Element), places, false);
    for (uint32_t n = 0; n < i.count; n++) {
        if (i.is_wide) {
            fill_register<Element>(w.wide_words(i.operands[n]), w, places, n, active);
        } else {
            fill_register<Element>(w.words(i.operands[n]), w, places, n, active);
        }
    }
}

template <typename Element> void store(warp &w, const instruction &i, uint32_t active) {
    uint8_t *places[LANES];
    locate(w, i, active, i.count * sizeof(Element), places, true);
    for (uint32_t n = 0; n < i.count; n++) {
        auto drain = [&](const auto *words) {
            for_each_lane(active, [=](uint32_t lane) { reinterpret_cast<Element *>(places[lane])[n] = words[lane]; });
        };
        if (i.is_wide) {
            drain(w.wide_words(i.operands[n]));
        } else {
            drain(w.words(i.operands[n]));
        }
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

/* Atomics do not race with one another, so to the check of races they are loads. */
void add_atomically(warp &w, const instruction &i, uint32_t active) {
    uint8_t *places[LANES];
    locate(w, i, active, sizeof(uint32_t), places, false);
    for_each_lane(active, [&](uint32_t lane) {
        if (i.space == address_space::GLOBAL) note_atomic(w, places[lane]);
        uint32_t &sum = *reinterpret_cast<uint32_t *>(places[lane]);
        w.words(i.operands[0])[lane] = std::exchange(sum, sum + w.words(i.operands[1])[lane]);
    });
}

/* Until the copy lands, its target holds NaN. The address is the source's, and operand 0 the target's, with the same
 * offset. */
void start_copy(warp &w, const instruction &i, uint32_t active) {
    constexpr uint32_t BYTES = sizeof pending_copy::bytes;
    uint8_t *to[LANES], *from[LANES];
    locate_global(w, i, active, BYTES, from, false);
    locate_copy_target(w, i, active, BYTES, to);
    for_each_lane(active, [&](uint32_t lane) {
        memcpy(w.copies.emplace_back(pending_copy{lane, to[lane]}).bytes, from[lane], BYTES);
        memset(to[lane], 0xff, BYTES);
    });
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

void fence(warp &w, const instruction &, uint32_t) {
    note_fence(w);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void do_nothing(warp &, const instruction &, uint32_t) {}

bool take_prefix(string_view &text, string_view prefix) {
    if (!text.starts_with(prefix)) return false;
    text.remove_prefix(prefix.size());
    return true;
}

address_space take_space(string_view &text, bool is_store) {
    if (take_prefix(text, "global.")) return address_space::GLOBAL;
    if (take_prefix(text, "shared.")) return address_space::SHARED;
    if (take_prefix(text, "local.")) return address_space::LOCAL;
    if (!is_store && take_prefix(text, "param.")) return address_space::PARAMETER;
    return address_space::GENERIC;
}

warp_function *find_transfer(string_view type, bool is_store) {
    if (type == "s8") return is_store ? store<uint8_t> : load<int8_t>;
    if (type == "s16") return is_store ? store<uint16_t> : load<int16_t>;
    if (type == "s32") return is_store ? store<uint32_t> : load<int32_t>;
    if (!take_prefix(type, "u") && !take_prefix(type, "b") && !take_prefix(type, "f")) return nullptr;
    if (type == "8") return is_store ? store<uint8_t> : load<uint8_t>;
    if (type == "16") return is_store ? store<uint16_t> : load<uint16_t>;
    if (type == "32") return is_store ? store<uint32_t> : load<uint32_t>;
    if (type == "64") return is_store ? store<uint64_t> : load<uint64_t>;
    return nullptr;
}

/* ld and st, then [volatile.] [SPACE.] [how it is cached.] [v2. or v4.] TYPE */
bool decode_transfer(decoder &d, const statement &t, instruction &i) {
    string_view rest = t.opcode;
    bool is_store = take_prefix(rest, "st.");
    if (!is_store && !take_prefix(rest, "ld.")) return false;
    if (is_store) take_prefix(rest, "volatile.");
    bool polls = t.opcode == "ld.volatile.global.u32";
    i.space = take_space(rest, is_store);
    i.is_read_only = take_prefix(rest, "nc.");
    for (string_view caching : {"cs.", "cv."}) take_prefix(rest, caching);
    i.count = take_prefix(rest, "v4.") ? 4 : take_prefix(rest, "v2.") ? 2 : 1;
    i.act = polls ? poll : find_transfer(rest, is_store);
    if (!i.act) return false;

    if (is_store) {
        expect_operands(t, {1, i.count});
    } else {
        expect_operands(t, {i.count, 1});
    }
    decode_address(d, t.operands[!is_store], i);
    const std::vector<term> &values = t.operands[is_store].terms;
    i.is_wide = !polls && (rest.ends_with("64") || d.is_wide(values[0], false));
    for (size_t n = 0; n < i.count; n++)
        i.operands[n] = is_store ? d.source(values[n], i.is_wide) : d.result(values[n], i.is_wide);
    return true;
}

} // namespace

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
                                                                 {"fence.acq_rel.gpu", fence},
                                                                 {"membar.gl", fence},
                                                                 {"membar.sys", fence}};
    i.kind = flow::EFFECT;
    if (auto found = plain.find(t.opcode); found != plain.end()) {
        i.act = found->second;
    } else if (t.opcode == "atom.shared.add.u32" || t.opcode == "atom.global.add.u32") {
        expect_operands(t, {1, 1, 1});
        i.space = t.opcode.starts_with("atom.shared") ? address_space::SHARED : address_space::GLOBAL;
        decode_address(d, t.operands[1], i);
        i.operands[0] = d.result(t.operands[0].terms[0], false);
        i.operands[1] = d.source(t.operands[2].terms[0], false);
        i.act = add_atomically;
    } else if (t.opcode == "cp.async.cg.shared.global") {
        expect_operands(t, {1, 1, 1});
        if (t.operands[0].offset != t.operands[1].offset || t.operands[2].terms[0].name != "16") return false;
        i.operands[0] = d.source(t.operands[0].terms[0], false);
        decode_address(d, t.operands[1], i);
        i.act = start_copy;
    } else {
        return decode_transfer(d, t, i);
    }
    return true;
}
