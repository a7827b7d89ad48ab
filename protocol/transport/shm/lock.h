/* Whoever holds PATH.lock owns the socket at PATH, so one that is left without a holder is stale. The file holds a
 * uint64_t: the RAM that its holder has yet to take, or UNSETTLED_BYTES. Private to this module. */
#pragma once

#include <stdint.h>

/* The holder has not yet chosen how much it takes, or is giving it back. */
#define UNSETTLED_BYTES UINT64_MAX

/* Creates and takes the lock, without waiting. Gives its descriptor, or -1 and errno: EWOULDBLOCK while another has it.
 */
int socket_lock_take(const char *path);
void socket_lock_tell(int lock_fd, uint64_t pending_bytes);
/* Removes the file too. */
void socket_lock_release(const char *path, int lock_fd);
