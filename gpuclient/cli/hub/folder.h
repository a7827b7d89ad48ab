/* One repository's folder in the user's cache, $XDG_CACHE_HOME/expertd/hub-v1/owner/name, in lower case:
 *
 *     VERSION/FILE.gguf   all shards of one model. VERSION follows their content, so other commits change nothing
 *     index.json          {path in the repository: VERSION, or null for a file that is not here}
 *
 * A model enters the index once all its shards are whole. Whoever writes in a folder holds a flock on it. */
#pragma once

#include "base/base.h"

#include <jansson.h>
#include <limits.h>

enum { VERSION_DIGITS = 16 };

typedef struct {
    char path[PATH_MAX];
} hub_folder;

bool is_hexadecimal(const char *text, size_t digit_count);

/* Creates nothing. */
bool folder_locate(hub_folder *cache, const char *repository, error *err);
/* Creates a version's folder and waits for its lock, which closing the result releases. Negative on a failure. */
int folder_lock_version(const hub_folder *cache, const char *version, error *err);
/* The local path of the repository's `file`, to be freed. */
char *folder_file_path(const hub_folder *cache, const char *version, const char *file, error *err);

/* Empty when there is none, or a damaged one. */
json_t *folder_read_index(const hub_folder *cache);
/* Notes the keys of `files` as what the repository holds now, and the paths in `shards` as being in `version`. */
bool folder_record(const hub_folder *cache, json_t *files, const json_t *shards, const char *version, error *err);
