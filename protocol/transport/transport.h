/* Carries whole messages between a client and the daemon, reliably and in order. Nothing here assumes shared memory:
 * messages are bounded and copied, every wait has a deadline, and a peer may vanish at any time.
 * One thread at a time uses a channel or a listener, except where noted. */
#pragma once

#include "base/base.h"

#include <sys/types.h>

/* Each request has one reply, and a client has at most this many unanswered: so no queue grows, and no send waits. */
enum { CHANNEL_DEPTH = 2 };

#define NO_DEADLINE UINT64_MAX

typedef struct channel channel;
typedef struct listener listener;

/* The secret that a daemon and its clients hold. shm: ignores it. */
typedef struct {
    uint8_t bytes[32];
} shared_key;

bool key_read_file(shared_key *key, const char *path, error *err);
/* A new random key that only this user can read. Never overwrites. */
bool key_create_file(const char *path, error *err);

/* Checks only the endpoint's syntax. */
bool endpoint_check(const char *endpoint, error *err);
/* True for shm:, where the daemon shares this machine. */
bool endpoint_is_local(const char *endpoint);
/* Whether a daemon holds this shm: endpoint. `*pending_bytes` is the RAM that it has yet to take. The call waits for a
 * daemon that has only just started, or is giving its memory back, and never connects to it. */
bool endpoint_is_held(const char *endpoint, uint64_t deadline_ns, uint64_t *pending_bytes);
/* The private socket of this user's daemon for a file; see catalog_file_identity. */
bool endpoint_for_local_file(buffer *endpoint, uint64_t identity, error *err);

/* Removes the socket and the lock file of a killed daemon. Does nothing while a daemon holds them. */
void endpoint_clear_stale(const char *endpoint);

/* `key` may be NULL. `*is_absent` is set when nothing listens there, or it stopped while we connected. */
channel *channel_connect(const char *endpoint, const shared_key *key, uint64_t deadline_ns, bool *is_absent,
                         error *err);
/* A message that the daemon sent just before closing still reaches the client. */
void channel_close(channel *c);

/* Sends the parts as one message. They may be reused at once. */
bool channel_send(channel *c, const slice *parts, size_t part_count, error *err);
/* The message is valid until the next receive, and 8-byte aligned. After a failure, only close the channel. */
bool channel_receive(channel *c, slice *message, uint64_t deadline_ns, error *err);
/* For the daemon's end: whether a receive spins before it sleeps. A new channel spins. */
void channel_set_spinning(channel *c, bool spins);
/* From any thread: makes the running receive and all later ones fail. */
void channel_interrupt(channel *c);

/* The daemon's experts, for region_map_shared; -1 where they are not shared. The channel owns the descriptor. */
int channel_experts_fd(const channel *c);

/* The key and the guests are borrowed until listener_close. */
typedef struct {
    uint64_t message_limit;
    const shared_key *key; /* NULL for none */
    const uid_t *guests;   /* other users whom shm: serves, without handing them the experts' memory */
    size_t guest_count;
} listener_config;

/* Claims the endpoint, waiting for an earlier daemon there that is on its way out. */
listener *listener_open(const char *endpoint, const listener_config *config, error *err);
/* Waits until a client is there to accept. False once the listener is stopped. */
bool listener_wait(listener *l);
/* Accepts the client that listener_wait found, without waiting. `experts_fd` is -1 to share no memory. After a failure
 * the listener goes on. */
channel *listener_accept(listener *l, int experts_fd, error *err);
/* Publishes the `pending_bytes` of endpoint_is_held, which waits for the first call. Not after listener_stop. */
void listener_tell_pending(listener *l, uint64_t bytes);
/* From any thread: clients not yet accepted find the endpoint absent, but the claim is kept. */
void listener_stop(listener *l);
/* Close all its channels first. */
void listener_close(listener *l);
