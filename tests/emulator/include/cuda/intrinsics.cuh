/* Stands in for kernels/cuda/intrinsics.cuh, which says what each one means. */
#pragma once

#include <cuda_runtime.h>
#include <immintrin.h>
#include <string.h>

#define DEVICE inline

using emulator::clear_padding;

/* ---- Memory. */

template <typename T> DEVICE T load(const void *at) {
    emulator::check_access(at, sizeof(T), false);
    return *static_cast<const T *>(at);
}

template <typename T> DEVICE void store(void *at, T value) {
    emulator::check_access(at, sizeof(T), true);
    *static_cast<T *>(at) = value;
}

template <typename T> DEVICE T load_constant(const void *at) {
    emulator::check_access(at, sizeof(T), false, emulator::GLOBAL_START);
    return *static_cast<const T *>(at);
}

template <typename T> DEVICE T load_once(const void *at) {
    return load_constant<T>(at);
}

template <typename T> DEVICE T load_fresh(const void *at) {
    return load_constant<T>(at);
}

template <typename T> DEVICE T &shared_memory() {
    return *reinterpret_cast<T *>(emulator::space + emulator::SHARED_START);
}

constexpr bool HAS_ASYNC_COPIES = true;

/* Until the copy lands, its place holds NaN. */
template <uint32_t SKIP = 0> DEVICE void start_copy(void *to, const void *from) {
    to = static_cast<uint4 *>(to) + SKIP;
    from = static_cast<const uint4 *>(from) + SKIP;
    emulator::check_shared(to);
    uint4 words = load_constant<uint4>(from);
    store(to, uint4{~0u, ~0u, ~0u, ~0u});
    emulator::copies[threadIdx.x].push_back({to, {words.x, words.y, words.z, words.w}});
}

DEVICE void finish_copies() {
    for (const auto &copy : emulator::copies[threadIdx.x]) memcpy(copy.to, copy.words, sizeof copy.words);
    emulator::copies[threadIdx.x].clear();
}

DEVICE uint32_t atomic_increment(uint32_t *counter) {
    return (*counter)++;
}

/* ---- Counters that blocks share. Blocks run one at a time. */

DEVICE uint32_t atomic_add_global(uint32_t *word, uint32_t amount) {
    emulator::check_access(word, sizeof *word, true, emulator::GLOBAL_START);
    uint32_t old = *word;
    *word = old + amount;
    return old;
}

DEVICE void fence_device() {}

/* ---- Kernels that start early. */

constexpr bool STARTS_EARLY = true;

DEVICE void follow_earlier_kernel() {
    emulator::follow_earlier_kernel();
}

DEVICE void prefetch_early(const void *at) {
    emulator::check_access(at, 1, false, emulator::GLOBAL_START);
}

/* ---- Flags shared with the host. */

DEVICE void fence_system() {
    __atomic_signal_fence(__ATOMIC_RELEASE); /* x86 needs no more, and ThreadSanitizer takes no other */
}

DEVICE void store_release(uint32_t *flag, uint32_t value) {
    emulator::check_access(flag, sizeof *flag, true, emulator::GLOBAL_START);
    __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

DEVICE uint32_t load_acquire(const uint32_t *flag) {
    return emulator::poll_flag(flag);
}

DEVICE uint64_t device_clock_ns() {
    return emulator::read_clock_ns();
}

/* ---- Threads. */

DEVICE void sync_block() {
    emulator::meet_block();
}

DEVICE void sync_warp() {
    emulator::meet_team(32, 0, 0);
}

template <uint32_t TEAM, typename T> DEVICE T shuffle_xor(T value, uint32_t distance) {
    static_assert(sizeof(T) == sizeof(uint32_t), "a shuffle moves one word");
    return __builtin_bit_cast(T, emulator::meet_team(TEAM, __builtin_bit_cast(uint32_t, value), distance));
}

/* ---- Arithmetic. */

DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
    auto widen = [](uint32_t word) { return _mm_cvtepi8_epi16(_mm_cvtsi32_si128(static_cast<int>(word))); };
    __m128i pairs = _mm_madd_epi16(widen(a ^ emulator::dp4a_flipped_bits), widen(b));
    return sum + _mm_cvtsi128_si32(pairs) + _mm_extract_epi32(pairs, 1);
}

DEVICE uint32_t shift_pair(uint32_t low, uint32_t high, uint32_t bits) {
    return static_cast<uint32_t>((static_cast<uint64_t>(high) << 32 | low) >> bits % 32);
}

DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = static_cast<uint64_t>(high) << 32 | low;
    auto pick = [=](uint32_t n) { return static_cast<uint32_t>(bytes >> 8 * (selector >> 4 * n & 7) & 255) << 8 * n; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

DEVICE uint32_t lowest_bit(uint32_t word) {
    return __builtin_ctz(word);
}

/* The card saturates, and takes NaN as 0. */
DEVICE int round_to_int(float value) {
    return value != value ? 0 : value >= 0x1p31f ? INT32_MAX : _mm_cvtss_si32(_mm_set_ss(value));
}

DEVICE float float_from_bits(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}

DEVICE float half_to_float(uint32_t bits) {
    return _cvtsh_ss(static_cast<uint16_t>(bits));
}

DEVICE float2 unpack_halves(uint32_t bits) {
    return {half_to_float(bits), half_to_float(bits >> 16)};
}

DEVICE uint16_t float_to_half(float value) {
    return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}

DEVICE uint32_t pack_halves(float low, float high) {
    return float_to_half(low) | static_cast<uint32_t>(float_to_half(high)) << 16;
}

DEVICE uint32_t subtract_halves(uint32_t a, uint32_t b) {
    return pack_halves(half_to_float(a) - half_to_float(b), half_to_float(a >> 16) - half_to_float(b >> 16));
}

/* ---- Tensor cores. Each lane puts its elements where the PTX ISA's formulas say, in whole matrices that the warp
 * shares, and after a meeting takes its own results. The names `group` and `member` are the ISA's groupID and
 * threadID_in_group. */

constexpr bool HAS_TENSOR_CORES = true;

namespace emulator {

struct fragment_lane {
    uint32_t lane = threadIdx.x % 32, group = lane >> 2, member = lane % 4;

    uint32_t sum_row(uint32_t i) const {
        return i < 2 ? group : group + 8;
    }

    uint32_t sum_column(uint32_t i) const {
        return member * 2 + (i & 1);
    }
};

/* The row is read before the meeting, so that a missing barrier after its store shows. */
template <typename Pick> DEVICE uint4 load_matrices(const uint4 *row, Pick pick) {
    check_shared(row);
    auto &matrices = warp_table<uint16_t[4][8][8]>();
    fragment_lane f;
    uint4 words = load<uint4>(row);
    memcpy(matrices[f.lane / 8][f.lane % 8], &words, sizeof words);
    sync_warp();
    auto pair = [&](uint32_t m) {
        return pick(matrices[m], f.group, 2 * f.member) | pick(matrices[m], f.group, 2 * f.member + 1) << 16;
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

} // namespace emulator

template <uint32_t SKIP = 0> DEVICE uint4 load_fragments(const uint4 *row) {
    return emulator::load_matrices(row + SKIP,
                                   [](auto &halves, uint32_t r, uint32_t c) -> uint32_t { return halves[r][c]; });
}

DEVICE uint4 load_transposed_fragments(const uint4 *row) {
    return emulator::load_matrices(row, [](auto &halves, uint32_t r, uint32_t c) -> uint32_t { return halves[c][r]; });
}

template <bool IS_A_UNSIGNED = false> DEVICE void multiply_bytes(int (&sums)[4], uint4 a, uint2 b, uint4 starts) {
    struct operands {
        uint32_t a_rows[16][8], b_columns[8][8]; /* words of four bytes */
    } &m = emulator::warp_table<operands>();
    emulator::fragment_lane f;
    const uint32_t a_words[] = {a.x, a.y, a.z, a.w};
    for (uint32_t i = 0; i < 4; i++) m.a_rows[f.group + i % 2 * 8][f.member + i / 2 * 4] = a_words[i];
    m.b_columns[f.group ^ emulator::mma_swapped_columns][f.member] = b.x;
    m.b_columns[f.group ^ emulator::mma_swapped_columns][f.member + 4] = b.y;
    sync_warp();
    auto widen = [](const uint32_t *at, bool is_unsigned) {
        __m128i bytes = *reinterpret_cast<const __m128i *>(at);
        return is_unsigned ? _mm256_cvtepu8_epi16(bytes) : _mm256_cvtepi8_epi16(bytes);
    };
    auto pairs = [&](uint32_t i) {
        const uint32_t *row = m.a_rows[f.sum_row(i)], *column = m.b_columns[f.sum_column(i)];
        return _mm256_add_epi32(_mm256_madd_epi16(widen(row, IS_A_UNSIGNED), widen(column, false)),
                                _mm256_madd_epi16(widen(row + 4, IS_A_UNSIGNED), widen(column + 4, false)));
    };
    auto dots = (__v8si)_mm256_hadd_epi32(_mm256_hadd_epi32(pairs(0), pairs(1)), _mm256_hadd_epi32(pairs(2), pairs(3)));
    memcpy(sums, &starts, sizeof sums);
    for (uint32_t i = 0; i < 4; i++) sums[i] += dots[i] + dots[i + 4];
}

DEVICE void multiply_bytes(int (&sums)[4], uint2 a, uint32_t b, uint4 starts) {
    multiply_bytes(sums, uint4{a.x, a.y, 0, 0}, uint2{b, 0}, starts);
}

DEVICE void multiply_halves(float (&sums)[4], uint4 a, uint2 b) {
    struct operands {
        uint16_t a_rows[16][16], b_columns[8][16];
    } &m = emulator::warp_table<operands>();
    emulator::fragment_lane f;
    const uint32_t a_words[] = {a.x, a.y, a.z, a.w}, b_words[] = {b.x, b.y};
    /* Elements i and i + 1 share a word. */
#pragma GCC unroll 4
    for (uint32_t i = 0; i < 8; i += 2) {
        uint32_t row = i < 2 || (4 <= i && i < 6) ? f.group : f.group + 8;
        memcpy(&m.a_rows[row][f.member * 2 + (i < 4 ? 0 : 8)], &a_words[i / 2], 4);
    }
    for (uint32_t i = 0; i < 4; i += 2)
        memcpy(&m.b_columns[f.group ^ emulator::mma_swapped_columns][f.member * 2 + (i < 2 ? 0 : 8)], &b_words[i / 2],
               4);
    sync_warp();
    auto widen = [](const uint16_t *at) { return _mm256_cvtph_ps(*reinterpret_cast<const __m128i *>(at)); };
    auto pairs = [&](uint32_t i) {
        const uint16_t *row = m.a_rows[f.sum_row(i)], *column = m.b_columns[f.sum_column(i)];
        return _mm256_fmadd_ps(widen(row), widen(column), widen(row + 8) * widen(column + 8));
    };
    __m256 dots = _mm256_hadd_ps(_mm256_hadd_ps(pairs(0), pairs(1)), _mm256_hadd_ps(pairs(2), pairs(3)));
    for (uint32_t i = 0; i < 4; i++) sums[i] += dots[i] + dots[i + 4];
}
