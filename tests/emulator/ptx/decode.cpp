/* From statements to instructions: a slot for each register, and the control flow.
 *
 * nvcc names thousands of registers, and most live for a few lines. Those share slots, which keeps a block's registers
 * in the processor's cache. */
#include "emulator/ptx/machine.h"

using namespace ptx;
using std::string_view;

namespace {

struct lifetime {
    uint32_t last_statement, basic_block;
    bool is_seen, is_brief; /* brief: set outright, and last used, within one basic block */
    slot_index at;
};

template <typename Action> void for_each_register(const statement &t, Action action) {
    if (t.is_guarded && t.guard.kind == term::REGISTER) action(t.guard.value, false);
    for (size_t n = t.operands.size(); n--;) {
        bool is_set = n == 0 && !t.operands[0].is_address && !t.is_guarded;
        for (const term &each : t.operands[n].terms) {
            if (each.kind == term::REGISTER) action(each.value, is_set);
        }
    }
}

std::vector<lifetime> find_lifetimes(const entry &e) {
    std::vector<bool> is_labelled(e.statements.size() + 1);
    for (const auto &[name, at] : e.labels) is_labelled[at] = true;
    std::vector<lifetime> lives(e.register_is_wide.size());
    for (uint32_t at = 0, basic_block = 0; at < e.statements.size(); at++) {
        basic_block += is_labelled[at];
        for_each_register(e.statements[at], [&](uint64_t index, bool is_set) {
            lifetime &life = lives[index];
            bool is_brief = life.is_seen ? life.is_brief && life.basic_block == basic_block : is_set;
            life = {at, basic_block, true, is_brief};
        });
        basic_block += e.statements[at].opcode.starts_with("bra");
    }
    return lives;
}

struct kernel_decoder final : decoder {
    kernel &k;
    std::vector<lifetime> lives;
    std::vector<slot_index> free_slots[2]; /* narrow and wide */
    std::map<std::pair<uint64_t, bool>, slot_index> constants;

    explicit kernel_decoder(kernel &decoded) : k(decoded), lives(find_lifetimes(decoded.source)) {}

    slot_index add_slot(bool is_wide) {
        if (k.slot_count > UINT16_MAX - 2) throw refusal("there are too many registers");
        return static_cast<slot_index>(std::exchange(k.slot_count, k.slot_count + 1 + is_wide));
    }

    uint64_t address_of(string_view name) const {
        for (const auto *variables : {&k.source.parameters, &k.source.locals}) {
            auto found = std::ranges::find(*variables, name, &variable::name);
            if (found != variables->end()) return found->offset;
        }
        if (name == k.home->shared_name) return SHARED_ADDRESS;
        auto table = k.home->tables.find(name);
        if (table == k.home->tables.end()) throw refusal(std::string(name) + " is unknown");
        return reinterpret_cast<uintptr_t>(table->second.data());
    }

    slot_index source(const term &t, bool is_wide) override {
        static const std::map<string_view, slot_index> specials = {
            {"%tid.x", THREAD_SLOT},       {"%ntid.x", BLOCK_SIZE_SLOT},  {"%ctaid.x", BLOCK_SLOTS},
            {"%ctaid.y", BLOCK_SLOTS + 1}, {"%ctaid.z", BLOCK_SLOTS + 2}, {"%nctaid.x", GRID_SLOTS},
            {"%nctaid.y", GRID_SLOTS + 1}, {"%nctaid.z", GRID_SLOTS + 2}};
        if (t.kind == term::REGISTER) return result(t, is_wide);
        if (auto special = specials.find(t.name); special != specials.end() && !is_wide) return special->second;
        uint64_t value = t.kind == term::NUMBER ? t.value : address_of(t.name);
        slot_index &at = constants[{value, is_wide}];
        if (at == NO_SLOT) k.constants.push_back({at = add_slot(is_wide), is_wide, value});
        return at;
    }

    slot_index result(const term &t, bool is_wide) override {
        if (t.kind != term::REGISTER || k.source.register_is_wide[t.value] != is_wide)
            throw refusal(std::string(t.name) + " is not a register of the right width");
        lifetime &life = lives[t.value];
        std::vector<slot_index> &spare = free_slots[is_wide];
        if (life.at != NO_SLOT) return life.at;
        if (!life.is_brief || spare.empty()) return life.at = add_slot(is_wide);
        life.at = spare.back();
        spare.pop_back();
        return life.at;
    }

    bool is_wide(const term &t, bool otherwise) const override {
        return t.kind == term::REGISTER ? k.source.register_is_wide[t.value] : otherwise;
    }

    /* After the statement, so that no result shares a slot with another register of it. */
    void free_dead_slots(uint32_t at) {
        for_each_register(k.source.statements[at], [&](uint64_t index, bool) {
            lifetime &life = lives[index];
            if (life.is_brief && life.last_statement == at && life.at != NO_SLOT)
                free_slots[k.source.register_is_wide[index]].push_back(std::exchange(life.at, NO_SLOT));
        });
    }
};

bool decode_control(const entry &e, const statement &t, instruction &i) {
    if (t.opcode == "bra" || t.opcode == "bra.uni") {
        expect_operands(t, {1});
        auto label = e.labels.find(t.operands[0].terms[0].name);
        if (label == e.labels.end() || label->second == e.statements.size()) throw refusal("the label is unknown");
        i.kind = flow::BRANCH;
        i.offset = static_cast<int32_t>(label->second);
        return true;
    }
    if (t.opcode == "bar.sync") {
        expect_operands(t, {1});
        i.kind = flow::BARRIER;
        return t.operands[0].terms[0].name == "0" && !t.is_guarded;
    }
    i.kind = flow::EXIT;
    return t.opcode == "ret";
}

instruction decode_statement(kernel_decoder &d, const statement &t) {
    instruction i = {};
    if (t.is_guarded) i.guard = d.result(t.guard, false);
    i.negates_guard = t.negates_guard;
    if (decode_access(d, t, i) || decode_arithmetic(d, t, i) || decode_collective(d, t, i) ||
        decode_control(d.k.source, t, i)) {
        return i;
    }
    throw refusal("the instruction is unknown");
}

} // namespace

void ptx::expect_operands(const statement &t, std::initializer_list<size_t> term_counts) {
    if (!std::ranges::equal(t.operands, term_counts, {}, [](const operand &o) { return o.terms.size(); }))
        throw refusal("the operands are not those of the instruction");
}

kernel ptx::decode_kernel(std::string name, const parsed_module &home, string_view text) {
    kernel k = {std::move(name), &home, parse_entry(text)};
    k.slot_count = FIXED_SLOTS;
    kernel_decoder d(k);
    for (uint32_t at = 0; at < k.source.statements.size(); at++) {
        try {
            k.code.push_back(decode_statement(d, k.source.statements[at]));
        } catch (const refusal &r) {
            throw refusal(r.what() + (": " + std::string(k.source.statements[at].text)));
        }
        d.free_dead_slots(at);
        k.has_global_atomics |= k.source.statements[at].opcode.starts_with("atom.global.");
    }
    bool leaves = !k.code.empty() && !k.code.back().guard &&
                  (k.code.back().kind == flow::EXIT || k.code.back().kind == flow::BRANCH);
    if (!leaves) throw refusal("the code runs off its end");
    return k;
}
