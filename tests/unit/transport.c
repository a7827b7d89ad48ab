/* What transport.h promises of every transport. test_prefix says which. With TEST_KEY set, both ends have a key. */
#include "unit/link_pair.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static const shared_key *key(void) {
    return getenv("TEST_KEY") ? &our_key : NULL;
}

/* Before any thread is started, since it forks. */
TEST(a_killed_client_ends_its_channel) {
    const char *prefix = test_prefix();
    int go[2];
    link_pair p;
    CHECK_EQ(pipe(go), 0);
    pid_t child = fork();
    if (!child) {
        error err;
        close(go[1]);
        p.key = key();
        if (read(go[0], p.endpoint, sizeof p.endpoint) > 0) pair_connect_client(&p);
        if (p.client) channel_send(p.client, &(slice){"here", 4}, 1, &err);
        _exit(p.client && read(go[0], p.endpoint, 1));
    }
    slice message;
    error err;
    pair_listen(&p, prefix, key());
    CHECK_EQ(write(go[1], p.endpoint, sizeof p.endpoint), sizeof p.endpoint);
    CHECK(listener_wait(p.listener));
    p.daemon = listener_accept(p.listener, p.experts_fd, &err);
    CHECK_OK(p.daemon, err);
    CHECK_OK(channel_receive(p.daemon, &message, patiently(), &err), err);
    kill(child, SIGKILL);
    check_ends_with(p.daemon, "closed");
    waitpid(child, NULL, 0);
    close(go[0]);
    close(go[1]);
    pair_close(&p);
}

/* The first sizes lie around the limit and around a frame of tcp://. */
static slice numbered_message(uint64_t number, const char *bytes) {
    static const size_t edges[] = {0, MESSAGE_LIMIT, MESSAGE_LIMIT, 0, 65535, 65536, 65537, 131072, MESSAGE_LIMIT - 1};
    uint64_t state = number, size = random_next(&state) % (number % 20 ? 8192 : MESSAGE_LIMIT);
    if (number % 200 == 150) size = 1;
    return (slice){bytes + number, number < COUNT_OF(edges) ? edges[number] : size};
}

TEST(messages_arrive_whole_and_in_order_whether_the_peer_spins_or_sleeps) {
    enum { COUNT = 400 };
    static char bytes[MESSAGE_LIMIT + COUNT];
    for (uint64_t i = 0, state = 1; i < sizeof bytes; i++) bytes[i] = (char)random_next(&state);
    link_pair p;
    pair_open(&p, test_prefix(), key());
    CHECK_EQ(pthread_create(&p.thread, NULL, echo_until_closed, p.daemon), 0);
    error err;
    for (uint64_t sent = 0, received = 0; received < COUNT; received++) {
        test_context("message %" PRIu64, received);
        if (received % 200 == 100) usleep(LONGER_THAN_A_SPIN_US);
        for (; sent < MIN(received + CHANNEL_DEPTH, COUNT); sent++) {
            slice whole = numbered_message(sent, bytes);
            size_t cut = whole.size / 3;
            slice parts[] = {{whole.data, cut}, {0}, {whole.data + cut, whole.size - cut}};
            CHECK_OK(channel_send(p.client, parts, COUNT_OF(parts), &err), err);
        }
        slice message, expected = numbered_message(received, bytes);
        CHECK_OK(channel_receive(p.client, &message, patiently(), &err), err);
        CHECK_EQ(message.size, expected.size);
        CHECK_BYTES_EQ(message.data, expected.data, expected.size);
        CHECK_EQ((uintptr_t)message.data & 7, 0);
    }
    channel_interrupt(p.daemon);
    pthread_join(p.thread, NULL);
    pair_close(&p);
}

/* Longer than one transfer of Soft-RoCE, which is 8 MiB. */
TEST(a_long_reply_is_sent_before_the_client_reads) {
    link_pair p;
    pair_listen(&p, test_prefix(), key());
    p.config.message_limit = 9 * MIB;
    pair_listen_again(&p);
    pair_connect(&p);
    error err;
    uint64_t *words = alloc_array(1, p.config.message_limit, &err);
    for (uint64_t i = 0; i < p.config.message_limit / sizeof *words; i++) words[i] = i;
    check_round_trip(p.client, p.daemon, "first");
    slice message = {(const char *)words, p.config.message_limit};
    CHECK_OK(channel_send(p.daemon, &message, 1, &err), err);
    CHECK_OK(channel_receive(p.client, &message, patiently(), &err), err);
    CHECK_EQ(message.size, p.config.message_limit);
    CHECK_BYTES_EQ(message.data, words, p.config.message_limit);
    free(words);
    pair_close(&p);
}

TEST(too_long_a_message_is_refused_and_none_of_it_sent) {
    static const char bytes[MESSAGE_LIMIT];
    link_pair p;
    pair_open(&p, test_prefix(), key());
    for (int i = 0; i < 2; i++) {
        error err;
        CHECK(!channel_send(i ? p.client : p.daemon, (slice[]){{bytes, MESSAGE_LIMIT}, {bytes, 1}}, 2, &err));
        CHECK_CONTAINS(err.message, "longer than the limit of 192");
    }
    check_round_trip(p.client, p.daemon, "short");
    pair_close(&p);
}

/* Either the sender is stopped, or the daemon ends the connection. */
TEST(a_flood_does_not_queue_up_or_touch_another_client) {
    link_pair p;
    pair_open(&p, test_prefix(), key());
    channel *client = p.client, *daemon = p.daemon;
    pair_connect(&p);
    error err;
    int sent = 0;
    while (sent < 2 * CHANNEL_DEPTH + 2 && channel_send(client, &(slice){"x", 1}, 1, &err)) sent++;
    CHECK_GT(sent, CHANNEL_DEPTH);
    if (sent == CHANNEL_DEPTH + 1) {
        CHECK_CONTAINS(err.message, "not reading");
    } else {
        check_ends_with(client, "requests arrived at once");
    }
    check_round_trip(p.client, p.daemon, "unharmed");
    channel_close(client);
    channel_close(daemon);
    pair_close(&p);
}

TEST(silence_ends_at_the_deadline) {
    link_pair p;
    pair_open(&p, test_prefix(), key());
    for (int i = 0; i < 2; i++) {
        slice message;
        error err;
        uint64_t deadline_ns = clock_now_ns() + 100 * NS_PER_MS;
        CHECK(!channel_receive(i ? p.client : p.daemon, &message, deadline_ns, &err));
        CHECK_CONTAINS(err.message, "no answer in time");
        CHECK_LE(deadline_ns, clock_now_ns());
    }
    pair_close(&p);
}

TEST(a_daemon_that_accepts_nobody_is_silent_not_absent) {
    link_pair p;
    pair_listen(&p, test_prefix(), key());
    CHECK(!channel_connect(p.endpoint, key(), clock_now_ns() + 200 * NS_PER_MS, &p.is_absent, &p.client_err));
    CHECK_CONTAINS(p.client_err.message, "no answer in time");
    CHECK(!p.is_absent);
    pair_close(&p);
}

static void *interrupt_later(void *link) {
    usleep(LONGER_THAN_A_SPIN_US);
    channel_interrupt(link);
    return NULL;
}

TEST(an_interrupt_ends_the_running_receive_and_all_later_ones) {
    for (int i = 0; i < 2; i++) {
        link_pair p;
        pair_open(&p, test_prefix(), key());
        channel *waiting = i ? p.client : p.daemon;
        CHECK_EQ(pthread_create(&p.thread, NULL, interrupt_later, waiting), 0);
        check_ends_with(waiting, "closed");
        check_ends_with(waiting, "closed");
        pthread_join(p.thread, NULL);
        pair_close(&p);
    }
}

TEST(a_closing_daemons_last_message_still_arrives) {
    link_pair p;
    pair_listen(&p, test_prefix(), key());
    pair_begin_connect(&p);
    slice message = slice_of("last words");
    error err;
    channel *daemon = listener_accept(p.listener, p.experts_fd, &err);
    CHECK_OK(daemon && channel_send(daemon, &message, 1, &err), err);
    channel_close(daemon);
    pthread_join(p.thread, NULL);
    CHECK_OK(p.client, p.client_err);
    CHECK_OK(channel_receive(p.client, &message, patiently(), &err), err);
    CHECK(slice_is(message, "last words"));
    check_ends_with(p.client, "closed");
    pair_close(&p);
}

TEST(a_channel_never_reaches_the_next_daemon_there) {
    link_pair p;
    pair_open(&p, test_prefix(), key());
    channel *old = p.client;
    channel_close(p.daemon);
    pair_listen_again(&p);
    error err;
    channel_send(old, &(slice){"stale", 5}, 1, &err);
    pair_connect(&p);
    check_round_trip(p.client, p.daemon, "fresh");
    check_ends_with(old, "closed");
    channel_close(old);
    pair_close(&p);
}

static int count_descriptors(void) {
    struct dirent **names;
    int count = scandir("/proc/self/fd", &names, NULL, NULL);
    CHECK_GT(count, 0);
    for (int i = 0; i < count; i++) free(names[i]);
    free(names);
    return count;
}

TEST(clients_come_and_go_and_leave_nothing_open) {
    int before = 0;
    for (int round = 0; round < 2; round++) { /* a library may keep what it opened in the first */
        before = count_descriptors();
        link_pair p;
        pair_listen(&p, test_prefix(), key());
        for (int i = 0; i < 3; i++) {
            pair_connect(&p);
            check_round_trip(p.client, p.daemon, "hello");
            channel_close(p.client);
            check_ends_with(p.daemon, "closed");
            channel_close(p.daemon);
        }
        p.client = p.daemon = NULL;
        pair_close(&p);
    }
    CHECK_EQ(count_descriptors(), before);
}

TEST(a_client_that_was_never_accepted_finds_the_endpoint_absent) {
    link_pair p;
    pair_listen(&p, test_prefix(), key());
    pair_begin_connect(&p);
    listener_stop(p.listener);
    pthread_join(p.thread, NULL);
    CHECK(!p.client && p.is_absent);
    CHECK(!listener_wait(p.listener));
    pair_connect_client(&p);
    CHECK(!p.client && p.is_absent);
    pair_close(&p);

    pair_connect_client(&p);
    CHECK(!p.client && p.is_absent);
    CHECK_CONTAINS(p.client_err.message, "nothing listens there");
}

TEST(an_endpoint_in_use_is_left_alone) {
    link_pair p;
    pair_open(&p, test_prefix(), key());
    error err;
    CHECK(!listener_open(p.endpoint, &p.config, &err));
    CHECK_CONTAINS(err.message, "another daemon");
    check_round_trip(p.client, p.daemon, "still here");
    pair_close(&p);
}

static void *wait_for_client(void *l) {
    return listener_wait(l) ? l : NULL;
}

TEST(a_client_whose_key_differs_is_told_how_and_never_seen) {
    if (endpoint_is_local(test_prefix())) test_skip("shm: has no keys");
    static const struct {
        const shared_key *daemon, *client;
        const char *words;
    } cases[] = {
        {&our_key, NULL, "needs a key"}, {&our_key, &other_key, "another key"}, {NULL, &our_key, "has no key"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        link_pair p;
        void *was_seen;
        pair_listen(&p, test_prefix(), cases[i].daemon);
        CHECK_EQ(pthread_create(&p.thread, NULL, wait_for_client, p.listener), 0);
        p.key = cases[i].client;
        pair_connect_client(&p);
        listener_stop(p.listener);
        pthread_join(p.thread, &was_seen);
        CHECK(!p.client && !p.is_absent && !was_seen);
        CHECK_CONTAINS(p.client_err.message, cases[i].words);
        pair_close(&p);
    }
}
