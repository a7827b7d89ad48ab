/* Every intrinsic and all PTX that the kernels use. All but the tensor cores' work on sm_61. The emulator replaces this
 * one header. */
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__

/* For a kernel's argument inside a union, whose padding the emulator would take for stray addresses. */
template <typename T> void clear_padding(T &) {}

/* ---- Memory. An address is aligned to the size of T. */

template <typename T> DEVICE T load(const void *at) {
    return *static_cast<const T *>(at);
}

template <typename T> DEVICE void store(void *at, T value) {
    *static_cast<T *>(at) = value;
}

/* Global memory that the running kernel does not write. Where a kernel may start early, the one before it may, and
 * ptxas would be free to move a read-only load above follow_earlier_kernel. */
template <typename T> DEVICE T load_constant(const void *at) {
#if __CUDA_ARCH__ >= 900
    __builtin_assume(__isGlobal(at));
    return load<T>(at);
#else
    return __ldg(static_cast<const T *>(at));
#endif
}

/* Global memory that is read once, and should be the first to leave the caches. */
template <typename T> DEVICE T load_once(const void *at) {
    return __ldcs(static_cast<const T *>(at));
}

/* Memory that the host may have written since the device last cached it. */
template <typename T> DEVICE T load_fresh(const void *at) {
    return __ldcv(static_cast<const T *>(at));
}

/* The block's shared memory, as much as its launch asked for. */
template <typename T> DEVICE T &shared_memory() {
    extern __shared__ uint4 block_memory[];
    return *reinterpret_cast<T *>(block_memory);
}

DEVICE uint32_t shared_address(const void *at) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(at));
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
constexpr bool HAS_ASYNC_COPIES = true;
#else
constexpr bool HAS_ASYNC_COPIES = false;
#endif

/* 16 bytes from global to shared memory, each SKIP such chunks past its pointer. They land by the thread's next
 * finish_copies; before sm_80, at once. */
template <uint32_t SKIP = 0> DEVICE void start_copy(void *to, const void *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0+%2], [%1+%2], 16;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "n"(SKIP * 16)
                 : "memory");
#else
    store(static_cast<uint4 *>(to) + SKIP, load_constant<uint4>(static_cast<const uint4 *>(from) + SKIP));
#endif
}

DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/* In shared memory. */
DEVICE uint32_t atomic_increment(uint32_t *counter) {
    return atomicAdd(counter, 1u);
}

/* ---- Counters that blocks share. */

/* Returns what the word held. It orders nothing else without a fence. */
DEVICE uint32_t atomic_add_global(uint32_t *word, uint32_t amount) {
    uint32_t old;
    asm volatile("atom.global.add.u32 %0, [%1], %2;"
                 : "=r"(old)
                 : "l"(__cvta_generic_to_global(word)), "r"(amount)
                 : "memory");
    return old;
}

/* Releases to the card's other blocks by the next atomic, and acquires from them by the one before. */
DEVICE void fence_device() {
#if __CUDA_ARCH__ >= 700
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#else
    __threadfence();
#endif
}

/* ---- Kernels that start early. Before sm_90 none does, and these do nothing. */

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
constexpr bool STARTS_EARLY = true;
#else
constexpr bool STARTS_EARLY = false;
#endif

/* Waits until the kernel before has ended and its writes are visible, and then lets the next one start. */
DEVICE void follow_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Asks for a line of global memory ahead of that wait. */
DEVICE void prefetch_early([[maybe_unused]] const void *at) {
#if __CUDA_ARCH__ >= 900
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(at)));
#endif
}

/* ---- Flags shared with the host. */

DEVICE void fence_system() {
    __threadfence_system();
}

DEVICE void store_release(uint32_t *flag, uint32_t value) {
    __threadfence_system();
    *static_cast<volatile uint32_t *>(flag) = value;
}

DEVICE uint32_t load_acquire(const uint32_t *flag) {
    uint32_t value = *static_cast<const volatile uint32_t *>(flag);
    __threadfence_system();
    return value;
}

DEVICE uint64_t device_clock_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* ---- Threads. Blocks have one dimension. A team is TEAM aligned lanes of a warp, all of which must make the call. */

DEVICE void sync_block() {
    __syncthreads();
}

DEVICE void sync_warp() {
    __syncwarp();
}

template <uint32_t TEAM, typename T> DEVICE T shuffle_xor(T value, uint32_t distance) {
    uint32_t members = (0xffffffffu >> (32 - TEAM)) << (threadIdx.x % 32 / TEAM * TEAM);
    return __shfl_xor_sync(members, value, distance);
}

/* ---- Arithmetic. */

/* sum + the dot product of two words of signed bytes. */
DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
    return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
}

/* The word that starts `bits` bits into high:low, for `bits` below 32. */
DEVICE uint32_t shift_pair(uint32_t low, uint32_t high, uint32_t bits) {
    return __funnelshift_r(low, high, bits);
}

/* Byte n of the result is the byte of high:low that nibble n of `selector` names, from 0 to 7. */
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    return __byte_perm(low, high, selector);
}

/* The number of the lowest bit that is set, in a word that has one. */
DEVICE uint32_t lowest_bit(uint32_t word) {
    return __popc(~word & (word - 1));
}

DEVICE int round_to_int(float value) {
    return __float2int_rn(value);
}

DEVICE float float_from_bits(uint32_t bits) {
    return __uint_as_float(bits);
}

/* Of the low 16 bits. */
DEVICE float half_to_float(uint32_t bits) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

DEVICE float2 unpack_halves(uint32_t bits) {
    return __half22float2(*reinterpret_cast<const __half2 *>(&bits));
}

DEVICE uint16_t float_to_half(float value) {
    return __half_as_ushort(__float2half_rn(value));
}

DEVICE uint32_t pack_halves(float low, float high) {
    __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | static_cast<uint32_t>(pair.y) << 16;
}

DEVICE uint32_t subtract_halves(uint32_t a, uint32_t b) {
    uint32_t difference;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
    return difference;
}

/* ---- Tensor cores. The whole warp makes each call. Layouts are those of the PTX ISA's "Matrix Fragments for
 * mma.m16n8k16", with g = lane / 4 and t = lane % 4. A is 16 by 16, B is 16 by 8, and the sums are
 *     [g][2t], [g][2t + 1], [g + 8][2t], [g + 8][2t + 1].
 * sm_75 has only half of each shape, so there a product is two instructions. */

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 750
constexpr bool HAS_TENSOR_CORES = true;
#define TENSOR_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool HAS_TENSOR_CORES = false;
#define TENSOR_ASM(...) __trap()
#endif

/* Four matrices of 8 rows of 16 bytes, in shared memory. Lane 8m + r names row r of matrix m. Word m of the result is
 * word t of row g of matrix m. A row lies SKIP such rows past its pointer. */
template <uint32_t SKIP = 0> DEVICE uint4 load_fragments(const uint4 *row) {
    uint4 f = {};
    TENSOR_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4+%5];"
               : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
               : "r"(shared_address(row)), "n"(SKIP * 16)
               : "memory");
    return f;
}

/* The same, with each matrix of 8 by 8 halves transposed: a word is the halves [2t][g] and [2t + 1][g]. */
DEVICE uint4 load_transposed_fragments(const uint4 *row) {
    uint4 f = {};
    TENSOR_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
               : "r"(shared_address(row))
               : "memory");
    return f;
}

#if __CUDA_ARCH__ < 800
template <bool IS_A_UNSIGNED> DEVICE void add_byte_products(int (&sums)[4], uint2 a, uint32_t b) {
#define ADD_PRODUCTS(a_type)                                                                                           \
    TENSOR_ASM("mma.sync.aligned.m8n8k16.row.col.s32." a_type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"                \
               : "+r"(sums[i]), "+r"(sums[i + 1])                                                                      \
               : "r"(i ? a.y : a.x), "r"(b))
#pragma unroll
    for (uint32_t i = 0; i < 4; i += 2) {
        if constexpr (IS_A_UNSIGNED) {
            ADD_PRODUCTS("u8");
        } else {
            ADD_PRODUCTS("s8");
        }
    }
}
#endif

/* sums = starts + A B, in signed bytes. `a` is A[g][4t...] and A[g + 8][4t...], and `b` is B[4t...][g]. */
DEVICE void multiply_bytes(int (&sums)[4], uint2 a, uint32_t b, uint4 starts) {
#if __CUDA_ARCH__ >= 800
    TENSOR_ASM("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
               : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
               : "r"(a.x), "r"(a.y), "r"(b), "r"(starts.x), "r"(starts.y), "r"(starts.z), "r"(starts.w));
#else
    memcpy(sums, &starts, sizeof sums);
    add_byte_products<false>(sums, a, b);
#endif
}

/* The same for an A of 16 by 32. The later words of `a` and `b` are those 16 columns and 16 rows on. */
template <bool IS_A_UNSIGNED = false> DEVICE void multiply_bytes(int (&sums)[4], uint4 a, uint2 b, uint4 starts) {
#if __CUDA_ARCH__ >= 800
#define SET_PRODUCTS(a_type)                                                                                           \
    TENSOR_ASM("mma.sync.aligned.m16n8k32.row.col.s32." a_type ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "          \
               "{%8, %9}, {%10, %11, %12, %13};"                                                                       \
               : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])                                            \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(starts.x), "r"(starts.y),             \
                 "r"(starts.z), "r"(starts.w))
    if constexpr (IS_A_UNSIGNED) {
        SET_PRODUCTS("u8");
    } else {
        SET_PRODUCTS("s8");
    }
#else
    memcpy(sums, &starts, sizeof sums);
    add_byte_products<IS_A_UNSIGNED>(sums, {a.x, a.y}, b.x);
    add_byte_products<IS_A_UNSIGNED>(sums, {a.z, a.w}, b.y);
#endif
}

/* sums += A B, in pairs of halves. `a` is A[g][2t...], A[g + 8][2t...], and the same 8 columns on. `b` is B[2t...][g],
 * and the same 8 rows on. */
DEVICE void multiply_halves(float (&sums)[4], uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
    TENSOR_ASM("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
               "{%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
#pragma unroll
    for (uint32_t i = 0; i < 2; i++) {
        TENSOR_ASM(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(i ? a.z : a.x), "r"(i ? a.w : a.y), "r"(i ? b.y : b.x));
    }
#endif
}
