/* Whoever holds PATH.lock owns the socket at PATH, so a socket whose lock has no holder is stale. The file holds a
 * uint64_t: the RAM that its holder has yet to take, or UNSETTLED_BYTES. Private to this module. */
#pragma once

#include <stdint.h>

/* The holder has not yet chosen how much RAM to take, or is giving its RAM back. */
#define UNSETTLED_BYTES UINT64_MAX

/* Creates and takes the lock, without waiting. Returns its descriptor, or -1 with errno, which is EWOULDBLOCK while
 * another process holds it. */
int socket_lock_take(const char *path);
void socket_lock_tell(int lock_fd, uint64_t pending_bytes);
/* Removes the lock file too. */
void socket_lock_release(const char *path, int lock_fd);
