#include "cli/hub/folder.h"

#include "base/user_folders.h"
#include "cli/hub/names.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define LAYOUT "hub-v1"
#define INDEX "index.json"

bool is_hexadecimal(const char *text, size_t digit_count) {
    return text && strlen(text) == digit_count && strspn(text, "0123456789abcdefABCDEF") == digit_count;
}

bool folder_locate(hub_folder *cache, const char *repository, error *err) {
    char rest[sizeof LAYOUT + sizeof(hub_name)];
    snprintf(rest, sizeof rest, LAYOUT "/%s", repository);
    for (char *c = rest; *c; c++) *c = (char)tolower(*c);
    return user_path(cache->path, sizeof cache->path, "XDG_CACHE_HOME", ".cache", rest, err);
}

char *folder_file_path(const hub_folder *cache, const char *version, const char *file, error *err) {
    char *path;
    if (asprintf(&path, "%s/%s/%s", cache->path, version, base_name(file)) >= 0) return path;
    error_of_memory(err);
    return NULL;
}

static int lock_folder(const char *path, const char *while_waiting, error *err) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0) return fd;
    if (fd >= 0 && errno == EWOULDBLOCK) {
        if (while_waiting) log_line("%s", while_waiting);
        if (flock(fd, LOCK_EX) == 0) return fd;
    }
    error_from_errno(err, "locking %s", path);
    if (fd >= 0) close(fd);
    return -1;
}

int folder_lock_version(const hub_folder *cache, const char *version, error *err) {
    char *path = folder_file_path(cache, version, "", err);
    int fd = -1;
    if (path && make_folders(path, err)) fd = lock_folder(path, "waiting for another download of this model", err);
    free(path);
    return fd;
}

json_t *folder_read_index(const hub_folder *cache) {
    char path[sizeof cache->path + sizeof INDEX + 1];
    snprintf(path, sizeof path, "%s/" INDEX, cache->path);
    json_t *saved = json_load_file(path, 0, NULL), *index = json_object(), *version;
    const char *file;
    json_object_foreach(saved, file, version) {
        bool is_here = is_hexadecimal(json_string_value(version), VERSION_DIGITS);
        if (is_usable_path(file)) json_object_set(index, file, is_here ? version : json_null());
    }
    json_decref(saved);
    return index;
}

static bool write_index(int folder, const json_t *index) {
    int fd = openat(folder, INDEX ".part", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0) return false;
    bool ok = json_dumpfd(index, fd, JSON_INDENT(1)) == 0 && fsync(fd) == 0;
    return close(fd) == 0 && ok && renameat(folder, INDEX ".part", folder, INDEX) == 0;
}

bool folder_record(const hub_folder *cache, json_t *files, const json_t *shards, const char *version, error *err) {
    int folder = lock_folder(cache->path, NULL, err);
    if (folder < 0) return false;
    json_t *old = folder_read_index(cache), *index = json_object(), *value;
    const char *file, *replaced = json_string_value(json_object_get(old, json_string_value(json_array_get(shards, 0))));
    if (replaced && strcmp(replaced, version) != 0) {
        log_line("notice: the model has changed on the Hub; you may delete the old one, %s/%s", cache->path, replaced);
    }
    json_object_foreach(files, file, value) json_object_set_new(index, file, json_null());
    json_object_foreach(old, file, value) {
        if (json_is_string(value)) json_object_set(index, file, value);
    }
    size_t i;
    json_array_foreach(shards, i, value) json_object_set_new(index, json_string_value(value), json_string(version));

    bool ok = json_equal(old, index) || write_index(folder, index) || error_from_errno(err, "%s/" INDEX, cache->path);
    json_decref(old);
    json_decref(index);
    close(folder);
    return ok;
}
