/* Ctrl-Z, for longer than the daemon waits for a silent host and than the client waits for a silent daemon. */
#include "unit/link_pair.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* A reply is far more than the kernel's buffers take, so that TCP's window closes. */
enum { REPLY_BYTES = 16 << 20, STOP_SECONDS = 15, TIMEOUT_SECONDS = 10 };

typedef struct {
    link_pair pair;
    pid_t pid;
    int go[2];
} suspended_client;

static char reply[REPLY_BYTES];

/* In the child, which learns the endpoint through the pipe. */
static bool ask_and_await_reply(suspended_client *c) {
    link_pair *p = &c->pair;
    error err = {"it could not connect"};
    slice message;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (read(c->go[0], p->endpoint, sizeof p->endpoint) > 0) pair_connect_client(p);
    uint64_t deadline_ns = clock_now_ns() + TIMEOUT_SECONDS * NS_PER_SECOND;
    if (p->client && channel_send(p->client, &(slice){"ask", 3}, 1, &err) &&
        channel_receive(p->client, &message, deadline_ns, &err)) {
        return message.size == sizeof reply && memcmp(message.data, reply, sizeof reply) == 0;
    }
    log_line("the client of %s: %s", p->endpoint, err.message);
    return false;
}

static void fork_client(suspended_client *c, const shared_key *key) {
    c->pair.key = key;
    CHECK_EQ(pipe(c->go), 0);
    c->pid = fork();
    CHECK(c->pid >= 0);
    if (!c->pid) _exit(!ask_and_await_reply(c));
}

static void stop_after_its_request(suspended_client *c, const char *prefix) {
    link_pair *p = &c->pair;
    error err;
    pair_listen(p, prefix, p->key);
    p->config.message_limit = REPLY_BYTES;
    pair_listen_again(p);
    CHECK_EQ(write(c->go[1], p->endpoint, sizeof p->endpoint), sizeof p->endpoint);
    CHECK(listener_wait(p->listener));
    p->daemon = listener_accept(p->listener, -1, &err);
    CHECK_OK(p->daemon, err);
    CHECK_OK(channel_receive(p->daemon, &(slice){0}, patiently(), &err), err);
    usleep(4 * LONGER_THAN_A_SPIN_US);
    kill(c->pid, SIGSTOP);
    CHECK_EQ(waitpid(c->pid, NULL, WUNTRACED), c->pid);
}

static void send_reply(suspended_client *c) {
    error err;
    CHECK_OK(channel_send(c->pair.daemon, &(slice){reply, sizeof reply}, 1, &err), err);
}

TEST(a_client_suspended_for_15_s_gets_its_reply_whether_in_flight_or_still_to_come) {
    static const struct {
        const char *prefix;
        const shared_key *key;
        bool is_in_flight;
    } cases[] = {{"tcp://127.0.0.1", NULL, true}, {"tcp://127.0.0.1", &our_key, true}, {"shm:", NULL, false}};
    suspended_client clients[COUNT_OF(cases)] = {0};
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof reply; i += 61) reply[i] = (char)random_next(&seed);

    for (size_t i = 0; i < COUNT_OF(cases); i++) fork_client(&clients[i], cases[i].key); /* before any thread starts */
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        stop_after_its_request(&clients[i], cases[i].prefix);
        if (cases[i].is_in_flight) send_reply(&clients[i]);
    }
    sleep(STOP_SECONDS);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        test_context("case %zu", i);
        suspended_client *c = &clients[i];
        kill(c->pid, SIGCONT);
        if (!cases[i].is_in_flight) {
            usleep(4 * LONGER_THAN_A_SPIN_US);
            send_reply(c);
        }
        int status = -1;
        CHECK_EQ(waitpid(c->pid, &status, 0), c->pid);
        CHECK_EQ(status, 0);
        close(c->go[0]);
        close(c->go[1]);
        pair_close(&c->pair);
    }
}
