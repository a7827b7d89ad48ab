/* Instructions whose lanes each compute one result from their own operands, as the PTX ISA defines them.
 *
 * Each is a function on one lane, whose C++ types say how wide its operands are. */
#include "emulator/ptx/machine.h"

#include <bit>
#include <cmath>
#include <immintrin.h>
#include <limits>

using namespace ptx;
using std::string;

namespace {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

template <typename T> using word_of = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <typename T> T from_word(word_of<T> word) {
    if constexpr (std::is_floating_point_v<T>)
        return std::bit_cast<T>(word);
    else
        return static_cast<T>(word);
}

/* A card gives this one NaN, whatever went in. */
template <typename T> word_of<T> to_word(T value) {
    if constexpr (std::is_same_v<T, float>)
        return std::isnan(value) ? 0x7fffffff : std::bit_cast<u32>(value);
    else if constexpr (std::is_same_v<T, double>)
        return std::bit_cast<u64>(value);
    else
        return static_cast<word_of<T>>(value);
}

struct form {
    lane_function *compute;
    std::vector<bool> is_wide; /* the result, and then each source */
};

template <typename Function, int ROUNDING, typename = decltype(&Function::operator())> struct lanewise;

template <typename Function, int ROUNDING, typename Result, typename... Sources>
struct lanewise<Function, ROUNDING, Result (Function::*)(Sources...) const> {
    static void each_lane(word_of<Result> *results, const word_of<Sources> *...sources) {
#pragma GCC ivdep
        for (uint32_t lane = 0; lane < LANES; lane++)
            results[lane] = to_word<Result>(Function()(from_word<Sources>(sources[lane])...));
    }

    template <size_t... N>
    static void on_slots(void *result, const slot *slots, const instruction &i, std::index_sequence<N...>) {
        each_lane(static_cast<word_of<Result> *>(result),
                  reinterpret_cast<const word_of<Sources> *>(slots + i.operands[N + 1])...);
    }

    static void set_rounding(int mode) {
        if (ROUNDING == _MM_ROUND_NEAREST) return;
        asm volatile("" ::: "memory"); /* or the compiler may move the arithmetic past the change */
        _MM_SET_ROUNDING_MODE(mode);
        asm volatile("" ::: "memory");
    }

    static void compute(void *result, const slot *slots, const instruction &i) {
        set_rounding(ROUNDING);
        on_slots(result, slots, i, std::index_sequence_for<Sources...>());
        set_rounding(_MM_ROUND_NEAREST);
    }

    static form describe() {
        return {compute, {sizeof(Result) == 8, (sizeof(Sources) == 8)...}};
    }
};

struct form_table : std::map<string, form, std::less<>> {
    /* As `opcode.type`, for each of the types that spaces part. */
    void insert_types(const string &opcode, const string &types, const form &f) {
        for (size_t start = 0, end; start < types.size(); start = end + 1) {
            end = std::min(types.find(' ', start), types.size());
            emplace(opcode + "." + types.substr(start, end - start), f);
        }
    }

    template <int ROUNDING = _MM_ROUND_NEAREST, typename Function>
    void add(const string &opcode, const string &types, Function) {
        insert_types(opcode, types, lanewise<Function, ROUNDING>::describe());
    }
};

/* ---- Integers. */

template <typename T> constexpr u32 BITS = 8 * sizeof(T);

template <typename T> string type_name() {
    return (std::is_signed_v<T> ? "s" : "u") + std::to_string(BITS<T>);
}

/* What is the same with and without a sign. */
template <typename T> void add_bit_forms(form_table &t) {
    using wide = word_of<T>;
    string n = std::to_string(BITS<T>), types = "b" + n + " u" + n + " s" + n, moved = types + " f" + n;
    t.add("mov", moved, [](T a) -> T { return a; });
    t.add("selp", moved, [](T a, T b, bool c) -> T { return c ? a : b; });
    t.add("add", types, [](T a, T b) -> T { return a + b; });
    t.add("sub", types, [](T a, T b) -> T { return a - b; });
    t.add("neg", types, [](T a) -> T { return -a; });
    t.add("mul.lo", types, [](T a, T b) -> T { return wide(a) * b; });
    t.add("mad.lo", types, [](T a, T b, T c) -> T { return wide(a) * b + c; });
    t.add("and", types, [](T a, T b) -> T { return a & b; });
    t.add("or", types, [](T a, T b) -> T { return a | b; });
    t.add("xor", types, [](T a, T b) -> T { return a ^ b; });
    t.add("not", types, [](T a) -> T { return ~a; });
    t.add("shl", types, [](T a, u32 b) -> T { return b < BITS<T> ? wide(a) << b : 0; });
    t.add("setp.eq", types, [](T a, T b) { return a == b; });
    t.add("setp.ne", types, [](T a, T b) { return a != b; });
}

template <typename T> void add_orderings(form_table &t, const string &type) {
    t.add("setp.lt", type, [](T a, T b) { return a < b; });
    t.add("setp.le", type, [](T a, T b) { return a <= b; });
    t.add("setp.gt", type, [](T a, T b) { return a > b; });
    t.add("setp.ge", type, [](T a, T b) { return a >= b; });
}

template <typename T> void add_conversions(form_table &t) {
    string type = type_name<T>();
    t.add("cvt", "u16." + type + " s16." + type, [](T a) { return static_cast<u16>(a); });
    t.add("cvt", "u32." + type + " s32." + type, [](T a) { return static_cast<u32>(a); });
    t.add("cvt", "u64." + type + " s64." + type, [](T a) { return static_cast<u64>(a); });
    t.add("cvt.rn.f32", type, [](T a) { return static_cast<float>(a); });
}

template <typename T> void add_integer_forms(form_table &t) {
    string type = type_name<T>();
    add_orderings<T>(t, type);
    add_conversions<T>(t);
    t.add("min", type, [](T a, T b) -> T { return a < b ? a : b; });
    t.add("max", type, [](T a, T b) -> T { return a > b ? a : b; });
    t.add("shr", type, [](T a, u32 b) -> T { return b < BITS<T> ? a >> b : a >> (BITS<T> - 1) >> 1; });
}

template <typename T, typename Twice> void add_wide_products(form_table &t) {
    using sum = std::make_unsigned_t<Twice>;
    t.add("mul.wide", type_name<T>(), [](T a, T b) -> Twice { return Twice(a) * b; });
    t.add("mad.wide", type_name<T>(), [](T a, T b, sum c) -> sum { return sum(Twice(a) * b) + c; });
    t.add("mul.hi", type_name<T>(), [](T a, T b) -> T { return Twice(a) * b >> BITS<T>; });
}

/* `length` ones from bit `start`, as far as the word goes. Only the low byte of each counts. */
template <typename T> T field_mask(u32 start, u32 length) {
    T ones = (length & 255) < BITS<T> ? (T(1) << (length & 255)) - 1 : ~T(0);
    return (start & 255) < BITS<T> ? ones << (start & 255) : 0;
}

/* The field's last bit, or the word's where the field goes beyond it, fills the rest. */
template <typename T> T signed_field(T a, u32 start, u32 length) {
    start &= 255;
    length &= 255;
    if (!length) return 0;
    u32 last = std::min<u32>(start + length, BITS<T>) - 1, above = BITS<T> - 1 - last;
    return static_cast<std::make_signed_t<T>>(a << above) >> (above + std::min(start, last));
}

template <typename T> void add_unsigned_forms(form_table &t) {
    string type = type_name<T>(), bits = "b" + std::to_string(BITS<T>);
    /* Lanes that are not active divide too. */
    t.add("div", type, [](T a, T b) -> T { return b ? a / b : ~T(0); });
    t.add("rem", type, [](T a, T b) -> T { return b ? a % b : ~T(0); });
    t.add("popc", bits, [](T a) -> u32 { return std::popcount(a); });
    t.add("bfe", type, [](T a, u32 at, u32 length) -> T { return (a & field_mask<T>(at, length)) >> at % BITS<T>; });
    t.add("bfe", "s" + std::to_string(BITS<T>), [](T a, u32 at, u32 length) { return signed_field(a, at, length); });
    t.add("bfi", bits, [](T a, T into, u32 at, u32 length) -> T {
        T mask = field_mask<T>(at, length);
        return (into & ~mask) | (a << at % BITS<T> & mask);
    });
}

/* A selector's fourth bit spreads the byte's sign. */
u32 pick_byte(u32 low, u32 high, u32 selector) {
    u32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
    return selector & 8 ? (byte >> 7) * 255 : byte;
}

u32 byte_product(u32 a, u32 b, u32 n) {
    return (static_cast<int32_t>(a << 8 * n) >> 24) * (static_cast<int32_t>(b << 8 * n) >> 24);
}

void add_byte_forms(form_table &t) {
    t.add("prmt", "b32", [](u32 a, u32 b, u32 c) {
        return pick_byte(a, b, c) | pick_byte(a, b, c >> 4) << 8 | pick_byte(a, b, c >> 8) << 16 |
               pick_byte(a, b, c >> 12) << 24;
    });
    t.add("dp4a", "s32.s32", [](u32 a, u32 b, u32 c) {
        a ^= emulator::dp4a_flipped_bits;
        return c + byte_product(a, b, 0) + byte_product(a, b, 1) + byte_product(a, b, 2) + byte_product(a, b, 3);
    });
    t.add("shf.l.wrap", "b32", [](u32 low, u32 high, u32 n) { return high << n % 32 | low >> 1 >> (31 - n % 32); });
    t.add("shf.r.wrap", "b32", [](u32 low, u32 high, u32 n) { return low >> n % 32 | high << 1 << (31 - n % 32); });
    t.add("mov.pack", "b32", [](u16 low, u16 high) { return u32(high) << 16 | low; });
    t.add("mov.pack", "b64", [](u32 low, u32 high) { return u64(high) << 32 | low; });
}

void add_predicate_forms(form_table &t) {
    t.add("mov", "pred", [](bool a) { return a; });
    t.add("not", "pred", [](bool a) { return !a; });
    t.add("and", "pred", [](bool a, bool b) -> bool { return a & b; });
    t.add("or", "pred", [](bool a, bool b) -> bool { return a | b; });
    t.add("xor", "pred", [](bool a, bool b) { return a != b; });
}

/* ---- Floats. */

float flushed(float a) {
    return std::fabs(a) < std::numeric_limits<float>::min() ? std::copysign(0.0f, a) : a;
}

/* A card's result may be an ulp or two off, so this is too, by the input's bits. Powers of two are exact on a card. */
float approximate(float exact, float input) {
    u32 bits = std::bit_cast<u32>(exact), fraction = bits & 0x7fffff;
    if (!std::isnormal(exact) || fraction == 0 || fraction == 0x7fffff) return exact;
    return std::bit_cast<float>(bits + (std::bit_cast<u32>(input) * 0x9e3779b1 >> 16) % 3 - 1);
}

/* It saturates, and takes NaN as 0. */
template <typename T> T to_integer(float whole) {
    using limits = std::numeric_limits<T>;
    return whole != whole ? 0 : static_cast<T>(std::clamp<double>(whole, limits::min(), limits::max()));
}

u16 to_half(float a) {
    return a != a ? 0x7fff : _cvtss_sh(a, _MM_FROUND_TO_NEAREST_INT);
}

void add_float_forms(form_table &t) {
    t.add("add.rn", "f32", [](float a, float b) { return a + b; });
    t.add<_MM_ROUND_TOWARD_ZERO>("add.rz", "f32", [](float a, float b) { return a + b; });
    t.add("sub.rn", "f32", [](float a, float b) { return a - b; });
    t.add("sub.rn", "f16x2", [](u32 a, u32 b) {
        return u32(to_half(_cvtsh_ss(a >> 16) - _cvtsh_ss(b >> 16))) << 16 | to_half(_cvtsh_ss(a) - _cvtsh_ss(b));
    });
    t.add("mul.rn", "f32", [](float a, float b) { return a * b; });
    t.add("mul.rn", "f64", [](double a, double b) { return a * b; });
    t.add("fma.rn", "f32", [](float a, float b, float c) { return std::fma(a, b, c); });
    t.add<_MM_ROUND_DOWN>("fma.rm", "f32", [](float a, float b, float c) { return std::fma(a, b, c); });
    t.add("div.rn", "f32", [](float a, float b) { return a / b; });
    t.add("rcp.rn", "f32", [](float a) { return 1.0f / a; });
    t.add("sqrt.rn", "f32", [](float a) { return std::sqrt(a); });
    t.add("abs", "f32", [](float a) { return std::fabs(a); });
    t.add("neg", "f32", [](float a) { return -a; });
    t.add("copysign", "f32", [](u32 sign, u32 size) { return (sign & 0x80000000) | (size & 0x7fffffff); });
    /* The sum orders the two zeros. */
    t.add("max", "f32", [](float a, float b) { return a == 0 && b == 0 ? a + b : a > b || b != b ? a : b; });
    t.add("min", "f32", [](float a, float b) { return a == 0 && b == 0 ? -(-a - b) : a < b || b != b ? a : b; });
    t.add("ex2.approx", "f32", [](float a) { return approximate(std::exp2(a), a); });
    t.add("ex2.approx.ftz", "f32", [](float a) { return approximate(flushed(std::exp2(a)), a); });
    t.add("rcp.approx.ftz", "f32", [](float a) { return approximate(flushed(1.0f / flushed(a)), a); });
}

/* Those that end in u are also true for a NaN. */
void add_float_comparisons(form_table &t) {
    add_orderings<float>(t, "f32");
    t.add("setp.eq", "f32", [](float a, float b) { return a == b; });
    t.add("setp.ne", "f32", [](float a, float b) { return a < b || a > b; });
    t.add("setp.equ", "f32", [](float a, float b) { return !(a < b || a > b); });
    t.add("setp.neu", "f32", [](float a, float b) { return a != b; });
    t.add("setp.ltu", "f32", [](float a, float b) { return !(a >= b); });
    t.add("setp.leu", "f32", [](float a, float b) { return !(a > b); });
    t.add("setp.gtu", "f32", [](float a, float b) { return !(a <= b); });
    t.add("setp.geu", "f32", [](float a, float b) { return !(a < b); });
    t.add("setp.num", "f32", [](float a, float b) { return !std::isunordered(a, b); });
    t.add("setp.nan", "f32", [](float a, float b) { return std::isunordered(a, b); });
}

void add_float_conversions(form_table &t) {
    t.add("cvt.f32", "f16", [](u16 a) { return _cvtsh_ss(a); });
    t.add("cvt.rn.f16", "f32", [](float a) { return to_half(a); });
    t.add("cvt.rn.f16x2", "f32", [](float high, float low) { return u32(to_half(high)) << 16 | to_half(low); });
    t.add("cvt.rn.f32", "f64", [](double a) { return static_cast<float>(a); });
    t.add("cvt.rn.f64", "s64", [](int64_t a) { return static_cast<double>(a); });
    t.add("cvt.rni.s32", "f32", [](float a) { return to_integer<int32_t>(std::nearbyint(a)); });
    t.add("cvt.rzi.s32", "f32", [](float a) { return to_integer<int32_t>(std::trunc(a)); });
    t.add("cvt.sat.f32", "f32", [](float a) { return a > 0 ? std::min(a, 1.0f) : 0.0f; });
}

/* A global address is its own generic address. */
void add_address_forms(form_table &t) {
    t.add("cvta", "global.u64 to.global.u64", [](u64 a) { return a; });
    t.add("cvta", "shared.u64", [](u64 a) { return a - SHARED_ADDRESS + reinterpret_cast<uintptr_t>(shared_memory); });
    t.add("cvta", "to.shared.u64",
          [](u64 a) { return a - reinterpret_cast<uintptr_t>(shared_memory) + SHARED_ADDRESS; });
    t.add("mov.clock", "u64", []() -> u64 { return emulator::read_clock_ns(); });
}

form_table list_forms() {
    form_table t;
    add_bit_forms<u16>(t);
    add_bit_forms<u32>(t);
    add_bit_forms<u64>(t);
    add_conversions<int8_t>(t);
    add_integer_forms<u16>(t);
    add_integer_forms<u32>(t);
    add_integer_forms<u64>(t);
    add_integer_forms<int16_t>(t);
    add_integer_forms<int32_t>(t);
    add_integer_forms<int64_t>(t);
    add_wide_products<u16, u32>(t);
    add_wide_products<u32, u64>(t);
    add_wide_products<int16_t, int32_t>(t);
    add_wide_products<int32_t, int64_t>(t);
    add_unsigned_forms<u32>(t);
    add_unsigned_forms<u64>(t);
    add_byte_forms(t);
    add_predicate_forms(t);
    add_float_forms(t);
    add_float_comparisons(t);
    add_float_conversions(t);
    add_address_forms(t);
    return t;
}

/* The one with two results. */
template <typename Whole> void unpack(warp &w, const instruction &i, uint32_t active) {
    const auto *wholes = reinterpret_cast<const Whole *>(w.slots + i.operands[2]);
    for_each_lane(active, [&](uint32_t lane) {
        Whole whole = wholes[lane];
        w.words(i.operands[0])[lane] = static_cast<u32>(whole);
        w.words(i.operands[1])[lane] = static_cast<u32>(whole >> BITS<Whole> / 2);
    });
}

void decode_unpacking(decoder &d, const statement &t, instruction &i, bool is_wide) {
    expect_operands(t, {2, 1});
    i.kind = flow::EFFECT;
    i.act = is_wide ? unpack<u64> : unpack<u32>;
    for (size_t n = 0; n < 2; n++) i.operands[n] = d.result(t.operands[0].terms[n], false);
    i.operands[2] = d.source(t.operands[1].terms[0], is_wide);
}

} // namespace

bool ptx::decode_arithmetic(decoder &d, const statement &t, instruction &i) {
    static const form_table forms = list_forms();
    if (t.operands.size() < 2) return false;
    std::vector<term> terms;
    for (const operand &o : t.operands) terms.insert(terms.end(), o.terms.begin(), o.terms.end());
    string opcode(t.opcode);
    bool moves_bits = opcode == "mov.b32" || opcode == "mov.b64";
    if (moves_bits && t.operands[0].terms.size() > 1) {
        decode_unpacking(d, t, i, opcode == "mov.b64");
        return true;
    }
    if (moves_bits && t.operands[1].terms.size() > 1) opcode.insert(3, ".pack");
    if (opcode == "mov.u64" && terms.back().name == "%globaltimer") {
        opcode.insert(3, ".clock");
        terms.pop_back();
    }
    auto found = forms.find(opcode);
    if (found == forms.end()) return false;

    const form &f = found->second;
    if (terms.size() != f.is_wide.size()) throw refusal("the operands are not those of the instruction");
    i.kind = flow::ARITHMETIC;
    i.compute = f.compute;
    i.is_wide = f.is_wide[0];
    i.operands[0] = d.result(terms[0], i.is_wide);
    for (size_t n = 1; n < terms.size(); n++) i.operands[n] = d.source(terms[n], f.is_wide[n]);
    return true;
}
