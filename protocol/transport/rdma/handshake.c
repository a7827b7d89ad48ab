#include "transport/rdma/handshake.h"

#include <sodium.h>
#include <string.h>

_Static_assert(sizeof(handshake_request) == 56 && sizeof(handshake_reply) == 64, "the structs are the wire format");

static preamble preamble_for(handshake_code code, const shared_key *key) {
    return (preamble){.magic = RDMA_MAGIC, .version = RDMA_VERSION, .code = (uint8_t)code, .has_key = key != NULL};
}

/* Hashes our `own` message and the other side's `fresh` bytes under the key. Without a key the proof is zeros. */
static void prove(uint8_t *proof, const shared_key *key, key_purpose purpose, slice own, slice fresh) {
    uint8_t secret[sizeof key->bytes], text[sizeof(handshake_request) + sizeof(handshake_reply)];
    memset(proof, 0, PROOF_BYTES);
    if (!key) return;
    key_derive(secret, key, purpose);
    message_gather(text, (slice[]){own, fresh}, 2);
    crypto_generichash(proof, PROOF_BYTES, text, own.size + fresh.size, secret, sizeof secret);
}

static void prove_request(uint8_t *proof, const shared_key *key, const handshake_request *request,
                          const uint8_t *salt) {
    prove(proof, key, KEY_FOR_RDMA_CLIENT, (slice){(const char *)request, offsetof(handshake_request, proof)},
          (slice){(const char *)salt, NONCE_BYTES});
}

static void prove_reply(uint8_t *proof, const shared_key *key, const handshake_reply *reply,
                        const handshake_request *request) {
    prove(proof, key, KEY_FOR_RDMA_DAEMON, (slice){(const char *)reply, offsetof(handshake_reply, proof)},
          (slice){(const char *)request, sizeof *request});
}

/* Private data may arrive padded. What is missing reads as zeros. */
static void copy_in(void *to, size_t size, slice bytes) {
    memset(to, 0, size);
    if (bytes.size) memcpy(to, bytes.data, MIN(size, bytes.size));
}

handshake_request handshake_ask(const shared_key *key) {
    handshake_request request = {.head = preamble_for(HANDSHAKE_ASK, key)};
    randombytes_buf(request.nonce, sizeof request.nonce);
    return request;
}

handshake_request handshake_answer(const shared_key *key, const handshake_reply *challenge, uint64_t inbox_address,
                                   uint32_t inbox_key) {
    handshake_request request = {
        .head = preamble_for(HANDSHAKE_ANSWER, key),
        .challenge = challenge->challenge,
        .inbox_address = inbox_address,
        .inbox_key = inbox_key,
    };
    randombytes_buf(request.nonce, sizeof request.nonce);
    prove_request(request.proof, key, &request, challenge->salt);
    return request;
}

static bool explain_refusal(handshake_code code, error *err) {
    switch (code) {
    case HANDSHAKE_STALE:
        return error_set(err, "its challenge was not answered in time");
    case HANDSHAKE_BUSY:
        return error_set(err, "%d clients are waiting already", MOST_WAITING_CLIENTS);
    case HANDSHAKE_FAILED:
        return error_set(err, "it could not set up the connection, and its log says why");
    case HANDSHAKE_LEAVING:
        return error_closed(err);
    default:
        return error_set(err, "it refused the handshake");
    }
}

bool handshake_read_reply(handshake_reply *out, slice bytes, const handshake_request *sent, const shared_key *key,
                          bool *is_absent, error *err) {
    copy_in(out, sizeof *out, bytes);
    if (out->head.magic != RDMA_MAGIC) return error_set(err, "another program is listening there");
    if (out->head.version != RDMA_VERSION) {
        return error_set(err, "it speaks rdma version %u, and this program version %d", out->head.version,
                         RDMA_VERSION);
    }
    if (bytes.size < sizeof *out) return error_malformed(err);

    uint8_t proof[PROOF_BYTES];
    prove_reply(proof, key, out, sent);
    if (out->head.has_key != (key != NULL) || sodium_memcmp(proof, out->proof, sizeof proof) != 0) {
        return error_of_keys(err, out->head.has_key, key);
    }
    *is_absent = out->head.code == HANDSHAKE_LEAVING;
    handshake_code expected = sent->head.code == HANDSHAKE_ASK ? HANDSHAKE_CHALLENGE : HANDSHAKE_ADMITTED;
    if (out->head.code != expected) return explain_refusal(out->head.code, err);
    return message_check_limit(out->message_limit, err);
}

void handshake_server_init(handshake_server *server, const listener_config *config, uint64_t now_ns) {
    *server = (handshake_server){.config = *config, .opened_ns = now_ns};
    randombytes_buf(server->salt, sizeof server->salt);
}

/* False for a challenge that was never set, has expired, or was answered before. `age_ns` is the server's. */
static bool spend_challenge(handshake_server *server, uint64_t challenge, uint64_t age_ns) {
    if (challenge <= server->forgotten || challenge > server->newest ||
        challenge + PEER_SILENCE_MS * NS_PER_MS < age_ns) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(server->answered); i++) {
        if (server->answered[i] == challenge) return false;
    }
    uint64_t *oldest = &server->answered[server->answered_count++ % COUNT_OF(server->answered)];
    server->forgotten = MAX(server->forgotten, *oldest);
    *oldest = challenge;
    return true;
}

handshake_code handshake_judge(handshake_server *server, slice bytes, handshake_request *request, uint64_t now_ns) {
    copy_in(request, sizeof *request, bytes);
    const preamble *head = &request->head;
    if (bytes.size < sizeof *request || head->magic != RDMA_MAGIC || head->version != RDMA_VERSION) {
        return HANDSHAKE_REFUSED;
    }
    if (head->code == HANDSHAKE_ASK) {
        server->newest = MAX(server->newest + 1, now_ns - server->opened_ns);
        return HANDSHAKE_CHALLENGE;
    }
    uint8_t proof[PROOF_BYTES];
    prove_request(proof, server->config.key, request, server->salt);
    if (head->code != HANDSHAKE_ANSWER || sodium_memcmp(proof, request->proof, sizeof proof) != 0) {
        return HANDSHAKE_REFUSED;
    }
    return spend_challenge(server, request->challenge, now_ns - server->opened_ns) ? HANDSHAKE_ADMITTED
                                                                                   : HANDSHAKE_STALE;
}

handshake_reply handshake_make_reply(const handshake_server *server, handshake_code code,
                                     const handshake_request *request, uint64_t inbox_address, uint32_t inbox_key) {
    handshake_reply reply = {
        .head = preamble_for(code, server->config.key),
        .challenge = server->newest,
        .message_limit = server->config.message_limit,
        .inbox_address = inbox_address,
        .inbox_key = inbox_key,
    };
    memcpy(reply.salt, server->salt, sizeof reply.salt);
    prove_reply(reply.proof, server->config.key, &reply, request);
    return reply;
}
