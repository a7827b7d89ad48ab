/* What each transport implements, and the helpers that they share. A transport's own channel and listener have `struct
 * channel` and `struct listener` as their first member. Private to this module. */
#pragma once

#include "transport/transport.h"

#include <poll.h>

enum {
    CHANNEL_SLOTS = CHANNEL_DEPTH + 1, /* the extra one holds the message that the receiver is still reading */
    MOST_WAITING_CLIENTS = 256,
    SPARE_DESCRIPTORS = 4,  /* kept free when a client is admitted, so that the next can be told why it is refused */
    PEER_SILENCE_MS = 10000 /* after this the daemon gives up a handshake, or a host that does not answer */
};

typedef struct {
    void (*close)(channel *c);
    bool (*send)(channel *c, const slice *parts, size_t part_count, error *err);
    bool (*receive)(channel *c, slice *message, uint64_t deadline_ns, error *err);
    void (*interrupt)(channel *c);
} channel_ops;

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
} transport_ops;

struct channel {
    const channel_ops *ops;
    int experts_fd;
    bool sleeps_at_once; /* see channel_set_spinning */
};

struct listener {
    const transport_ops *ops;
    listener_config config;
    held_descriptors spare; /* held until the first listener_wait, so that the daemon's start-up cannot use them up */
};

extern const transport_ops shm_transport, tcp_transport, rdma_transport;

typedef enum { KEY_FOR_TCP_DAEMON = 1, KEY_FOR_TCP_CLIENT, KEY_FOR_RDMA_DAEMON, KEY_FOR_RDMA_CLIENT } key_purpose;

/* Derives a secret of 32 bytes, which reveals neither the key nor the secrets for other purposes. */
void key_derive(uint8_t *secret, const shared_key *key, key_purpose purpose);

/* A deadline that does not run while this process is stopped, as by Ctrl-Z, since that is no silence of the peer's. */
typedef struct {
    uint64_t deadline_ns, last_turn_ns;
} countdown;

countdown countdown_until(uint64_t deadline_ns);
/* How long to sleep at most before the next turn; 0 once the time is up. */
int countdown_turn_ms(countdown *c);

/* Both fail at the deadline, and succeed also when the peer has hung up. */
bool wait_for_fds(struct pollfd *fds, size_t count, uint64_t deadline_ns, error *err);
bool wait_readable(int fd, uint64_t deadline_ns, error *err);

/* Sums the parts' sizes, and refuses more than `limit`. */
bool message_measure(const slice *parts, size_t part_count, uint64_t limit, uint64_t *size, error *err);
void message_gather(uint8_t *to, const slice *parts, size_t part_count);
/* Checks the message limit that a daemon announced. */
bool message_check_limit(uint64_t limit, error *err);

/* Fails, with a message for the client, when admitting it would leave too few descriptors to refuse the next. */
bool check_room_for_client(error *err);

/* Messages that read the same on every transport. All return false. */
bool error_closed(error *err);
bool error_late(error *err);
bool error_malformed(error *err);
bool error_not_reading(error *err);
bool error_too_long(error *err, uint64_t limit);
bool error_of_keys(error *err, bool daemon_has_key, bool client_has_key);
/* From errno. */
bool error_of_binding(error *err);
