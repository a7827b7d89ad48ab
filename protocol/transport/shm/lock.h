/* Whoever holds PATH.lock owns the socket at PATH, so one that is left without a holder is stale. Private to this
 * module. */
#pragma once

/* Creates and takes the lock, without waiting. Gives its descriptor, or -1 and errno: EWOULDBLOCK while another has it.
 */
int socket_lock_take(const char *path);
/* Removes the file too. */
void socket_lock_release(const char *path, int lock_fd);
