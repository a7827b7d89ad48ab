/* Brings a step's inputs from pinned memory, or takes its tables back there.
 *
 * The copies are cut into pieces, with a block for each, and one more block changes the table. Bound by the link's
 * latency, so a thread asks for all its words before it stores one. It ignores the halt flag, which it carries. */
#include "cuda/kernel.cuh"

namespace {

constexpr uint32_t THREADS = 128, LOADS = 8, PIECE_BYTES = sizeof(uint32_t) * THREADS * LOADS;

ARITH uint32_t count_pieces(const small_copy &copy) {
    return static_cast<uint32_t>(DIVIDE_UP(copy.bytes, PIECE_BYTES));
}

DEVICE void copy_piece(const small_copy &copy, uint32_t piece) {
    const auto *from = static_cast<const uint32_t *>(copy.from);
    auto *to = static_cast<uint32_t *>(copy.to);
    auto word_count = static_cast<uint32_t>(copy.bytes / sizeof(uint32_t));
    uint32_t first = piece * THREADS * LOADS + threadIdx.x, words[LOADS] = {};
#pragma unroll
    for (uint32_t i = 0; i < LOADS; i++) {
        uint32_t at = first + i * THREADS;
        if (at < word_count) words[i] = load_fresh<uint32_t>(from + at);
    }
#pragma unroll
    for (uint32_t i = 0; i < LOADS; i++) {
        uint32_t at = first + i * THREADS;
        if (at < word_count) store(to + at, words[i]);
    }
}

DEVICE void change_table(const table_changes &changes) {
    uint32_t &count = shared_memory<uint32_t>();
    if (threadIdx.x == 0) count = load_fresh<uint32_t>(changes.count);
    sync_block();
    for (uint32_t i = threadIdx.x; i < count; i += THREADS) {
        uint32_t index = load_fresh<uint32_t>(changes.indices + i);
        store(changes.table + index, load_fresh<uint2>(changes.addresses + i));
    }
}

__global__ void __launch_bounds__(THREADS) copy_small(uint32_t *, small_copies list) {
    follow_earlier_kernel();
    uint32_t piece = blockIdx.x;
    for (uint32_t i = 0; i < list.count; i++) {
        small_copy copy = list.items[i];
        if (piece < count_pieces(copy)) return copy_piece(copy, piece);
        piece -= count_pieces(copy);
    }
    change_table(list.changes);
}

} // namespace

void cuda_copy_small(cuda_context *c, const small_copies *list) {
    uint32_t block_count = list->changes.table != nullptr;
    for (uint32_t i = 0; i < list->count; i++) block_count += count_pieces(list->items[i]);
    op_batch batch = {};
    batch.context = c;
    launch(&batch, "a step's small copies", copy_small, {block_count, THREADS, sizeof(uint32_t)}, *list);
}
