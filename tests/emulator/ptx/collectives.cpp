/* Instructions in which a warp's lanes exchange values: shuffles, ldmatrix and mma. */
#include "emulator/ptx/layouts.h"
#include "emulator/ptx/machine.h"

#include <array>
#include <bit>
#include <immintrin.h>
#include <string.h>

using namespace ptx;

namespace {

void meet(warp &, const instruction &, uint32_t) {}

/* Operands: the result, whether the partner was in range, the value, the distance and the range. */
void shuffle_across(warp &w, const instruction &i, uint32_t active) {
    slot values = w.slots[i.operands[2]];
    for_each_lane(active, [&](uint32_t lane) {
        uint32_t range = w.words(i.operands[4])[lane], segment = range >> 8 & 31, members = w.words(i.members)[lane];
        uint32_t partner = lane ^ (w.words(i.operands[3])[lane] & 31);
        bool is_in_range = partner <= ((lane & segment) | (range & 31 & ~segment));
        if (!is_in_range) partner = lane;
        if (!(members >> lane & 1) || !((members & active) >> partner & 1))
            fault_at(w, i, "a shuffle reads a lane outside its team");
        w.words(i.operands[0])[lane] = values.words[partner];
        w.words(i.operands[1])[lane] = is_in_range;
    });
}

/* [value][lane], for every `STEP`th value. */
template <layout LAYOUT, uint32_t STEP = 1>
constexpr auto INDICES = [] {
    std::array<std::array<uint16_t, LANES>, LAYOUT.value.size() / STEP> indices = {};
    for (uint32_t value = 0; value < indices.size(); value++) {
        for (uint32_t lane = 0; lane < LANES; lane++) indices[value][lane] = LAYOUT(lane, value * STEP) / STEP;
    }
    return indices;
}();

/* A lane's values lie in its registers one after the other, lowest bits first. */
template <typename Element> Element &value_of(const warp &w, const slot_index *registers, uint32_t lane, uint32_t n) {
    constexpr uint32_t PER_WORD = sizeof(uint32_t) / sizeof(Element);
    return reinterpret_cast<Element *>(w.words(registers[n / PER_WORD]) + lane)[n % PER_WORD];
}

template <layout LAYOUT, typename Element> void gather(const warp &w, const slot_index *registers, Element *whole) {
    for (uint32_t n = 0; n < LAYOUT.value.size(); n++) {
        for (uint32_t lane = 0; lane < LANES; lane++)
            whole[INDICES<LAYOUT>[n][lane]] = value_of<Element>(w, registers, lane, n);
    }
}

template <auto &TABLE, typename Element>
void scatter(const warp &w, const slot_index *registers, const Element *whole) {
    for (uint32_t n = 0; n < TABLE.size(); n++) {
        for (uint32_t lane = 0; lane < LANES; lane++) value_of<Element>(w, registers, lane, n) = whole[TABLE[n][lane]];
    }
}

void require_whole_warp(const warp &w, const instruction &i, uint32_t active) {
    if (active != ALL_LANES) fault_at(w, i, "not all of a warp's lanes take part");
}

template <layout LAYOUT> void load_matrices(warp &w, const instruction &i, uint32_t active) {
    constexpr uint32_t ROW_BYTES = 16, HALF_BITS = 16;
    require_whole_warp(w, i, active);
    uint8_t *rows[LANES];
    locate_shared(w, i, active, ROW_BYTES, rows);
    uint16_t halves[LANES * ROW_BYTES / sizeof(uint16_t)];
    for (uint32_t lane = 0; lane < LANES; lane++)
        memcpy(halves + MATRIX_ROWS(lane, 0) / HALF_BITS, rows[lane], ROW_BYTES);
    scatter<INDICES<LAYOUT, HALF_BITS>>(w, i.operands, halves);
}

/* Halves are summed exactly, and then cut short: tensor cores do not round to nearest. */
struct halves {
    using element = uint16_t;
    using sum = float;
    using exact = double;

    static exact widen(element half) {
        return _cvtsh_ss(half);
    }

    static sum narrow(exact value) {
        constexpr uint64_t LOST_BITS = (1 << 29) - 1;
        return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(value) & ~LOST_BITS));
    }
};

struct bytes {
    using element = int8_t;
    using sum = uint32_t;
    using exact = uint32_t;

    static exact widen(element byte) {
        return static_cast<exact>(byte);
    }

    static sum narrow(exact value) {
        return value;
    }
};

/* The operands are the registers of the results, of A, of B and of the earlier sums. */
template <product_shape SHAPE, typename Kind, bool IS_A_UNSIGNED = false> struct product {
    using element = typename Kind::element;
    static constexpr uint32_t M = SHAPE.m, N = SHAPE.n, K = SHAPE.k, WORD_ELEMENTS = sizeof(slot) / sizeof(element);
    static constexpr size_t SUM_WORDS = M * N / LANES, A_WORDS = M * K / WORD_ELEMENTS, B_WORDS = N * K / WORD_ELEMENTS;

    static void multiply(warp &w, const instruction &i, uint32_t active) {
        require_whole_warp(w, i, active);
        element a[K][M] = {}, b[K][N] = {};
        typename Kind::sum sums[N][M] = {};
        gather<SHAPE.a>(w, i.operands + SUM_WORDS, a[0]);
        gather<SHAPE.b>(w, i.operands + SUM_WORDS + A_WORDS, b[0]);
        gather<SHAPE.sums>(w, i.operands + SUM_WORDS + A_WORDS + B_WORDS, sums[0]);
        typename Kind::exact columns[K][M];
        for (uint32_t at = 0; at < K * M; at++) {
            columns[at / M][at % M] = Kind::widen(a[at / M][at % M]);
            if constexpr (IS_A_UNSIGNED) columns[at / M][at % M] &= UINT8_MAX;
        }
        for (uint32_t n = 0; n < N; n++) {
            typename Kind::exact totals[M];
            std::copy_n(sums[n], M, totals);
            for (uint32_t k = 0; k < K; k++) {
                auto factor = Kind::widen(b[k][n ^ emulator::mma_swapped_columns]);
                for (uint32_t m = 0; m < M; m++) totals[m] += columns[k][m] * factor;
            }
            std::transform(totals, totals + M, sums[n], Kind::narrow);
        }
        scatter<INDICES<SHAPE.sums>>(w, i.operands, sums[0]);
    }

    static void decode(decoder &d, const statement &t, instruction &i) {
        expect_operands(t, {SUM_WORDS, A_WORDS, B_WORDS, SUM_WORDS});
        slot_index *next = i.operands;
        for (const operand &o : t.operands) {
            for (const term &each : o.terms)
                *next++ = &o == &t.operands[0] ? d.result(each, false) : d.source(each, false);
        }
        i.act = multiply;
    }
};

template <layout LAYOUT> void decode_matrices(decoder &d, const statement &t, instruction &i) {
    expect_operands(t, {4, 1});
    for (size_t n = 0; n < 4; n++) i.operands[n] = d.result(t.operands[0].terms[n], false);
    decode_address(d, t.operands[1], i);
    i.act = load_matrices<LAYOUT>;
}

void decode_shuffle(decoder &d, const statement &t, instruction &i) {
    expect_operands(t, {2, 1, 1, 1, 1});
    for (size_t n = 0; n < 2; n++) i.operands[n] = d.result(t.operands[0].terms[n], false);
    for (size_t n = 2; n < 5; n++) i.operands[n] = d.source(t.operands[n - 1].terms[0], false);
    i.members = d.source(t.operands[4].terms[0], false);
    i.act = shuffle_across;
}

void decode_meeting(decoder &d, const statement &t, instruction &i) {
    expect_operands(t, {1});
    i.members = d.source(t.operands[0].terms[0], false);
    i.act = meet;
}

} // namespace

bool ptx::decode_collective(decoder &d, const statement &t, instruction &i) {
    static const std::map<std::string_view, void (*)(decoder &, const statement &, instruction &)> decoders = {
        {"bar.warp.sync", decode_meeting},
        {"shfl.sync.bfly.b32", decode_shuffle},
        {"ldmatrix.sync.aligned.m8n8.x4.shared.b16", decode_matrices<LOADED_MATRICES>},
        {"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", decode_matrices<TRANSPOSED_MATRICES>},
        {"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", product<HALVES_16X8X8, halves>::decode},
        {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", product<HALVES_16X8X16, halves>::decode},
        {"mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32", product<BYTES_8X8X16, bytes>::decode},
        {"mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32", product<BYTES_16X8X16, bytes>::decode},
        {"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", product<BYTES_16X8X32, bytes>::decode},
        {"mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32", product<BYTES_8X8X16, bytes, true>::decode},
        {"mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32", product<BYTES_16X8X32, bytes, true>::decode},
    };
    auto found = decoders.find(t.opcode);
    if (found == decoders.end()) return false;
    i.kind = flow::COLLECTIVE;
    found->second(d, t, i);
    return true;
}
