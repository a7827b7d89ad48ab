/* Addresses, and peers of our own on bare ZeroMQ sockets that break the rules of tcp://. */
#include "transport/address.h"
#include "transport/tcp/tcp.h"
#include "unit/link_pair.h"

#include <netinet/in.h>
#include <unistd.h>

#define LOOPBACK "tcp://127.0.0.1"

static char zeros[2 * FRAME_BODY_BYTES];

TEST(an_address_is_checked_and_told_from_loopback) {
    static const struct {
        const char *endpoint, *complaint;
        bool is_exposed;
    } cases[] = {
        {"tcp://127.0.0.1:1"},
        {"TCP://LocalHost:65535/"},
        {"tcp://127.8.9.10:7000"},
        {"tcp://[::1]:7000"},
        {"tcp://*:7000", NULL, true},
        {"tcp://0.0.0.0:7000", NULL, true},
        {"tcp://[::]:7000", NULL, true},
        {"tcp://[fe80::1%eth0]:7000", NULL, true},
        {"tcp://127.0.0.1.example:7000", NULL, true},
        {"tcp://localhost.example:7000", NULL, true},
        {"tcp://host", "no port"},
        {"tcp://[::1]", "no port"},
        {"tcp://host:", "1 to 65535"},
        {"tcp://host:0", "1 to 65535"},
        {"tcp://host:65536", "1 to 65535"},
        {"tcp://host:100000", "1 to 65535"},
        {"tcp://host:80/path", "1 to 65535"},
        {"tcp://:7000", "host"},
        {"tcp://[]:7000", "host"},
        {"tcp://::1:7000", "brackets"},
        {"host:7000", "tcp://HOST:PORT"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        test_context("%s", cases[i].endpoint);
        error err;
        CHECK_EQ(endpoint_check(cases[i].endpoint, &err), !cases[i].complaint);
        if (cases[i].complaint) CHECK_CONTAINS(err.message, cases[i].complaint);
        if (cases[i].complaint) continue;
        CHECK_EQ(address_is_loopback(cases[i].endpoint + strlen("tcp://")), !cases[i].is_exposed);
    }
}

static void check_prefix_works(const char *prefix) {
    link_pair p;
    pair_open(&p, prefix, &our_key);
    check_round_trip(p.client, p.daemon, prefix);
    pair_close(&p);
}

TEST(a_host_may_be_a_name_or_an_ipv6_address) {
    check_prefix_works("tcp://localhost");
    struct sockaddr_in6 loopback = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    bool has_ipv6 = bind(fd, (struct sockaddr *)&loopback, sizeof loopback) == 0;
    close(fd);
    if (!has_ipv6) test_skip("IPv6 is off");
    check_prefix_works("tcp://[::1]");
}

static void send_frame(const sockets *s, uint8_t type, const void *body, size_t size, int flags) {
    static char bytes[1 + sizeof zeros];
    bytes[0] = (char)type;
    memcpy(bytes + 1, body, size);
    CHECK_EQ(zmq_send(s->data, bytes, 1 + size, flags), 1 + size);
}

static const char *expect_frame(const sockets *s, frame_type type) {
    static char bytes[256];
    int size = zmq_recv(s->data, bytes, sizeof bytes - 1, 0);
    CHECK(size > 0 && size < (int)sizeof bytes && bytes[0] == (char)type);
    bytes[size] = 0;
    return bytes + 1;
}

static void knock(const sockets *s, const link_pair *p, char version) {
    CHECK_EQ(zmq_connect(s->data, p->endpoint), 0);
    send_frame(s, FRAME_OPEN, &version, 1, 0);
}

/* Returns the daemon's end. */
static channel *open_by_hand(sockets *s, const link_pair *p) {
    error err;
    CHECK_OK(sockets_open(s, ZMQ_DEALER, p->key, &err), err);
    knock(s, p, TCP_VERSION);
    CHECK(listener_wait(p->listener));
    channel *daemon = listener_accept(p->listener, -1, &err);
    CHECK_OK(daemon, err);
    expect_frame(s, FRAME_WELCOME);
    send_frame(s, FRAME_READY, "", 0, 0);
    return daemon;
}

TEST(a_bad_frame_ends_that_connection_only) {
    static const struct {
        uint8_t type;
        int size, count, flags;
        const char *words;
    } cases[] = {
        {99, 8, 1, 0, "malformed"},
        {FRAME_OPEN, 1, 1, 0, "malformed"},
        {FRAME_LAST, 8, 3, ZMQ_SNDMORE, "malformed"},
        {FRAME_MORE, FRAME_BODY_BYTES, MESSAGE_LIMIT / FRAME_BODY_BYTES, 0, "longer than the limit"},
        {FRAME_LAST, sizeof zeros, 1, 0, "closed"}, /* ZeroMQ hangs up by itself */
    };
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        test_context("case %zu", i);
        link_pair p;
        pair_open(&p, LOOPBACK, i % 2 ? &our_key : NULL);
        sockets rogue = {0};
        channel *daemon = open_by_hand(&rogue, &p);
        for (int n = 0; n < cases[i / 2].count; n++) {
            send_frame(&rogue, cases[i / 2].type, zeros, (size_t)cases[i / 2].size, cases[i / 2].flags);
        }
        send_frame(&rogue, FRAME_LAST, "x", 1, 0);
        slice message;
        error err;
        CHECK(!channel_receive(daemon, &message, patiently(), &err));
        CHECK_CONTAINS(err.message, cases[i / 2].words);
        if (cases[i / 2].size <= FRAME_BODY_BYTES) {
            CHECK_CONTAINS(expect_frame(&rogue, FRAME_CLOSE), cases[i / 2].words);
        }
        check_round_trip(p.client, p.daemon, "unharmed");
        sockets_close(&rogue);
        channel_close(daemon);
        pair_close(&p);
    }
}

TEST(replies_that_are_not_read_do_not_pile_up) {
    link_pair p;
    pair_open(&p, LOOPBACK, NULL);
    error err;
    int sent = 0;
    while (sent < 1000 && channel_send(p.daemon, &(slice){zeros, FRAME_BODY_BYTES}, 1, &err)) {
        usleep(200); /* for the I/O threads to pass on all that they will */
        sent++;
    }
    CHECK_LE(sent, 900); /* the kernel's buffers hold some, and ZeroMQ by default 1,000 at each end */
    CHECK_CONTAINS(err.message, "not reading");
    pair_close(&p);
}

TEST(another_version_is_refused_with_both_named) {
    link_pair p;
    pair_listen(&p, LOOPBACK, NULL);
    sockets future = {0};
    error err;
    CHECK_OK(sockets_open(&future, ZMQ_DEALER, NULL, &err), err);
    knock(&future, &p, 77);
    CHECK_CONTAINS(expect_frame(&future, FRAME_CLOSE), "tcp version 1, and the client version 77");
    sockets_close(&future);
    pair_close(&p);
}

TEST(knowing_the_daemons_public_key_is_not_enough) {
    link_pair p;
    pair_listen(&p, LOOPBACK, &our_key);
    sockets stranger = {0};
    error err;
    CHECK_OK(sockets_open(&stranger, ZMQ_DEALER, &other_key, &err), err);
    curve_pair daemon = curve_pair_for(&our_key, KEY_FOR_TCP_DAEMON);
    CHECK_EQ(zmq_setsockopt(stranger.data, ZMQ_CURVE_SERVERKEY, daemon.public, CURVE_KEY_BYTES), 0);
    knock(&stranger, &p, 77); /* which the daemon would answer, if it came through */
    zmq_pollitem_t items[] = {{stranger.data, 0, ZMQ_POLLIN}, {stranger.events, 0, ZMQ_POLLIN}};
    CHECK_EQ(zmq_poll(items, COUNT_OF(items), 60000), 1);
    CHECK(!items[0].revents);
    sockets_close(&stranger);
    pair_close(&p);
}

/* A ROUTER of our own stands where the daemon was. */
TEST(a_client_checks_what_the_daemon_sends) {
    static const struct {
        uint64_t limit;
        uint8_t type;
        const char *words;
    } cases[] = {{0, 0, "outside the range"},
                 {UINT64_MAX, 0, "outside the range"},
                 {100, FRAME_LAST, "longer than the limit"},
                 {1000, FRAME_WELCOME, "malformed"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        link_pair p;
        pair_listen(&p, LOOPBACK, NULL);
        listener_close(p.listener);
        p.listener = NULL;
        sockets fake = {0};
        error err;
        char route[256];
        CHECK_OK(sockets_open(&fake, ZMQ_ROUTER, NULL, &err), err);
        CHECK_EQ(zmq_bind(fake.data, p.endpoint), 0);
        CHECK_EQ(pthread_create(&p.thread, NULL, pair_connect_client, &p), 0);
        size_t route_size = (size_t)zmq_recv(fake.data, route, sizeof route, 0);
        expect_frame(&fake, FRAME_OPEN);
        zmq_send(fake.data, route, route_size, ZMQ_SNDMORE);
        send_frame(&fake, FRAME_WELCOME, &cases[i].limit, sizeof cases[i].limit, 0);
        pthread_join(p.thread, NULL);
        CHECK_EQ(!p.client, !cases[i].type);
        if (p.client) {
            zmq_send(fake.data, route, route_size, ZMQ_SNDMORE);
            send_frame(&fake, cases[i].type, zeros, 101, 0);
            check_ends_with(p.client, cases[i].words);
        } else {
            CHECK_CONTAINS(p.client_err.message, cases[i].words);
        }
        sockets_close(&fake);
        pair_close(&p);
    }
}
