/* How an rdma:// connection is agreed. No I/O. Both messages travel as the connection manager's private data, so the
 * daemon gives a client no queue pair and no memory before it has proved the key. Private to this module.
 *
 *   client                                        daemon
 *   connects: ASK                           ->
 *                                           <-    rejects: CHALLENGE, the longest message, a proof
 *   connects: ANSWER, its inbox, a proof    ->
 *                                           <-    accepts: ADMITTED, its inbox, a proof
 *
 * A proof is a keyed BLAKE2b of the message that carries it, and of something fresh that the other side chose. */
#pragma once

#include "transport/internal.h"

enum { RDMA_MAGIC = 0x52505845 /* "EXPR" */, RDMA_VERSION = 1, PROOF_BYTES = 16, NONCE_BYTES = 12 };

/* A request has one of the first two codes, and a reply one of the others. */
typedef enum {
    HANDSHAKE_ASK = 1,
    HANDSHAKE_ANSWER,
    HANDSHAKE_CHALLENGE,
    HANDSHAKE_ADMITTED,
    HANDSHAKE_REFUSED,
    HANDSHAKE_STALE,
    HANDSHAKE_BUSY,
    HANDSHAKE_FAILED,
    HANDSHAKE_LEAVING
} handshake_code;

/* The magic and the version stay in place in every version. */
typedef struct {
    uint32_t magic;
    uint8_t version, code, has_key, reserved;
} preamble;

/* 56 bytes, all that a connection request can carry. */
typedef struct {
    preamble head;
    uint64_t challenge, inbox_address;
    uint32_t inbox_key;
    uint8_t nonce[NONCE_BYTES], proof[PROOF_BYTES];
} handshake_request;

typedef struct {
    preamble head;
    uint64_t challenge, message_limit, inbox_address;
    uint32_t inbox_key;
    uint8_t salt[NONCE_BYTES], proof[PROOF_BYTES];
} handshake_reply;

/* ---- The client's side. `key` may be NULL. */

handshake_request handshake_ask(const shared_key *key);
handshake_request handshake_answer(const shared_key *key, const handshake_reply *challenge, uint64_t inbox_address,
                                   uint32_t inbox_key);
/* True for an authentic reply to `sent` that lets the client go on. `*is_absent` is set for a daemon that is ending. */
bool handshake_read_reply(handshake_reply *out, slice bytes, const handshake_request *sent, const shared_key *key,
                          bool *is_absent, error *err);

/* ---- The daemon's side. A challenge is the time at which it was set, so only answered challenges need remembering,
 * and strangers who ask for many cannot crowd out a client's. One thread at a time. */

typedef struct {
    listener_config config;
    uint8_t salt[NONCE_BYTES];
    uint64_t opened_ns;
    uint64_t newest; /* the last challenge that was set, in ns since `opened_ns` */
    uint64_t answered[MOST_WAITING_CLIENTS], answered_count; /* a ring of spent challenges */
    uint64_t forgotten; /* the newest challenge that has left the ring; none up to it is accepted */
} handshake_server;

void handshake_server_init(handshake_server *server, const listener_config *config, uint64_t now_ns);
/* Copies a client's `bytes` into `request`, and returns the code to reply with. After HANDSHAKE_ADMITTED the request is
 * authentic and its challenge is spent. */
handshake_code handshake_judge(handshake_server *server, slice bytes, handshake_request *request, uint64_t now_ns);
handshake_reply handshake_make_reply(const handshake_server *server, handshake_code code,
                                     const handshake_request *request, uint64_t inbox_address, uint32_t inbox_key);
