/* The longest chain of round trips to global memory that a block must make one after the other.
 *
 * Only a global load takes time: one trip. ptxas orders the instructions between two branches as it likes, so within
 * such a stretch a load starts as soon as its address is known. A warp issues in order, so the next stretch starts when
 * every value that this one used has come. A move between registers is no use. A barrier waits for the slowest warp. */
#include "emulator/ptx/machine.h"

using namespace ptx;

namespace {

bool loads_globally(const instruction &i, const statement &t) {
    bool may_be_global = i.space == address_space::GLOBAL || i.space == address_space::GENERIC;
    return i.kind == flow::EFFECT && may_be_global && t.opcode.starts_with("ld.");
}

bool has_results(const instruction &i, const statement &t) {
    return i.kind != flow::BRANCH && t.operands.size() > 1 && !t.operands[0].is_address;
}

uint32_t arrival_of_sources(const trip_clock &c, const instruction &i, const statement &t) {
    uint32_t time = std::max(c.stretch_start, t.is_guarded ? c.arrivals[t.guard.value] : 0);
    for (size_t n = has_results(i, t); n < t.operands.size(); n++) {
        for (const term &each : t.operands[n].terms) {
            if (each.kind == term::REGISTER) time = std::max(time, c.arrivals[each.value]);
        }
    }
    return time;
}

} // namespace

/* The clocks run on from the block before, past its unused loads, so that no register needs clearing. */
void ptx::start_trips(std::vector<warp> &warps) {
    uint32_t start = warps[0].trips.latest_use + 2;
    for (warp &w : warps) {
        trip_clock &c = w.trips;
        c.arrivals.resize(w.b->k.source.register_is_wide.size());
        c.block_start = c.stretch_start = c.latest_use = c.copies_arrive = start;
    }
}

void ptx::count_trips(warp &w, const instruction &i, bool is_active) {
    const kernel &k = w.b->k;
    const statement &t = k.source.statements[&i - k.code.data()];
    trip_clock &c = w.trips;
    if (!is_active && i.kind != flow::BRANCH) return;

    uint32_t time = arrival_of_sources(c, i, t);
    bool is_copy = i.kind == flow::EFFECT && t.opcode.starts_with("cp.async.");
    bool awaits_copies = is_copy && t.opcode.starts_with("cp.async.wait");
    if (awaits_copies) time = std::max(time, c.copies_arrive);
    if (is_copy && !awaits_copies) c.copies_arrive = std::max(c.copies_arrive, time + 1);
    if (!t.opcode.starts_with("mov.")) c.latest_use = std::max(c.latest_use, time);
    if (i.kind == flow::BRANCH || awaits_copies || t.opcode.starts_with("bar.")) c.stretch_start = c.latest_use;

    if (!has_results(i, t)) return;
    for (const term &each : t.operands[0].terms) {
        if (each.kind == term::REGISTER) c.arrivals[each.value] = time + loads_globally(i, t);
    }
}

void ptx::join_trips(std::vector<warp> &warps) {
    uint32_t latest = 0;
    for (const warp &w : warps) latest = std::max(latest, w.trips.latest_use);
    for (warp &w : warps) w.trips.stretch_start = w.trips.latest_use = latest;
    launch_record &record = *warps[0].b->record;
    record.most_trips = std::max(record.most_trips, latest - warps[0].trips.block_start);
}
