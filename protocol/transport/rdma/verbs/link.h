/* rdma://HOST:PORT: a reliable connection for each channel, in a protection domain of its own. Private to this module.
 *
 * A message is written into the next slot of the peer's inbox, and a note sent after it gives its size. The note also
 * returns credit: a slot is written, and a note sent, only when the peer has one free. The inbox is all that a peer can
 * reach, and only to write. The experts are never mr: a reply is copied into the outbox. */
#pragma once

#include "transport/rdma/handshake.h"

#include <rdma/rdma_cma.h>
#include <stdatomic.h>

#define WRITE_BYTES (4 * MIB) /* at most; a port may take as little as 8 MiB at once */

typedef struct {
    uint64_t size;
    uint64_t released; /* how many messages its sender has finished with */
} note;

typedef enum { WORK_NOTE_IN, WORK_WRITE, WORK_NOTE_OUT, WORK_PROBE } work_type;

typedef struct {
    region memory;
    struct ibv_mr *mr;
} registered_region;

/* The outbox starts with this, and has CHANNEL_DEPTH slots from its second page. */
typedef struct {
    note in[CHANNEL_SLOTS], out[CHANNEL_DEPTH];
} note_page;

typedef struct {
    channel base;
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    struct ibv_pd *domain;
    struct ibv_comp_channel *completion_channel;
    struct ibv_cq *completions;
    int wake_fd;

    uint64_t limit, slot_bytes;
    registered_region inbox, outbox;
    uint64_t peer_address;
    uint32_t peer_key;

    uint64_t sent, delivered, peer_released; /* counts of outgoing messages */
    uint64_t arrived, taken, released;       /* counts of incoming messages */
    bool is_established, is_probing, has_ended;
    error why_ended;
    atomic_bool is_interrupted;
} rdma_link;

/* ---- The connection manager's events. */

typedef struct {
    enum rdma_cm_event_type type;
    int status;
    struct rdma_cm_id *id;
    size_t size;
    char private_data[sizeof(handshake_reply)];
} cm_event;

struct rdma_event_channel *events_open(error *err);
/* False when no event is waiting. */
bool events_next(struct rdma_event_channel *events, cm_event *out);

/* ---- Setting a link up, in this order. */

rdma_link *link_create(error *err);
void link_destroy(rdma_link *link);
/* Call it once `id` has a device. A limit of 0 takes no memory, for a request that will be rejected. */
bool link_create_queues(rdma_link *link, uint64_t message_limit, error *err);
/* For rdma_connect and rdma_accept. */
struct rdma_conn_param link_connection_params(const void *private_data, uint8_t size);

/* Posts a receive for the note of message `number`. False, with errno, when that fails. */
bool link_expect_note(rdma_link *link, uint64_t number);

extern const channel_ops rdma_channel_ops;

channel *rdma_open_client(const char *address, const shared_key *key, uint64_t deadline_ns, bool *is_absent,
                          error *err);
