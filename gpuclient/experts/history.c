/* How often each expert was used in earlier runs, so that the cache starts with the likely ones. It is only a hint:
 * whatever goes wrong here costs a notice. A file for each model holds a header and then u32 [layer][expert]. */
#include "experts/internal.h"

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
/* Counts are scaled down to so many tokens' worth, so that old habits fade. */
enum { MOST_TOKENS = 1 << 18 };

typedef struct {
    char magic[8];
    uint32_t version;
    uint16_t layer_count, expert_count;
    uint64_t fingerprint;
    uint64_t checksum; /* of the counts */
} history_header;

static size_t counts_bytes(const experts *x) {
    return sizeof(uint32_t) * x->catalog->layer_count * x->catalog->expert_count;
}

static history_header header_for(const experts *x, const void *counts) {
    history_header h = {.version = VERSION,
                        .layer_count = (uint16_t)x->catalog->layer_count,
                        .expert_count = (uint16_t)x->catalog->expert_count,
                        .fingerprint = x->fingerprint,
                        .checksum = XXH3_64bits(counts, counts_bytes(x))};
    memcpy(h.magic, MAGIC, sizeof h.magic);
    return h;
}

static bool locate(const experts *x, char path[PATH_MAX], error *err) {
    char name[32];
    snprintf(name, sizeof name, "uses/%016" PRIx64, x->fingerprint);
    return user_path(path, PATH_MAX, "XDG_STATE_HOME", ".local/state", name, err);
}

/* NULL for a sound file. */
static const char *find_fault(const experts *x, const buffer *file) {
    history_header found;
    if (file->size < sizeof found) return "is damaged";
    memcpy(&found, file->data, sizeof found);
    if (memcmp(found.magic, MAGIC, sizeof found.magic) != 0) return "is not a file of counts";
    if (found.version != VERSION) return "is from another version";
    if (found.fingerprint != x->fingerprint) return "is for another model";
    if (file->size != sizeof found + counts_bytes(x)) return "is damaged";
    history_header expected = header_for(x, file->data + sizeof found);
    return memcmp(&found, &expected, sizeof found) != 0 ? "is damaged" : NULL;
}

static bool read_counts(experts *x, error *err) {
    char path[PATH_MAX];
    if (!locate(x, path, err)) return false;
    if (access(path, F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR)) return true;
    buffer file = {0};
    bool ok =
        buffer_read_file(&file, path, sizeof(history_header) + sizeof(uint32_t) * MOST_LAYERS * MOST_EXPERTS, err);
    const char *fault = ok ? find_fault(x, &file) : NULL;
    if (fault) ok = error_set(err, "%s %s", path, fault);
    if (ok) memcpy(x->earlier_uses, file.data + sizeof(history_header), counts_bytes(x));
    buffer_free(&file);
    return ok;
}

/* Earlier runs' and this one's. */
static uint64_t uses_of(const experts *x, uint32_t layer, uint32_t expert) {
    uint32_t index = layer * x->catalog->expert_count + expert;
    return (uint64_t)x->earlier_uses[index] + x->uses[index].uses;
}

static uint64_t tokens_of(const experts *x, uint32_t layer) {
    uint64_t uses = 0;
    for (uint32_t expert = 0; expert < x->catalog->expert_count; expert++) uses += uses_of(x, layer, expert);
    return DIVIDE_UP(uses, x->config.top_k);
}

void load_history(experts *x) {
    if (!x->config.keeps_history || !experts_measure(&x->config).cache_slots) return;
    x->has_history = true;
    x->fingerprint = fleet_fingerprint(x->daemons);
    error why;
    if (!read_counts(x, &why)) log_line("notice: the cache starts cold, since %s", why.message);
    for (uint32_t layer = 0; layer < x->catalog->layer_count; layer++) {
        uint64_t tokens = x->catalog->layers[layer].has_experts ? tokens_of(x, layer) : 0;
        for (uint32_t expert = 0; tokens && expert < x->catalog->expert_count; expert++)
            expect_uses(x, layer, expert, uses_of(x, layer, expert), tokens);
    }
}

static void list_counts(const experts *x, uint32_t *counts) {
    for (uint32_t layer = 0; layer < x->catalog->layer_count; layer++) {
        uint64_t tokens = tokens_of(x, layer);
        for (uint32_t expert = 0; expert < x->catalog->expert_count; expert++)
            *counts++ = (uint32_t)(uses_of(x, layer, expert) * MOST_TOKENS / MAX(tokens, MOST_TOKENS));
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
    bool ok = write(fd, data, bytes) == (ssize_t)bytes;
    if (close(fd) == 0 && ok && rename(temporary, path) == 0) return true;
    error_from_errno(err, "%s", path);
    unlink(temporary);
    return false;
}

static bool write_counts(const experts *x, error *err) {
    char path[PATH_MAX];
    size_t bytes = sizeof(history_header) + counts_bytes(x);
    history_header *file = locate(x, path, err) ? alloc_zeroed(bytes, err) : NULL;
    if (!file) return false;
    list_counts(x, (uint32_t *)(file + 1));
    *file = header_for(x, file + 1);
    bool ok = replace_file(path, file, bytes, err);
    free(file);
    return ok;
}

bool experts_save_history(experts *x) {
    if (!x->has_history || !x->has_unsaved_uses) return false;
    x->has_unsaved_uses = false;
    error why;
    x->has_history = write_counts(x, &why);
    if (!x->has_history) log_line("notice: the counts of use for the next start are not saved: %s", why.message);
    return true;
}
