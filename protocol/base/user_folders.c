#include "base/user_folders.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define OTHERS_BITS (S_IRWXG | S_IRWXO)

enum { WALK_DESCRIPTORS = 8 };

/* Whether other users can reach something that is ours to close. A symbolic link's target and a hard-linked file also
 * lie elsewhere, and may be shared there on purpose. */
static bool is_exposed(const struct stat *status) {
    bool is_only_here = S_ISDIR(status->st_mode) || (S_ISREG(status->st_mode) && status->st_nlink == 1);
    return is_only_here && status->st_uid == geteuid() && (status->st_mode & OTHERS_BITS);
}

/* A callback for nftw. chmod fails on a file system that is read-only or has no modes, whose files must still open. */
static int make_private(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)walk;
    if (type != FTW_NS && is_exposed(status)) chmod(path, status->st_mode & ALLPERMS & ~OTHERS_BITS);
    return 0;
}

/* Makes each folder on the way to `path` private, starting with the `expertd` folder, whose name ends at `first_end`.
 * That folder also holds what the project's scripts put there, so only the folders below it are walked. */
static void make_tree_private(char *path, char *first_end) {
    for (char *end = first_end;; end = strchrnul(end + 1, '/')) {
        char after = *end;
        struct stat status;
        *end = 0;
        bool needs_change = lstat(path, &status) == 0 && is_exposed(&status);
        if (needs_change && end == first_end) make_private(path, &status, FTW_D, NULL);
        if (needs_change && end != first_end) nftw(path, make_private, WALK_DESCRIPTORS, FTW_PHYS | FTW_DEPTH);
        *end = after;
        if (!after) return;
    }
}

bool user_path(char *path, size_t capacity, const char *variable, const char *under_home, const char *rest,
               error *err) {
    const char *base = getenv(variable), *home = getenv("HOME");
    bool has_base = base && *base == '/';
    if (!has_base && !(home && *home)) return error_set(err, "neither %s nor HOME names a folder", variable);
    int size = has_base ? snprintf(path, capacity, "%s/expertd/%s", base, rest)
                        : snprintf(path, capacity, "%s/%s/expertd/%s", home, under_home, rest);
    if ((size_t)size >= capacity) return error_set(err, "%s is too long", has_base ? variable : "HOME");
    make_tree_private(path, path + size - strlen(rest) - 1);
    return true;
}

bool make_folders(char *path, error *err) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        bool ok = mkdir(path, S_IRWXU) == 0 || errno == EEXIST || error_from_errno(err, "creating %s", path);
        *slash = '/';
        if (!ok) return false;
    }
    return true;
}
