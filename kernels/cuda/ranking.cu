/* Select cuts a vocabulary into chunks, a block each. A token's last block to arrive repeats that on their winners,
 * until one chunk is left. Within a chunk, the 64th best of the threads' own bests is a floor that leaves only a few
 * keys to rank. */
#include "cuda/ranking.cuh"
#include "cuda/tickets.cuh"

#include <assert.h>

namespace {

constexpr uint32_t SELECT_THREADS = 256, THREAD_KEYS = SELECT_CHUNK / SELECT_THREADS;

struct select_memory {
    float logits[SELECT_CHUNK];
    uint64_t thread_bests[SELECT_THREADS], finalists[CANDIDATE_COUNT * THREAD_KEYS], floor;
    uint32_t finalist_count;
};

/* The first round reads `logits`, and later ones `keys`. The last writes `out`, and earlier ones `winners`. A key of 0
 * stands for none. */
struct select_round {
    const float *logits;
    const adjustment_list *lists;
    const uint64_t *keys;
    uint32_t count;
    uint64_t *winners;
    candidate *out;
};

DEVICE void read_adjusted_logits(float *logits, const select_round &r, uint32_t first, uint32_t count) {
    const adjustment_list *list = r.lists + blockIdx.y;
    uint32_t adjustment_count = load_fresh<uint32_t>(&list->count);
    const float *from = r.logits + static_cast<size_t>(blockIdx.y) * r.count + first;
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < count; i += SELECT_THREADS) {
        logits[i] = checked_logit(load_constant<float>(from + i));
    }
    sync_block();
    for (uint32_t n = threadIdx.x; n < adjustment_count; n += SELECT_THREADS) {
        const logit_adjustment *a = &list->items[n];
        uint32_t i = load_fresh<uint32_t>(&a->token) - first;
        if (i >= count) continue;
        logits[i] = checked_adjusted_logit(logits[i], load_fresh<float>(&a->bias), load_fresh<float>(&a->repeat),
                                           load_fresh<float>(&a->subtract));
    }
    sync_block();
}

DEVICE uint32_t chunk_count(const select_round &r) {
    return DIVIDE_UP(r.count, SELECT_CHUNK);
}

DEVICE void store_winner(const select_round &r, uint32_t chunk, uint32_t rank, uint64_t key) {
    size_t at = (static_cast<size_t>(blockIdx.y) * chunk_count(r) + chunk) * CANDIDATE_COUNT + rank;
    if (chunk_count(r) > 1) {
        r.winners[at] = key;
    } else {
        r.out[at] = {ranked_index(key), ranked_value(key)};
    }
}

DEVICE void select_chunk(const select_round &r, uint32_t chunk) {
    auto &memory = shared_memory<select_memory>();
    uint32_t first = chunk * SELECT_CHUNK, count = least(r.count - first, SELECT_CHUNK);
    if (!r.keys) read_adjusted_logits(memory.logits, r, first, count);

    uint64_t keys[THREAD_KEYS] = {}, best = 0;
#pragma unroll
    for (uint32_t n = 0; n < THREAD_KEYS; n++) {
        uint32_t i = n * SELECT_THREADS + threadIdx.x;
        if (i >= count) continue;
        keys[n] = r.keys ? r.keys[static_cast<size_t>(blockIdx.y) * r.count + first + i]
                         : ranking_key(memory.logits[i], first + i);
        best = MAX(best, keys[n]);
    }
    memory.thread_bests[threadIdx.x] = best;
    if (threadIdx.x == 0) {
        memory.floor = 1;
        memory.finalist_count = 0;
    }
    sync_block();
    if (best && rank_among(best, memory.thread_bests, SELECT_THREADS) == CANDIDATE_COUNT - 1) memory.floor = best;
    sync_block();
#pragma unroll
    for (uint64_t key : keys) {
        if (key >= memory.floor) memory.finalists[atomic_increment(&memory.finalist_count)] = key;
    }
    sync_block();

    count = memory.finalist_count;
    for (uint32_t i = threadIdx.x; i < count; i += SELECT_THREADS) {
        uint32_t rank = rank_among(memory.finalists[i], memory.finalists, count);
        if (rank < CANDIDATE_COUNT) store_winner(r, chunk, rank, memory.finalists[i]);
    }
    if (threadIdx.x >= count && threadIdx.x < CANDIDATE_COUNT) store_winner(r, chunk, threadIdx.x, 0);
}

/* The grid is the first round's chunks by tokens. */
__global__ void __launch_bounds__(SELECT_THREADS) select_chunks(uint32_t *halt, select_round r, uint32_t *tickets) {
    if (is_halted(halt)) return;
    for (uint32_t chunk = blockIdx.x;;) {
        select_chunk(r, chunk);
        if (chunk_count(r) == 1) return;
        if (r.keys) {
            sync_block();
            if (++chunk < chunk_count(r)) continue;
        } else if (!is_last_block(tickets + blockIdx.y, gridDim.x)) {
            return;
        }
        chunk = 0;
        r.keys = r.winners;
        r.count = chunk_count(r) * CANDIDATE_COUNT;
        r.winners += static_cast<size_t>(r.count) * gridDim.y;
    }
}

} // namespace

void cuda_select(const op_batch *batch, const select_args *a) {
    select_round r = {.logits = a->logits,
                      .lists = a->lists,
                      .keys = nullptr,
                      .count = a->vocabulary,
                      .winners = static_cast<uint64_t *>(batch->scratch),
                      .out = a->out};
    assert(batch->token_count <= CUDA_TICKET_COUNT);
    dim3 blocks(DIVIDE_UP(r.count, SELECT_CHUNK), batch->token_count);
    launch(batch, "select", select_chunks, {blocks, SELECT_THREADS, sizeof(select_memory)}, r, tickets_of(batch));
}
