/* What a transport implements, and what all have in common. Its channel and listener start with these structs. Private
 * to this module. */
#pragma once

#include "transport/transport.h"

#include <poll.h>

enum {
    CHANNEL_SLOTS = CHANNEL_DEPTH + 1, /* since the receiver keeps its last message */
    MOST_WAITING_CLIENTS = 256,
    SPARE_DESCRIPTORS = 4,  /* an admitted client leaves these, so that the next can be told why it is refused */
    PEER_SILENCE_MS = 10000 /* after this the daemon gives up a handshake, or a host that does not answer */
};

typedef struct {
    void (*close)(channel *c);
    bool (*send)(channel *c, const slice *parts, size_t part_count, error *err);
    bool (*receive)(channel *c, slice *message, uint64_t deadline_ns, error *err);
    void (*interrupt)(channel *c);
} channel_kind;

typedef struct {
    const char *scheme;
    bool (*check)(const char *address, error *err);
    channel *(*connect)(const char *address, const shared_key *key, uint64_t deadline_ns, bool *is_absent, error *err);
    listener *(*listen)(const char *address, const listener_config *config, error *err);
    bool (*wait)(listener *l);
    channel *(*accept)(listener *l, int experts_fd, error *err);
    void (*tell_pending)(listener *l, uint64_t bytes); /* or NULL */
    void (*stop)(listener *l);
    void (*close_listener)(listener *l);
} transport_kind;

struct channel {
    const channel_kind *kind;
    int experts_fd;
    bool sleeps_at_once;
};

struct listener {
    const transport_kind *kind;
    listener_config config;
    held_descriptors spare; /* until the first wait, so that the daemon's own start cannot use them up */
};

extern const transport_kind shm_transport, tcp_transport, rdma_transport;

typedef enum { KEY_FOR_TCP_DAEMON = 1, KEY_FOR_TCP_CLIENT, KEY_FOR_RDMA_DAEMON, KEY_FOR_RDMA_CLIENT } key_purpose;

/* A secret of 32 bytes that tells nothing of the key, nor of its other uses. */
void key_derive(uint8_t *secret, const shared_key *key, key_purpose purpose);

/* A deadline that does not run while this process is stopped, as by Ctrl-Z: the peer was not silent, we were deaf. */
typedef struct {
    uint64_t deadline_ns, last_turn_ns;
} countdown;

countdown countdown_until(uint64_t deadline_ns);
/* How long to sleep at most before the next turn; 0 once the time is up. */
int countdown_turn_ms(countdown *c);

/* Both also return for a descriptor that was closed. */
bool wait_for_fds(struct pollfd *fds, size_t count, uint64_t deadline_ns, error *err);
bool wait_readable(int fd, uint64_t deadline_ns, error *err);

bool message_measure(const slice *parts, size_t part_count, uint64_t limit, uint64_t *size, error *err);
void message_gather(uint8_t *to, const slice *parts, size_t part_count);
/* For a limit that a daemon announced. */
bool message_check_limit(uint64_t limit, error *err);

/* Fails, in words for the client, when the daemon could not answer another after it. */
bool check_room_for_client(error *err);

/* The same words on every transport. All return false. */
bool error_closed(error *err);
bool error_late(error *err);
bool error_malformed(error *err);
bool error_not_reading(error *err);
bool error_too_long(error *err, uint64_t limit);
bool error_of_keys(error *err, bool daemon_has_key, bool client_has_key);
/* From errno. */
bool error_of_binding(error *err);
