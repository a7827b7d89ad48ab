/* The digest is a sum of hashes of chunks, so the chunks may be read in any order and by any thread. A chunk is one
 * matrix of one of the body's routed experts, or else OTHER_CHUNK_BYTES of a tensor. Its hash is seeded with its
 * tensor's name and its offset in that tensor, so nothing depends on how the model is split into files. */
#include "catalog/digest.h"

#include "base/user_folders.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#define OTHER_CHUNK_BYTES MIB

/* What is left to read of a tensor. */
typedef struct {
    uint64_t offset, chunk_bytes;
    bool holds_experts;
} tensor_rest;

struct digester {
    const catalog *catalog;
    uint64_t fingerprint;
    const gguf_tensor *tensors;
    tensor_rest *rests;
    size_t tensor_count, next_tensor;
    uint64_t sum, left_bytes, digest;
};

static uint64_t hash_chunk(const gguf_tensor *t, uint64_t offset, const uint8_t *chunk, uint64_t bytes) {
    return XXH3_64bits_withSeed(chunk, bytes, XXH3_64bits_withSeed(t->name.data, t->name.size, offset));
}

uint64_t digest_of_expert(const catalog *c, uint32_t layer, uint32_t expert, const uint8_t *laid_out) {
    const catalog_layer *l = &c->layers[layer];
    uint64_t sum = 0;
    for (uint32_t part = 0; layer < c->body_layer_count && part < EXPERT_PARTS; part++) {
        file_extent extent = catalog_extent(c, layer, expert, part);
        const gguf_tensor *t = l->tensors[part];
        sum += hash_chunk(t, extent.offset - t->offset, laid_out + l->layout.offsets[part], extent.bytes);
    }
    return sum;
}

/* ---- Saved digests. A file is named by the fingerprint and the stamp, and holds one line. */

#define SAVED_FORMAT "expertd-digest-1:%016" PRIx64 "\n"

static bool locate_saved(const digester *d, uint64_t stamp, char path[PATH_MAX], error *err) {
    char name[64];
    snprintf(name, sizeof name, "digests/%016" PRIx64 "-%016" PRIx64, d->fingerprint, stamp);
    return user_path(path, PATH_MAX, "XDG_STATE_HOME", ".local/state", name, err);
}

/* 0 when no digest is saved, or its line is not whole. */
static uint64_t find_saved(const digester *d, uint64_t stamp) {
    char path[PATH_MAX], sound[64];
    error ignored;
    buffer line = {0};
    uint64_t digest = 0;
    if (locate_saved(d, stamp, path, &ignored) && buffer_read_file(&line, path, sizeof sound, &ignored) && line.size) {
        const char *colon = strchr(line.data, ':');
        digest = colon ? strtoull(colon + 1, NULL, 16) : 0;
        snprintf(sound, sizeof sound, SAVED_FORMAT, digest);
        if (strcmp(line.data, sound) != 0) digest = 0;
    }
    buffer_free(&line);
    return digest;
}

static bool save(const digester *d, uint64_t stamp, error *err) {
    char path[PATH_MAX];
    if (!locate_saved(d, stamp, path, err) || !make_folders(path, err)) return false;
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0) return error_from_errno(err, "%s", path);
    bool is_written = dprintf(fd, SAVED_FORMAT, d->digest) > 0;
    return (close(fd) == 0 && is_written) || error_from_errno(err, "%s", path);
}

/* ---- Reading. */

static void plan_reads(digester *d, const uint32_t *hashed_counts) {
    const catalog *c = d->catalog;
    for (size_t i = 0; i < d->tensor_count; i++) d->rests[i].chunk_bytes = OTHER_CHUNK_BYTES;
    for (uint32_t layer = 0; layer < c->body_layer_count; layer++) {
        for (uint32_t part = 0; c->layers[layer].has_experts && part < EXPERT_PARTS; part++) {
            const gguf_tensor *t = c->layers[layer].tensors[part];
            d->rests[t - d->tensors] = (tensor_rest){
                .offset = hashed_counts ? t->bytes / c->expert_count * hashed_counts[layer] : 0,
                .chunk_bytes = catalog_extent(c, layer, 0, part).bytes,
                .holds_experts = true,
            };
        }
    }
    for (size_t i = 0; i < d->tensor_count; i++) d->left_bytes += d->tensors[i].bytes - d->rests[i].offset;
}

digester *digester_create(const catalog *c, uint64_t fingerprint, const uint32_t *hashed_counts, error *err) {
    uint64_t stamp;
    digester *d = catalog_stamp(c, &stamp, err) ? alloc_zeroed(sizeof *d, err) : NULL;
    if (!d) return NULL;
    d->catalog = c;
    d->fingerprint = fingerprint;
    d->tensors = gguf_tensors(c->file, &d->tensor_count);
    d->rests = alloc_array(d->tensor_count, sizeof *d->rests, err);
    if (!d->rests) {
        digester_destroy(d);
        return NULL;
    }
    d->digest = find_saved(d, stamp);
    if (!d->digest) plan_reads(d, hashed_counts);
    return d;
}

void digester_destroy(digester *d) {
    if (!d) return;
    free(d->rests);
    free(d);
}

uint64_t digester_left_bytes(const digester *d) {
    return d->left_bytes;
}

uint64_t digester_result(const digester *d) {
    return d->digest;
}

/* Experts are dropped from the page cache, where they would be a second copy. */
static bool read_next_chunk(digester *d, uint8_t *chunk, error *err) {
    while (d->rests[d->next_tensor].offset == d->tensors[d->next_tensor].bytes) d->next_tensor++;
    const gguf *file = d->catalog->file;
    const gguf_tensor *t = &d->tensors[d->next_tensor];
    tensor_rest *rest = &d->rests[d->next_tensor];
    uint64_t bytes = MIN(rest->chunk_bytes, t->bytes - rest->offset);
    if (!gguf_read(file, t->shard, t->offset + rest->offset, bytes, chunk, err)) return false;
    d->sum += hash_chunk(t, rest->offset, chunk, bytes);
    d->left_bytes -= bytes;
    rest->offset += bytes;
    if (rest->holds_experts && rest->offset == t->bytes) gguf_drop_cached(file, t);
    return true;
}

static bool finish(digester *d, uint64_t hashed_sum, error *err) {
    uint64_t stamp;
    if (!catalog_stamp(d->catalog, &stamp, err)) return false;
    d->digest = MAX(d->sum + hashed_sum, 1);
    error why;
    if (!save(d, stamp, &why)) log_line("notice: the model's digest is not saved for the next start: %s", why.message);
    return true;
}

bool digester_advance(digester *d, uint64_t hashed_sum, error *err) {
    if (d->digest) return true;
    uint8_t *chunk = malloc(MAX(OTHER_CHUNK_BYTES, d->catalog->largest_expert_bytes));
    if (!chunk) return error_of_memory(err);
    bool ok = true;
    uint64_t end_ns = clock_now_ns() + DIGEST_TURN_NS;
    while (ok && d->left_bytes) {
        ok = read_next_chunk(d, chunk, err);
        if (clock_now_ns() >= end_ns) break;
    }
    free(chunk);
    return ok && (d->left_bytes || finish(d, hashed_sum, err));
}
