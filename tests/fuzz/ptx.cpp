/* The input is a file of PTX, for the emulator's parser. */
#include "emulator/ptx/syntax.h"
#include "support/check.h"

extern "C" {
#include "fuzz/fuzz.h"
}

static void check_entry(const ptx::entry &e) {
    for (const ptx::statement &t : e.statements) {
        for (const ptx::operand &o : t.operands) {
            CHECK(!o.terms.empty());
            for (const ptx::term &each : o.terms)
                CHECK(each.kind != ptx::term::REGISTER || each.value < e.register_is_wide.size());
        }
    }
    for (const ptx::variable &v : e.parameters) CHECK_LE(v.offset + v.bytes, e.parameter_bytes);
}

void fuzz_one(slice input) {
    try {
        for (const auto &[name, text] : ptx::parse_module({input.data, input.size}).entries)
            check_entry(ptx::parse_entry(text));
    } catch (const ptx::refusal &r) {
        CHECK(*r.what());
    }
}
