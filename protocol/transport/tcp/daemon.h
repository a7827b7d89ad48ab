/* The daemon's end of tcp://. The router thread reads the ROUTER and fills each client's inbox. A client's own thread
 * sends on the ROUTER directly, which spares a reply one change of thread. Private to this module. */
#pragma once

#include "transport/tcp/tcp.h"

#include <pthread.h>

typedef struct tcp_listener tcp_listener;

/* The daemon's channel to one client. The listener's lock covers all but `in`. */
typedef struct tcp_peer {
    channel base;
    tcp_listener *owner;
    struct tcp_peer *next;
    zmq_msg_t route; /* the ROUTER's id for the connection */
    int fd;          /* only to match ZeroMQ's events with */
    inbox in;
    pthread_cond_t wakeup;
    uint64_t ready_by_ns; /* NO_DEADLINE once READY has come */
    bool is_accepted, is_disconnected;
    atomic_bool has_ended, is_interrupted;
    error why_ended;
} tcp_peer;

struct tcp_listener {
    listener base;
    sockets zmq;
    void *authenticator; /* the socket on which ZeroMQ asks whether to admit a client's key */
    uint8_t client_key[CURVE_KEY_BYTES];
    int data_fd, wake_fd;
    pthread_t router_thread;
    bool has_router_thread;
    atomic_bool is_closing;

    pthread_mutex_t lock; /* for zmq.data and all below */
    pthread_cond_t has_arrival;
    tcp_peer *peers; /* oldest first */
    bool is_stopped;
};

void *router_thread_run(void *argument); /* a tcp_listener */

/* ---- The rest need the listener's lock held. */

void hang_up_on_silent_hosts(const tcp_listener *l);
tcp_peer *peer_create(tcp_listener *l, zmq_msg_t *route, int fd);
bool peer_welcome(tcp_peer *p, uint64_t message_limit, error *err);
/* Sends the client a CLOSE, with `why` if it is not NULL. A peer that was never accepted is freed. */
void peer_end(tcp_peer *p, const error *why);
