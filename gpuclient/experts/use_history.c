/* The file for each model holds a history_header, and then u32 [layer][expert] for the body's layers. */
#include "experts/use_history.h"

#include "base/user_folders.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#define MAGIC "xpd-uses"
enum { VERSION = 1 };
/* Stored counts are scaled down to so many tokens' worth, so that old habits fade. */
enum { MOST_TOKENS = 1 << 18 };

typedef struct {
    char magic[8];
    uint32_t version;
    uint16_t layer_count, expert_count;
    uint64_t fingerprint;
    uint64_t checksum; /* of the counts */
} history_header;

typedef enum { FILE_UNUSED, FILE_UNREAD, FILE_KEPT } file_state;

struct use_history {
    const catalog *catalog;
    uint32_t top_k;
    expert_uses *totals;    /* [layer][expert] */
    uint32_t *earlier_uses; /* the same, from the file */

    file_state file;
    uint64_t fingerprint;
    bool has_unsaved_uses;
};

static size_t total_count(const use_history *h) {
    return (size_t)h->catalog->layer_count * h->catalog->expert_count;
}

static size_t index_of(const use_history *h, uint32_t layer, uint32_t expert) {
    return (size_t)layer * h->catalog->expert_count + expert;
}

use_history *use_history_open(const catalog *c, uint32_t top_k, bool is_stored, error *err) {
    use_history *h = alloc_zeroed(sizeof *h, err);
    if (!h) return NULL;
    *h = (use_history){.catalog = c, .top_k = top_k, .file = is_stored ? FILE_UNREAD : FILE_UNUSED};
    h->totals = alloc_array(total_count(h), sizeof *h->totals, err);
    h->earlier_uses = alloc_array(total_count(h), sizeof *h->earlier_uses, err);
    if (h->totals && h->earlier_uses) return h;
    use_history_close(h);
    return NULL;
}

void use_history_close(use_history *h) {
    if (!h) return;
    use_history_save(h);
    free(h->totals);
    free(h->earlier_uses);
    free(h);
}

void use_history_list(const use_history *h, expert_uses *out) {
    for (size_t i = 0; i < total_count(h); i++)
        out[i] = (expert_uses){.uses = h->totals[i].uses, .misses = h->totals[i].misses};
}

void use_history_count(use_history *h, uint32_t layer, uint32_t expert, bool is_miss) {
    expert_uses *totals = &h->totals[index_of(h, layer, expert)];
    totals->uses++;
    totals->misses += is_miss;
    h->has_unsaved_uses = true;
}

uint64_t use_history_uses(const use_history *h, uint32_t layer, uint32_t expert) {
    size_t index = index_of(h, layer, expert);
    return (uint64_t)h->earlier_uses[index] + h->totals[index].uses;
}

uint64_t use_history_tokens(const use_history *h, uint32_t layer) {
    if (!h->catalog->layers[layer].has_experts) return 0;
    uint64_t uses = 0;
    for (uint32_t expert = 0; expert < h->catalog->expert_count; expert++) uses += use_history_uses(h, layer, expert);
    return DIVIDE_UP(uses, h->top_k);
}

void use_history_set_cached(use_history *h, uint32_t layer, uint32_t expert, bool is_cached) {
    h->totals[index_of(h, layer, expert)].is_cached = is_cached;
}

bool use_history_was_cached(const use_history *h, uint32_t layer, uint32_t expert) {
    return h->totals[index_of(h, layer, expert)].is_cached;
}

/* ---- The file. */

static size_t counts_bytes(const use_history *h) {
    return sizeof(uint32_t) * h->catalog->body_layer_count * h->catalog->expert_count;
}

static history_header header_for(const use_history *h, const void *counts) {
    history_header header = {
        .version = VERSION,
        .layer_count = (uint16_t)h->catalog->body_layer_count,
        .expert_count = (uint16_t)h->catalog->expert_count,
        .fingerprint = h->fingerprint,
        .checksum = XXH3_64bits(counts, counts_bytes(h)),
    };
    memcpy(header.magic, MAGIC, sizeof header.magic);
    return header;
}

static bool locate(const use_history *h, char path[PATH_MAX], error *err) {
    char name[32];
    snprintf(name, sizeof name, "uses/%016" PRIx64, h->fingerprint);
    return user_path(path, PATH_MAX, "XDG_STATE_HOME", ".local/state", name, err);
}

/* NULL for a sound file. */
static const char *find_fault(const use_history *h, const buffer *file) {
    history_header found;
    if (file->size < sizeof found) return "is damaged";
    memcpy(&found, file->data, sizeof found);
    if (memcmp(found.magic, MAGIC, sizeof found.magic) != 0) return "is not a file of counts";
    if (found.version != VERSION) return "is from another version";
    if (found.fingerprint != h->fingerprint) return "is for another model";
    if (file->size != sizeof found + counts_bytes(h)) return "is damaged";
    history_header expected = header_for(h, file->data + sizeof found);
    return memcmp(&found, &expected, sizeof found) != 0 ? "is damaged" : NULL;
}

static bool read_counts(use_history *h, error *err) {
    char path[PATH_MAX];
    if (!locate(h, path, err)) return false;
    if (access(path, F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR)) return true;
    size_t most_bytes = sizeof(history_header) + sizeof(uint32_t) * MOST_LAYERS * MOST_EXPERTS;
    buffer file = {0};
    bool ok = buffer_read_file(&file, path, most_bytes, err);
    const char *fault = ok ? find_fault(h, &file) : NULL;
    if (fault) ok = error_set(err, "%s %s", path, fault);
    if (ok) memcpy(h->earlier_uses, file.data + sizeof(history_header), counts_bytes(h));
    buffer_free(&file);
    return ok;
}

void use_history_load(use_history *h, uint64_t fingerprint) {
    if (h->file != FILE_UNREAD) return;
    h->file = FILE_KEPT;
    h->fingerprint = fingerprint;
    error why;
    if (!read_counts(h, &why)) log_line("notice: the cache starts cold, since %s", why.message);
}

static void list_stored_counts(const use_history *h, uint32_t *counts) {
    for (uint32_t layer = 0; layer < h->catalog->body_layer_count; layer++) {
        uint64_t tokens = use_history_tokens(h, layer);
        for (uint32_t expert = 0; expert < h->catalog->expert_count; expert++) {
            uint64_t uses = use_history_uses(h, layer, expert);
            counts[index_of(h, layer, expert)] = (uint32_t)(uses * MOST_TOKENS / MAX(tokens, MOST_TOKENS));
        }
    }
}

/* With no fsync, which could hold up a request: the checksum catches what a power cut leaves. */
static bool replace_file(const char *path, const void *data, size_t bytes, error *err) {
    char temporary[PATH_MAX + 8];
    snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
    if (!make_folders(temporary, err)) return false;
    int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0) return error_from_errno(err, "%s", path);
    errno = ENOSPC; /* what a short write means */
    bool is_written = write(fd, data, bytes) == (ssize_t)bytes;
    bool is_closed = close(fd) == 0;
    if (is_written && is_closed && rename(temporary, path) == 0) return true;
    error_from_errno(err, "%s", path);
    unlink(temporary);
    return false;
}

static bool write_counts(const use_history *h, error *err) {
    char path[PATH_MAX];
    if (!locate(h, path, err)) return false;
    size_t bytes = sizeof(history_header) + counts_bytes(h);
    history_header *file = alloc_zeroed(bytes, err);
    if (!file) return false;
    list_stored_counts(h, (uint32_t *)(file + 1));
    *file = header_for(h, file + 1);
    bool ok = replace_file(path, file, bytes, err);
    free(file);
    return ok;
}

bool use_history_save(use_history *h) {
    if (h->file != FILE_KEPT || !h->has_unsaved_uses) return false;
    h->has_unsaved_uses = false;
    error why;
    if (!write_counts(h, &why)) {
        h->file = FILE_UNUSED;
        log_line("notice: the counts of use for the next start are not saved: %s", why.message);
    }
    return true;
}
