#include "cli/hub/download.h"

#include "cli/hub/retry.h"

#include <fcntl.h>
#include <limits.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "GGUF"

enum { MAGIC_BYTES = sizeof MAGIC - 1, SILENCE_SECONDS = 60, CHUNK_BYTES = 1 << 20 };

typedef struct {
    char text[NAME_MAX + 1];
} part_name;

static part_name part_name_of(const hub_file *file) {
    part_name name;
    snprintf(name.text, sizeof name.text, "%s.part", file->name);
    return name;
}

static uint64_t size_in(int folder, const char *name) {
    struct stat status;
    return fstatat(folder, name, &status, 0) ? 0 : (uint64_t)status.st_size;
}

static bool is_present(int folder, const hub_file *file) {
    uint64_t bytes = size_in(folder, file->name);
    return bytes && (!file->bytes || bytes == file->bytes);
}

uint64_t download_missing_bytes(int folder, const hub_file *file) {
    return is_present(folder, file) ? 0 : file->bytes - MIN(file->bytes, size_in(folder, part_name_of(file).text));
}

typedef struct {
    const hub_file *file;
    int fd;
    uint64_t held_bytes;
    uint64_t whole_bytes; /* as the Hub lists it or an answer gave it; or 0 */

    /* Of the try in progress. */
    http_answer answer;
    bool has_body, is_foreign;
    uint64_t offset; /* of the next byte. Below `held_bytes` when the server sends those again */
    progress bar;
} transfer;

/* Whether bytes at this offset of a file agree with its being a GGUF file. */
static bool suits_magic(uint64_t offset, slice part) {
    return offset >= MAGIC_BYTES || memcmp(part.data, &MAGIC[offset], MIN(part.size, MAGIC_BYTES - offset)) == 0;
}

static bool refuse_foreign(transfer *t, error *err) {
    t->is_foreign = true;
    return error_set(err, "the answer is not a GGUF file; it may be the login page of a network or a proxy");
}

static bool begin_body(transfer *t, const http_answer *answer, slice part, error *err) {
    if (!suits_magic(answer->first_byte, part)) return refuse_foreign(t, err);
    if (answer->first_byte > t->held_bytes) return error_set(err, "the Hub sent another part than was asked for");
    if (t->whole_bytes && answer->file_bytes && answer->file_bytes != t->whole_bytes) {
        return error_set(err, "the Hub offers %" PRIu64 " bytes, %s than the %" PRIu64 " that it lists",
                         answer->file_bytes, answer->file_bytes > t->whole_bytes ? "more" : "fewer", t->whole_bytes);
    }
    if (answer->file_bytes && answer->file_bytes < t->held_bytes) {
        return error_set(err, "the Hub offers %" PRIu64 " bytes, fewer than the %" PRIu64 " that it has sent before",
                         answer->file_bytes, t->held_bytes);
    }
    t->has_body = true;
    t->offset = answer->first_byte;
    t->whole_bytes = MAX(t->whole_bytes, answer->file_bytes);
    t->bar = progress_begin("download", t->whole_bytes - t->offset);
    return true;
}

/* Bytes that are here already are passed over, so no answer can harm them. */
static bool take_part(void *argument, const http_answer *answer, slice part, error *err) {
    transfer *t = argument;
    if (!t->has_body && !begin_body(t, answer, part, err)) return false;
    if (!suits_magic(t->offset, part)) return refuse_foreign(t, err);
    uint64_t end = t->offset + part.size;
    if (t->whole_bytes && end > t->whole_bytes) {
        return error_set(err, "the Hub sent more than the %" PRIu64 " bytes that it lists", t->whole_bytes);
    }
    while (t->held_bytes < end) {
        ssize_t count = write(t->fd, part.data + (t->held_bytes - t->offset), end - t->held_bytes);
        if (count < 0) return error_from_errno(err, "writing to the cache");
        t->held_bytes += (size_t)count;
    }
    t->offset = end;
    if (t->whole_bytes) progress_add(&t->bar, part.size);
    return true;
}

static bool start_over(transfer *t, error *err) {
    t->held_bytes = 0;
    if (ftruncate(t->fd, 0)) return error_from_errno(err, "writing to the cache");
    return true;
}

static http_outcome try_once(http *h, transfer *t, error *err) {
    const hub_file *file = t->file;
    if (t->held_bytes) {
        log_line("resuming %s after %s", file->name, size_format(t->held_bytes).text);
    } else {
        log_line("downloading %s", file->name);
    }
    t->has_body = false;
    t->is_foreign = false;
    t->offset = 0;
    t->bar = (progress){0};
    /* A file of unknown size may be whole already, and a range past its end is an error. */
    uint64_t first_byte = t->held_bytes && !t->whole_bytes ? t->held_bytes - 1 : t->held_bytes;
    http_request request = {.path = file->source,
                            .query = "",
                            .first_byte = first_byte,
                            .silence_seconds = SILENCE_SECONDS,
                            .sink = take_part,
                            .argument = t};
    http_outcome outcome = http_get(h, &request, &t->answer, err);
    bool leaves_bar_unfinished = t->bar.drawn_ns != t->bar.start_ns && t->offset < t->whole_bytes;
    if (leaves_bar_unfinished && isatty(STDERR_FILENO)) fputc('\n', stderr);
    if (t->is_foreign) return HTTP_CUT;
    if (outcome != HTTP_DONE) return outcome;
    if (t->offset >= MAX(MAX(t->whole_bytes, t->held_bytes), (uint64_t)MAGIC_BYTES)) return HTTP_DONE;
    error_set(err, "the Hub's answer ended early, at byte %" PRIu64, t->offset);
    return HTTP_CUT;
}

static bool holds_a_beginning(const transfer *t) {
    char start[MAGIC_BYTES];
    ssize_t size = pread(t->fd, start, sizeof start, 0);
    if (t->whole_bytes && t->held_bytes > t->whole_bytes) return false;
    return size <= 0 || suits_magic(0, (slice){start, (size_t)size});
}

/* Only tries that get no further than any before them count towards giving up. A login page needs a person, who can
 * as well give the command again. */
static bool receive(http *h, transfer *t, uint64_t patience_seconds, error *err) {
    if (!holds_a_beginning(t) && !start_over(t, err)) return false;
    retry tries = {0};
    while (!t->whole_bytes || t->held_bytes < t->whole_bytes) {
        uint64_t before_bytes = t->held_bytes;
        http_outcome outcome = try_once(h, t, err);
        if (outcome != HTTP_CUT) return outcome == HTTP_DONE;
        if (t->held_bytes > before_bytes) tries = (retry){0};
        uint64_t seconds = t->is_foreign ? MIN(patience_seconds, (uint64_t)SHORT_PATIENCE_SECONDS) : patience_seconds;
        if (!retry_pause(&tries, seconds, t->answer.asked_seconds, err)) {
            return error_prefix(err, "cut off; the same command resumes it");
        }
    }
    return true;
}

/* The hash is of the file as read back, so it also covers what earlier runs wrote. */
static bool hash_file(const transfer *t, char *hexadecimal, error *err) {
    char *chunk = malloc(CHUNK_BYTES);
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool ok = (chunk && hash && EVP_DigestInit(hash, EVP_sha256())) || error_set(err, "SHA-256 did not start");
    progress bar = progress_begin("checking", t->held_bytes);
    while (ok && bar.done_bytes < t->held_bytes) {
        ssize_t count = pread(t->fd, chunk, CHUNK_BYTES, (off_t)bar.done_bytes);
        ok = (count > 0 && EVP_DigestUpdate(hash, chunk, (size_t)count)) || error_from_errno(err, "reading it back");
        if (ok) progress_add(&bar, (uint64_t)count);
    }
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    if (ok) EVP_DigestFinal(hash, digest, &size);
    for (size_t i = 0; i < size; i++) snprintf(hexadecimal + 2 * i, 3, "%02x", digest[i]);
    EVP_MD_CTX_free(hash);
    free(chunk);
    return ok;
}

static bool check_hash(transfer *t, error *err) {
    char found[2 * EVP_MAX_MD_SIZE + 1] = "";
    if (!t->file->sha256) return true;
    if (!hash_file(t, found, err)) return false;
    if (strcasecmp(found, t->file->sha256) == 0) return true;
    if (!start_over(t, err)) return false;
    return error_set(err, "its SHA-256 is %s, but the Hub lists %s; it is deleted, so try again", found,
                     t->file->sha256);
}

download_outcome download_file(http *h, int folder, const hub_file *file, uint64_t patience_seconds, error *err) {
    if (is_present(folder, file)) return DOWNLOAD_DONE;
    part_name part = part_name_of(file);
    transfer t = {.file = file,
                  .fd = openat(folder, part.text, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600),
                  .held_bytes = size_in(folder, part.text),
                  .whole_bytes = file->bytes};
    if (t.fd < 0) {
        error_from_errno(err, "creating %s in the cache", part.text);
        return DOWNLOAD_FAILED;
    }
    bool ok = receive(h, &t, patience_seconds, err) && check_hash(&t, err);
    if (ok && (fsync(t.fd) || renameat(folder, part.text, folder, file->name))) {
        ok = error_from_errno(err, "writing to the cache");
    }
    if (!ok && !t.held_bytes) unlinkat(folder, part.text, 0);
    close(t.fd);
    if (ok) return DOWNLOAD_DONE;
    error_prefix(err, "%s", file->name);
    return t.answer.status == 400 ? DOWNLOAD_NOT_SERVED : DOWNLOAD_FAILED;
}
