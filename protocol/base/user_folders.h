/* Where a user's own files go, by the XDG convention. */
#pragma once

#include "base/base.h"

/* Sets `path` to $variable/expertd/`rest`, or else to $HOME/`under_home`/expertd/`rest`. It creates nothing, but takes
 * other users' permissions off the folders and files that exist there. */
bool user_path(char *path, size_t capacity, const char *variable, const char *under_home, const char *rest, error *err);
/* Creates each folder in `path` that a slash follows, for this user alone. `path` is changed meanwhile, and restored.
 */
bool make_folders(char *path, error *err);
