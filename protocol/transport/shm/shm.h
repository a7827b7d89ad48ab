/* shm:PATH. A Unix socket hands over two memfds, the experts and this channel's queues, and afterwards serves only to
 * wake a sleeping peer and to show a dead one. Private to this module. */
#pragma once

#include "transport/kind.h"

bool shm_is_claimed(const char *path, uint64_t deadline_ns, uint64_t *pending_bytes);
uint64_t shm_queues_bytes(uint64_t message_limit);

/* Takes over the socket, the region and `experts_fd` (or -1), also when it fails. */
channel *shm_channel_create(int socket_fd, region queues, int experts_fd, bool is_daemon, error *err);
