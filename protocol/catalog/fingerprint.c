#include "catalog/catalog.h"

#include <xxhash.h>

enum { SAMPLE_BYTES = 2048 };

bool catalog_fingerprint(const catalog *c, uint64_t *fingerprint, error *err) {
    size_t count;
    const gguf_tensor *tensors = gguf_tensors(c->file, &count);
    uint64_t hash = c->body_layer_count;
    for (const gguf_tensor *t = tensors; t < tensors + count; t++) {
        hash = XXH3_64bits_withSeed(t->name.data, t->name.size, hash + t->format);
        hash = XXH3_64bits_withSeed(t->shape, sizeof t->shape, hash);

        uint8_t sample[SAMPLE_BYTES];
        size_t size = MIN(t->bytes, sizeof sample);
        for (uint64_t half = 0; half <= 2; half++) {
            uint64_t offset = t->offset + (t->bytes - size) * half / 2;
            if (!gguf_read(c->file, t->shard, offset, size, sample, err)) return false;
            hash = XXH3_64bits_withSeed(sample, size, hash);
        }
    }
    *fingerprint = hash;
    return true;
}

static bool hash_boot_id(uint64_t *hash, error *err) {
    buffer id = {0};
    bool ok = buffer_read_file(&id, "/proc/sys/kernel/random/boot_id", KIB, err);
    if (ok) *hash = XXH3_64bits_withSeed(id.data, id.size, *hash);
    buffer_free(&id);
    return ok;
}

/* The device is left out, since hosts number a shared file system differently: no program can set the status time, and
 * its nanoseconds tell files apart. Where it has none, as in a read-only image, a stamp holds for one device until the
 * next boot. */
bool catalog_stamp(const catalog *c, uint64_t *stamp, error *err) {
    uint64_t hash = 0;
    bool has_coarse_times = false;
    for (uint32_t shard = 0; shard < gguf_shard_count(c->file); shard++) {
        gguf_file_facts file;
        if (!gguf_check_shard(c->file, shard, &file, err)) return false;
        has_coarse_times |= !file.status_changed.tv_nsec;
        uint64_t facts[] = {has_coarse_times ? file.device : 0,
                            file.inode,
                            file.bytes,
                            file.modified.tv_sec,
                            file.modified.tv_nsec,
                            file.status_changed.tv_sec,
                            file.status_changed.tv_nsec};
        hash = XXH3_64bits_withSeed(facts, sizeof facts, hash);
    }
    if (has_coarse_times && !hash_boot_id(&hash, err)) return false;
    *stamp = MAX(hash, 1);
    return true;
}

uint64_t catalog_file_identity(const catalog *c) {
    uint64_t hash = 0;
    for (uint32_t shard = 0; shard < gguf_shard_count(c->file); shard++) {
        gguf_file_facts file = gguf_facts_at_opening(c->file, shard);
        uint64_t facts[] = {file.device, file.inode, file.bytes, file.modified.tv_sec, file.modified.tv_nsec};
        hash = XXH3_64bits_withSeed(facts, sizeof facts, hash);
    }
    return hash;
}
