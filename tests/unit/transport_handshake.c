/* The challenge and response of rdma://, which needs no device. */
#include "transport/rdma/handshake.h"
#include "unit/link_pair.h"

#define BYTES(value) ((slice){(const char *)&(value), sizeof(value)})

static handshake_server new_server(const shared_key *key) {
    handshake_server server;
    handshake_server_init(&server, &(listener_config){MESSAGE_LIMIT, key}, 0);
    return server;
}

static handshake_code judge(handshake_server *server, handshake_request request, uint64_t now_ns) {
    return handshake_judge(server, BYTES(request), &(handshake_request){0}, now_ns);
}

static handshake_reply reply_to(handshake_server *server, handshake_request request, uint64_t now_ns) {
    return handshake_make_reply(server, judge(server, request, now_ns), &request, 0, 0);
}

/* As a client would that pays no heed to the daemon's proof. */
static handshake_request answer_with(handshake_server *server, const shared_key *key, uint64_t now_ns) {
    handshake_reply challenge = reply_to(server, handshake_ask(key), now_ns);
    return handshake_answer(key, &challenge, 4096, 7);
}

static bool believes(handshake_reply reply, handshake_request sent, const shared_key *key, error *err) {
    return handshake_read_reply(&(handshake_reply){0}, BYTES(reply), &sent, key, &(bool){0}, err);
}

TEST(only_the_key_is_admitted) {
    handshake_server server = new_server(&our_key);
    CHECK_EQ(judge(&server, answer_with(&server, NULL, 1), 2), HANDSHAKE_REFUSED);
    CHECK_EQ(judge(&server, answer_with(&server, &other_key, 3), 4), HANDSHAKE_REFUSED);
    CHECK_EQ(judge(&server, answer_with(&server, &our_key, 5), 6), HANDSHAKE_ADMITTED);
}

TEST(an_answer_serves_once_and_at_one_daemon) {
    handshake_server server = new_server(&our_key), restarted = new_server(&our_key);
    handshake_request first = answer_with(&server, &our_key, 1);
    CHECK_EQ(answer_with(&restarted, &our_key, 1).challenge, first.challenge);
    CHECK_EQ(judge(&restarted, first, 2), HANDSHAKE_REFUSED);
    CHECK_EQ(judge(&server, first, 2), HANDSHAKE_ADMITTED);
    for (int i = 0; i < 3 * MOST_WAITING_CLIENTS; i++) {
        CHECK_EQ(judge(&server, first, 2), HANDSHAKE_STALE);
        CHECK_EQ(judge(&server, answer_with(&server, &our_key, 2), 2), HANDSHAKE_ADMITTED);
    }
}

TEST(a_challenge_outlasts_a_crowd_of_strangers_but_not_its_time) {
    handshake_server server = new_server(&our_key);
    uint64_t end_ns = 1 + PEER_SILENCE_MS * NS_PER_MS;
    handshake_request prompt = answer_with(&server, &our_key, 1), late = answer_with(&server, &our_key, 1);
    for (int i = 0; i < 3 * MOST_WAITING_CLIENTS; i++) {
        CHECK_EQ(judge(&server, answer_with(&server, &other_key, 2), 2), HANDSHAKE_REFUSED);
    }
    CHECK_EQ(judge(&server, prompt, end_ns), HANDSHAKE_ADMITTED);
    error err;
    CHECK(!believes(reply_to(&server, late, end_ns + 2), late, &our_key, &err));
    CHECK_CONTAINS(err.message, "not answered in time");
}

TEST(no_bit_of_an_answer_may_change_and_no_byte_be_missing) {
    handshake_server server = new_server(&our_key);
    handshake_request sound = answer_with(&server, &our_key, 1);
    for (size_t bit = 0; bit < 8 * sizeof sound; bit++) {
        test_context("bit %zu", bit);
        handshake_request changed = sound;
        ((uint8_t *)&changed)[bit / 8] ^= 1 << bit % 8;
        CHECK_EQ(judge(&server, changed, 2), HANDSHAKE_REFUSED);
        CHECK_EQ(handshake_judge(&server, (slice){(const char *)&sound, bit / 8}, &changed, 2), HANDSHAKE_REFUSED);
    }
    CHECK_EQ(judge(&server, sound, 2), HANDSHAKE_ADMITTED);
}

TEST(a_client_believes_only_a_whole_reply_to_its_own_request) {
    handshake_server server = new_server(&our_key);
    handshake_request requests[] = {handshake_ask(&our_key), answer_with(&server, &our_key, 1)};
    handshake_request others[] = {handshake_ask(&our_key), answer_with(&server, &our_key, 1)};
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        error err;
        handshake_reply sound = reply_to(&server, requests[i], 2);
        CHECK_OK(believes(sound, requests[i], &our_key, &err), err);
        CHECK(!believes(sound, others[i], &our_key, &err));
        for (size_t bit = 0; bit < 8 * sizeof sound; bit++) {
            test_context("bit %zu", bit);
            handshake_reply changed = sound;
            ((uint8_t *)&changed)[bit / 8] ^= 1 << bit % 8;
            CHECK(!believes(changed, requests[i], &our_key, &err));
            CHECK(!handshake_read_reply(&changed, (slice){(const char *)&sound, bit / 8}, &requests[i], &our_key,
                                        &(bool){0}, &err));
        }
    }
}

TEST(another_version_and_an_absurd_limit_are_named) {
    handshake_server server = new_server(NULL);
    handshake_request ask = handshake_ask(NULL), future = ask;
    future.head.version = 77;
    CHECK_EQ(judge(&server, future, 1), HANDSHAKE_REFUSED);
    handshake_reply reply = reply_to(&server, ask, 1);
    reply.head.version = 77;
    error err;
    CHECK(!believes(reply, ask, NULL, &err));
    CHECK_CONTAINS(err.message, "rdma version 77, and this program version 1");
    for (int i = 0; i < 2; i++) {
        server.config.message_limit = i ? UINT64_MAX : 0;
        CHECK(!believes(reply_to(&server, ask, 1), ask, NULL, &err));
        CHECK_CONTAINS(err.message, "outside the range");
    }
}
