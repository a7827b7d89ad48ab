/* Brings one head's keys or values from the cache into shared memory, with a team of threads for each row. */
#pragma once

#include "cuda/attention_split.cuh"

constexpr uint32_t COPY_TEAM = 4, COPY_BATCH = 8;

/* Every COPY_TEAMth chunk, `count` times. Before sm_80 a copy waits for its load, so a batch has no branch. */
template <uint32_t BATCH> DEVICE void copy_chunks(uint4 *to, const uint4 *from, uint32_t count) {
#pragma unroll 1
    while (count >= BATCH) {
#pragma unroll
        for (size_t i = 0; i < BATCH; i++) start_copy(to + i * COPY_TEAM, from + i * COPY_TEAM);
        to += size_t{BATCH} * COPY_TEAM;
        from += size_t{BATCH} * COPY_TEAM;
        count -= BATCH;
        if (BATCH < COPY_BATCH) break;
    }
    if constexpr (BATCH > 1) copy_chunks<BATCH / 2>(to, from, count);
}

/* A thread's part in copying one head's rows. Each keeps the skew that the first has within its chunk. */
struct head_copier {
    const uint8_t *first_chunk;
    uint32_t skew, chunk_count;

    DEVICE head_copier(const uint8_t *head, uint32_t row_bytes)
        : skew(reinterpret_cast<uintptr_t>(head) % CHUNK_BYTES) {
        first_chunk = head - skew + own_offset();
        chunk_count = (skew + row_bytes - own_offset() + COPY_TEAM * CHUNK_BYTES - 1) / (COPY_TEAM * CHUNK_BYTES);
    }

    static DEVICE uint32_t own_offset() {
        return threadIdx.x % COPY_TEAM * CHUNK_BYTES;
    }

    /* The row `offset` bytes after the first. Its own skew differs only in a quantised cache whose KV heads together
     * are no multiple of 256 wide, and then it goes two bytes at a time. */
    DEVICE void copy(uint8_t *to, size_t offset, uint32_t row_bytes) const {
        if (offset % CHUNK_BYTES == 0) {
            return copy_chunks<COPY_BATCH>(reinterpret_cast<uint4 *>(to + own_offset()),
                                           reinterpret_cast<const uint4 *>(first_chunk + offset), chunk_count);
        }
        const uint8_t *from = first_chunk + offset - own_offset();
#pragma unroll 1
        for (uint32_t at = skew + threadIdx.x % COPY_TEAM * 2; at < skew + row_bytes; at += 2 * COPY_TEAM) {
            store(to + at, load<uint16_t>(from + at));
        }
    }
};
