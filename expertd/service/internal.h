/* Private to this module. */
#pragma once

#include "catalog/digest.h"
#include "compute/compute.h"
#include "service/service.h"
#include "transport/transport.h"

#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

typedef struct {
    service *owner;
    channel *link; /* NULL in a free entry */
    pthread_t thread;
    atomic_bool has_ended;
    atomic_ullong client_id; /* 0 before HELLO, which `expert status` never sends */

    /* The connection's thread owns these, and allocates them at first use. */
    compute_session *compute_session;
    uint8_t *file_buffer; /* for the reply to a HEADER, TENSOR or ROWS */
} connection;

typedef struct {
    service *owner;
    listener *listener;
    pthread_t thread;
    bool has_thread;
} acceptor;

struct service {
    const catalog *catalog;
    store *experts;
    service_config config;
    uint64_t fingerprint, stamp, session, start_ns;
    char model_path[PATH_MAX]; /* absolute; only STATUS shows it */

    pthread_mutex_t digest_lock;
    digester *digester;              /* made when a client first asks */
    atomic_ullong digest_left_bytes; /* a copy of the digester's, for threads that do not hold the lock */

    compute *computer;
    atomic_ullong fetch_count, fetch_bytes, model_bytes, compute_count, sums_count;

    acceptor acceptors[SERVICE_MOST_ENDPOINTS];
    pthread_mutex_t connections_lock;
    connection connections[SERVICE_MOST_CONNECTIONS];
    bool has_admitted, is_refusing;
    uint64_t last_leaving_ns;
    sem_t wakeup; /* what service_wait sleeps on */

    /* Set when a request failed to read the model's file; has_lost_rows if it was a ROWS. Under connections_lock. */
    bool has_lost_file, has_lost_rows;
    error file_failure;
};

/* connections.c. The thread of an `acceptor`, which ends when its listener is stopped. */
void *accept_clients(void *argument);
/* Closes the connections whose threads have ended, and returns how many are left. With connections_lock held. */
uint32_t join_ended(service *s);
/* The same, taking the lock itself. */
uint32_t count_connections(service *s);
/* Stops accepting, and interrupts every connection. */
void dismiss_clients(service *s);

/* digest.c. Does one turn of work on the model's digest, and reports how far it has come. */
bool advance_digest(service *s, wire_digest *state, error *err);

/* requests.c. The thread of a `connection`: answers requests until the client leaves or breaks the protocol. */
void *serve_connection(void *argument);
void send_refusal(channel *link, wire_header request, const error *why);
