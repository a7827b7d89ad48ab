/* tcp://HOST:PORT, on ZeroMQ: a DEALER for each channel of a client, and a ROUTER at the daemon. Private to this
 * module.
 *
 * Every ZeroMQ message is a single frame: a byte for its type, and then a body of at most FRAME_BODY_BYTES.
 *
 *   client                      daemon
 *   OPEN, the version     ->
 *                         <-    WELCOME, the longest message as a little-endian u64; or CLOSE
 *   READY                 ->
 *   MORE ... LAST        <->    a message
 *                         <-    CLOSE, with a reason as text or none
 *
 * Small frames let encryption overlap with sending, and bound what ZeroMQ allocates for a peer without the key. */
#pragma once

#include "transport/internal.h"

#include <stdatomic.h>
#include <sys/socket.h>
#include <zmq.h>

enum { TCP_VERSION = 1, FRAME_BODY_BYTES = 64 << 10, CURVE_KEY_BYTES = 32 };
/* OPEN with its version, and CLOSE, stay the same in every version. */
typedef enum { FRAME_OPEN = 1, FRAME_CLOSE, FRAME_WELCOME, FRAME_READY, FRAME_MORE, FRAME_LAST } frame_type;

/* ---- Frames. */

typedef struct {
    uint8_t type; /* a frame_type; 0 for an empty frame, or one that is part of a multipart message */
    slice body;
} frame;

/* Sends one frame from either end. It takes `msg` over, also when it fails. */
typedef bool frame_sender(channel *c, zmq_msg_t *msg, error *err);

/* The body points into `msg`. */
frame frame_parse(zmq_msg_t *msg);
bool frame_send(channel *c, frame_sender *send, frame_type type, slice body, error *err);
/* Sends the parts as one message: MORE frames, and then a LAST. */
bool frames_send_message(channel *c, frame_sender *send, const slice *parts, size_t part_count, uint64_t limit,
                         error *err);

/* Joins frames into messages. One thread adds and another may take. */
typedef struct {
    uint8_t *slots;
    uint64_t limit;
    uint64_t filled_bytes; /* of the message that is being joined */
    uint64_t sizes[CHANNEL_SLOTS];
    uint64_t taken; /* this and the next two count messages */
    atomic_ullong completed, released;
} inbox;

bool inbox_open(inbox *in, uint64_t limit, error *err);
void inbox_close(inbox *in);
bool inbox_add(inbox *in, frame arrived, error *err);
/* Releases the message that was taken before, and takes the next if it is whole. */
bool inbox_take(inbox *in, slice *message);

/* ---- ZeroMQ's sockets. No call waits. */

typedef struct {
    uint8_t secret[CURVE_KEY_BYTES], public[CURVE_KEY_BYTES];
} curve_pair;

curve_pair curve_pair_for(const shared_key *key, key_purpose purpose);

/* `events` is the monitor of `data`, which reports its disconnections. */
typedef struct {
    void *context, *data, *events;
} sockets;

/* `type` is ZMQ_DEALER or ZMQ_ROUTER. Call sockets_close either way. */
bool sockets_open(sockets *s, int type, const shared_key *key, error *err);
void sockets_close(sockets *s);
/* `attach` is zmq_connect or zmq_bind. */
bool sockets_attach(const sockets *s, int (*attach)(void *, const char *), const struct sockaddr *address);
/* Sets the high-water marks to the frames of the messages that may be in flight, and little more. Only before
 * sockets_attach: libzmq 4.3.4 passes a new mark to connections that are ending, and then uses freed memory. */
void sockets_fit_queues(const sockets *s, uint64_t message_limit);
/* False when no event is waiting. */
bool sockets_next_event(const sockets *s, uint16_t *event, int *value);

bool socket_send(void *socket, zmq_msg_t *msg, int flags);
bool socket_receive(void *socket, zmq_msg_t *msg);
bool error_from_zmq(error *err, const char *doing);

/* ---- The client's end. */

/* Finds the first of the host's addresses where something listens, and checks that the listener wants a key exactly if
 * we have one. */
bool tcp_probe(const char *address, bool has_key, uint64_t deadline_ns, struct sockaddr_storage *found, bool *is_absent,
               error *err);
channel *tcp_connect(const char *address, const shared_key *key, uint64_t deadline_ns, bool *is_absent, error *err);
