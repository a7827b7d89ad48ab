/* shm:PATH. A Unix socket hands over two memfds, the experts and this channel's queues, and afterwards serves only to
 * wake a sleeping peer and to show a dead one. Private to this module.
 *
 * In the hand-over the daemon sends one byte, SHM_LAYOUT_VERSION, with the memfds attached. To refuse a client it sends
 * SHM_REFUSED_USER instead, or SHM_REFUSED_WITH_REASON and a text. */
#pragma once

#include "transport/internal.h"

#include <sys/socket.h>
#include <sys/un.h>

enum { SHM_LAYOUT_VERSION = 1, SHM_REFUSED_USER = 0, SHM_REFUSED_WITH_REASON = 255 };
/* The memfds, in the order of the hand-over. The experts' may be left out. */
enum { QUEUES_FD, EXPERTS_FD, HANDED_FDS };

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(HANDED_FDS * sizeof(int))];
} fd_control_message;

/* ---- socket.c */

bool shm_check_path(const char *path, error *err);
struct sockaddr_un shm_address_of(const char *path);
/* Returns a connected socket, or -1 with errno. It never blocks: a full backlog gives EAGAIN. */
int shm_connect_socket(const char *path);
uid_t shm_peer_user(int socket_fd);
/* This user or root. Whoever maps the experts can write them, and root could anyway. */
bool shm_is_trusted(uid_t user);

/* ---- client.c */

channel *shm_connect(const char *path, const shared_key *key, uint64_t deadline_ns, bool *is_absent, error *err);

/* ---- lock.c */

/* endpoint_is_held, for a socket's path. */
bool shm_is_claimed(const char *path, uint64_t deadline_ns, uint64_t *pending_bytes);

/* ---- channel.c */

uint64_t shm_queues_bytes(uint64_t message_limit);
/* Takes over the socket, the region and `experts_fd` (or -1), also when it fails. */
channel *shm_channel_create(int socket_fd, region queues, int experts_fd, bool is_daemon, error *err);
