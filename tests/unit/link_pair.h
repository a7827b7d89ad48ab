/* Both ends of a channel in one process. */
#pragma once

#include "support/check.h"
#include "transport/transport.h"

#include <pthread.h>

enum { MESSAGE_LIMIT = 192 << 10, LONGER_THAN_A_SPIN_US = 80000 };

typedef struct {
    char endpoint[128];
    listener_config config;
    const shared_key *key; /* the client's */
    listener *listener;
    region experts;
    int experts_fd;
    channel *client, *daemon;
    bool is_absent;
    error client_err;
    pthread_t thread;
} link_pair;

extern const shared_key our_key, other_key;

uint64_t patiently(void);
uint16_t free_port(void);

/* The start of an endpoint, for a program that runs on every transport. TEST_PLACE says which: "shm:" or unset,
 * "tcp://HOST", or "rdma://", which takes its host from RDMA_ADDRESS and skips the test without one. */
const char *test_prefix(void);
const char *rdma_prefix(void);

/* `prefix` is "shm:", or an endpoint less its port. A path or a port that is free on this machine is added. */
void free_endpoint(char *endpoint, size_t size, const char *prefix);
void pair_listen(link_pair *p, const char *prefix, const shared_key *key);
/* Closes the listener, and opens it with `config` as it now is. */
void pair_listen_again(link_pair *p);
void *pair_connect_client(void *pair);
/* Leaves the client waiting to be accepted. */
void pair_begin_connect(link_pair *p);
/* Fills `client` and `daemon` anew. */
void pair_connect(link_pair *p);
void pair_open(link_pair *p, const char *prefix, const shared_key *key);
void pair_close(link_pair *p);

/* A thread's function. It pauses after a message of one byte. */
void *echo_until_closed(void *link);
/* Sends a request and its reply, and checks both. */
void check_round_trip(channel *client, channel *daemon, const char *text);
/* Receives until that fails, which must be with `words`. */
void check_ends_with(channel *c, const char *words);
