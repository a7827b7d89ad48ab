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
    atomic_ullong client_id;          /* 0 before HELLO, which a status query never says */
    compute_session *compute_session; /* this and the next are the thread's own, and taken on first use */
    uint8_t *piece;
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
    char model_path[PATH_MAX]; /* in full, for STATUS alone */

    pthread_mutex_t digest_lock;
    digester *digester;              /* made when a client first asks */
    atomic_ullong digest_left_bytes; /* the digester's, for those who do not hold the lock */

    compute *computer;
    atomic_ullong fetch_count, fetch_bytes, model_bytes, compute_count, sums_count;

    acceptor acceptors[SERVICE_MOST_ENDPOINTS];
    pthread_mutex_t connections_lock;
    connection connections[SERVICE_MOST_CONNECTIONS];
    bool has_admitted, is_refusing;
    uint64_t last_leaving_ns;
    sem_t news;

    /* A request has needed the file and could not have it. Under connections_lock. */
    bool has_lost_file, has_lost_rows;
    error file_failure;
};

/* digest.c. Takes one turn of work on it. */
bool advance_digest(service *s, wire_digest *state, error *err);

/* A connection's thread: answers its requests until it closes or breaks the protocol. */
void *serve_connection(void *argument);
void send_refusal(channel *link, wire_header request, const error *why);
