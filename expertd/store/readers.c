/* The threads that read experts: first all that RAM starts with, and then whatever the tier asks for. */
#include "base/thread.h"
#include "store/internal.h"

#include "catalog/digest.h"

#include <fcntl.h>
#include <time.h>
#include <unistd.h>

enum { MOST_CLAIMED = 64 };
#define CLAIM_BYTES (32 * MIB)
#define LOADING_WAIT_NS (50 * NS_PER_MS)

static bool read_experts(reader *r, tier_read first, uint32_t count, error *err) {
    store *s = r->owner;
    const expert_layout *layout = &s->catalog->layers[first.layer].layout;
    disk_read reads[EXPERT_PARTS * MOST_CLAIMED], *read = reads;
    for (uint32_t part = 0; part < EXPERT_PARTS; part++) { /* in the file's order */
        for (uint32_t i = 0; i < count; i++) {
            file_extent from = catalog_extent(s->catalog, first.layer, first.expert + i, part);
            *read++ =
                (disk_read){from.shard, from.offset, from.bytes, first.to + i * layout->bytes + layout->offsets[part]};
        }
    }
    if (!disk_read_all(s->disk, (uint32_t)(r - s->readers), reads, (size_t)(read - reads), err)) return false;
    for (uint32_t i = 0; i < count; i++) stamp_vectors(s, first.layer, first.expert + i, first.to + i * layout->bytes);
    s->disk_bytes += count * layout->bytes;
    return true;
}

/* Clearing fresh pages takes about as long as a fast disk does, so one thread does that while the others read. It is
 * done under the lock, since a page that another thread is already filling cannot be made huge. */
static uint32_t claim_experts(store *s, tier_read *first) {
    uint32_t count = 0;
    pthread_mutex_lock(&s->claim_lock);
    for (; s->next_layer <= s->config.last_layer && s->next_expert == s->shares[s->next_layer].count; s->next_layer++) {
        s->next_expert = 0;
    }
    if (s->next_layer <= s->config.last_layer && !s->is_stopping) {
        const layer_share *share = &s->shares[s->next_layer];
        uint64_t bytes = s->catalog->layers[s->next_layer].layout.bytes,
                 offset = share->offset + s->next_expert * bytes;
        count =
            (uint32_t)MIN(MIN(share->count - s->next_expert, (uint32_t)MOST_CLAIMED), DIVIDE_UP(CLAIM_BYTES, bytes));
        *first = (tier_read){s->next_layer, s->next_expert, s->memory.data + offset};
        s->next_expert += count;
        s->huge_page_bytes += region_take_huge_pages(s->memory, offset, offset + count * bytes);
    }
    pthread_mutex_unlock(&s->claim_lock);
    return count;
}

static void record_failure(store *s, const error *why) {
    pthread_mutex_lock(&s->news_lock);
    s->failure = *why;
    s->has_failed = true;
    s->is_stopping = true;
    pthread_cond_signal(&s->news);
    pthread_mutex_unlock(&s->news_lock);
}

static void record_loaded(store *s, tier_read first, uint32_t count) {
    uint64_t bytes = s->catalog->layers[first.layer].layout.bytes;
    for (uint32_t i = 0; i < count; i++) {
        s->loaded_digest += digest_of_expert(s->catalog, first.layer, first.expert + i, first.to + i * bytes);
    }
    pthread_mutex_lock(&s->news_lock);
    s->loaded_bytes += count * bytes;
    pthread_cond_signal(&s->news);
    pthread_mutex_unlock(&s->news_lock);
}

static void *run_reader(void *argument) {
    reader *r = argument;
    store *s = r->owner;
    tier_read read;
    error err;
    for (uint32_t count; (count = claim_experts(s, &read));) {
        if (read_experts(r, read, count, &err)) {
            record_loaded(s, read, count);
        } else {
            record_failure(s, &err);
        }
    }
    while (s->tier && tier_begin_read(s->tier, &read)) {
        bool ok = read_experts(r, read, 1, &err);
        tier_end_read(s->tier, &read, ok ? NULL : &err);
        if (!ok) record_failure(s, &err);
    }
    s->ended_count++;
    return NULL;
}

/* What a download or an earlier run left in the page cache would be a second copy, and reading ahead of a dense tensor
 * would add to it. The kernel drops only pages that are written out. */
static void drop_cached_experts(const store *s) {
    const catalog *c = s->catalog;
    for (uint32_t i = 0; i < gguf_shard_count(c->file); i++) {
        fdatasync(gguf_shard_fd(c->file, i));
        posix_fadvise(gguf_shard_fd(c->file, i), 0, 0, POSIX_FADV_RANDOM);
    }
    for (uint32_t layer = s->config.first_layer; layer <= s->config.last_layer; layer++) {
        for (int part = 0; c->layers[layer].has_experts && part < EXPERT_PARTS; part++) {
            gguf_drop_cached(c->file, c->layers[layer].tensors[part]);
        }
    }
}

bool start_readers(store *s, error *err) {
    if (s->tier) drop_cached_experts(s);
    if (!(s->disk = disk_open(s->catalog->file, s->config.reads_directly, err))) return false;
    for (; s->reader_count < DISK_LANES; s->reader_count++) {
        reader *r = &s->readers[s->reader_count];
        r->owner = s;
        if (!thread_start(&r->thread, run_reader, r, err)) return false;
    }
    return true;
}

bool store_stop(store *s) {
    s->is_stopping = true;
    if (s->tier) tier_stop(s->tier);
    return s->ended_count == s->reader_count;
}

void stop_readers(store *s) {
    store_stop(s);
    while (s->reader_count) pthread_join(s->readers[--s->reader_count].thread, NULL);
    disk_close(s->disk);
}

bool store_check(store *s, error *err) {
    pthread_mutex_lock(&s->news_lock);
    bool ok = !s->has_failed;
    if (!ok) *err = s->failure;
    pthread_mutex_unlock(&s->news_lock);
    return ok && (!s->tier || gguf_check_unchanged(s->catalog->file, err));
}

bool store_await_loading(store *s, error *err) {
    struct timespec deadline;
    timespec_get(&deadline, TIME_UTC);
    uint64_t end_ns = (uint64_t)deadline.tv_nsec + LOADING_WAIT_NS;
    deadline = (struct timespec){deadline.tv_sec + (time_t)(end_ns / NS_PER_SECOND), (long)(end_ns % NS_PER_SECOND)};
    pthread_mutex_lock(&s->news_lock);
    if (!s->has_failed && !store_is_loaded(s)) pthread_cond_timedwait(&s->news, &s->news_lock, &deadline);
    pthread_mutex_unlock(&s->news_lock);
    return store_check(s, err);
}
