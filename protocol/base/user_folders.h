/* Where a user's own files go, by the XDG convention. */
#pragma once

#include "base/base.h"

/* Writes $variable/expertd/`rest`, or $HOME/`under_home`/expertd/`rest`. It creates nothing, and closes to other users
 * what is there already. */
bool user_path(char *path, size_t capacity, const char *variable, const char *under_home, const char *rest, error *err);
/* Creates every folder that a slash follows, for this user alone. `path` is as it was afterwards. */
bool make_folders(char *path, error *err);
