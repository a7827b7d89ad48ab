/* Daemons and clients that start, stop and die. */
#include "unit/daemon_rig.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_CONNECTIONS = 128 };

static void await_connection_count(remote *r, uint32_t count) {
    for (uint64_t start_ns = clock_now_ns(); status_of(r).connection_count != count;) wait_a_moment(start_ns);
}

TEST(a_killed_client_frees_its_connection_in_a_full_daemon) {
    daemon_rig rig = rig_start(1);
    remote_config config = {.catalog = rig.toy.catalog, .endpoint = rig.endpoint, .timeout_ns = PATIENCE_NS};
    error err;
    remote *clients[MOST_CONNECTIONS - 1] = {rig_join(&rig, PATIENCE_NS)};
    await_connection_count(clients[0], 1); /* the rig's own has left */
    pid_t victim = fork();
    CHECK(victim >= 0);
    if (!victim) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        remote *r = remote_open(&config, &err);
        if (r && remote_join(r, &err)) pause();
        _exit(1);
    }
    for (size_t i = 1; i < COUNT_OF(clients); i++) clients[i] = rig_join(&rig, PATIENCE_NS);
    await_connection_count(clients[0], MOST_CONNECTIONS);

    remote *late = remote_open(&config, &err);
    CHECK(late && !remote_join(late, &err));
    CHECK_CONTAINS(err.message, "limit of 128 connections");
    remote_close(late);

    kill(victim, SIGKILL);
    waitpid(victim, NULL, 0);
    await_connection_count(clients[0], MOST_CONNECTIONS - 1);
    late = rig_join(&rig, PATIENCE_NS);
    CHECK_OK(fetches_the_files_bytes(late, &rig.toy, 1, 0, &err), err);
    remote_close(late);
    for (size_t i = 0; i < COUNT_OF(clients); i++) remote_close(clients[i]);
    rig_stop(&rig);
}

static void check_fetch_fails(remote *r, const daemon_rig *rig, const char *cause) {
    error err;
    CHECK(!fetches_the_files_bytes(r, &rig->toy, 1, 0, &err));
    CHECK_CONTAINS(err.message, rig->endpoint);
    CHECK_CONTAINS(err.message, cause);
}

static void check_open_fails(const daemon_rig *rig, const char *cause) {
    error err;
    CHECK(!remote_open(&(remote_config){.endpoint = rig->endpoint, .timeout_ns = 100 * NS_PER_MS}, &err));
    CHECK_CONTAINS(err.message, rig->endpoint);
    CHECK_CONTAINS(err.message, cause);
}

TEST(a_killed_daemon_is_named_and_another_can_take_its_socket) {
    daemon_rig rig = rig_start(1);
    remote *r = rig_join(&rig, PATIENCE_NS);
    rig_kill(&rig);
    check_fetch_fails(r, &rig, "the connection was closed");
    check_open_fails(&rig, "nothing listens there");
    remote_close(r);

    rig_restart(&rig, 1);
    r = rig_join(&rig, PATIENCE_NS);
    error err;
    CHECK_OK(fetches_the_files_bytes(r, &rig.toy, 1, 0, &err), err);
    remote_close(r);
    rig_stop(&rig);
}

TEST(a_stopped_daemon_is_named_and_its_late_reply_is_never_used) {
    daemon_rig rig = rig_start(1);
    remote *patient = rig_join(&rig, PATIENCE_NS), *hasty = rig_join(&rig, 2 * NS_PER_SECOND);
    kill(rig.pid, SIGSTOP);
    CHECK_EQ(waitpid(rig.pid, NULL, WUNTRACED), rig.pid);
    check_fetch_fails(hasty, &rig, "no answer in time");
    check_open_fails(&rig, "no answer in time");

    kill(rig.pid, SIGCONT);
    for (uint64_t start_ns = clock_now_ns(); !status_of(patient).fetch_count;) wait_a_moment(start_ns);
    check_fetch_fails(hasty, &rig, "no answer in time");
    remote_close(hasty);
    remote_close(patient);
    rig_stop(&rig);
}

/* ---- The daemon that a client starts. It is this program's child. */

typedef struct {
    const toy_experts *toy;
    remote *link;
    bool ok;
    error err;
} starter;

static void *start_and_fetch(void *argument) {
    starter *s = argument;
    remote_config config = {
        .catalog = s->toy->catalog, .may_start = true, .thread_count = 1, .timeout_ns = PATIENCE_NS};
    s->link = remote_open(&config, &s->err);
    s->ok = s->link && remote_join(s->link, &s->err) && fetches_the_files_bytes(s->link, s->toy, 2, 1, &s->err);
    return NULL;
}

static toy_experts toy_with_private_sockets(void) {
    setenv("XDG_RUNTIME_DIR", test_temporary_path(""), 1);
    return toy_experts_create(1);
}

/* A zombie counts as left, and this does not wait for one: the client must. */
static void await_no_daemon(void) {
    for (uint64_t start_ns = clock_now_ns(); waitid(P_ALL, 0, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) == 0;) {
        wait_a_moment(start_ns);
    }
    CHECK_EQ(errno, ECHILD);
}

TEST(clients_that_start_together_share_one_daemon_which_ends_with_the_last) {
    toy_experts toy = toy_with_private_sockets(), toys[3] = {toy, toy, toy};
    error err;
    for (size_t i = 0; i < COUNT_OF(toys); i++) { /* each with a descriptor of its own, as a process has */
        toys[i].file = gguf_open(toy.path, &err);
        CHECK_OK(toys[i].file, err);
        toys[i].catalog = catalog_create(toys[i].file, &err);
        CHECK_OK(toys[i].catalog, err);
    }
    starter starters[COUNT_OF(toys)];
    pthread_t threads[COUNT_OF(toys)];
    for (size_t i = 0; i < COUNT_OF(toys); i++) {
        starters[i] = (starter){.toy = &toys[i]};
        CHECK_EQ(pthread_create(&threads[i], NULL, start_and_fetch, &starters[i]), 0);
    }
    for (size_t i = 0; i < COUNT_OF(toys); i++) pthread_join(threads[i], NULL);
    for (size_t i = 0; i < COUNT_OF(toys); i++) CHECK_OK(starters[i].ok, starters[i].err);

    remote *last = starters[COUNT_OF(toys) - 1].link;
    for (size_t i = 0; i < COUNT_OF(toys); i++) {
        await_connection_count(last, COUNT_OF(toys) - i);
        remote_close(starters[i].link);
        catalog_destroy(toys[i].catalog);
        gguf_close(toys[i].file);
    }
    toy_experts_destroy(&toy);
    await_no_daemon();
}

/* The pause grows until the daemon has left in it, and then hovers around that length. */
TEST(a_client_that_comes_as_the_daemon_leaves_is_served) {
    toy_experts toy = toy_with_private_sockets();
    useconds_t pause_us = 20000;
    uint64_t left_count = 0, start_ns = clock_now_ns();
    while (left_count < 8) {
        starter s = {.toy = &toy};
        start_and_fetch(&s);
        CHECK_OK(s.ok, s.err);
        bool is_new = status_of(s.link).fetch_count == 1;
        remote_close(s.link);
        left_count += is_new;
        pause_us = is_new ? pause_us - 2000 : pause_us + 2000;
        usleep(pause_us);
        wait_a_moment(start_ns);
    }
    await_no_daemon();
    toy_experts_destroy(&toy);
}

TEST(a_daemon_that_cannot_start_gives_the_client_its_reason) {
    toy_experts toy = toy_with_private_sockets();
    buffer endpoint = {0};
    starter s = {.toy = &toy};
    CHECK_OK(endpoint_for_local_file(&endpoint, catalog_file_identity(toy.catalog), &s.err), s.err);
    CHECK_EQ(mkdir(endpoint.data + strlen("shm:"), 0700), 0);
    start_and_fetch(&s);
    CHECK(!s.link);
    CHECK_CONTAINS(s.err.message, "a file that is not a socket is in the way");
    await_no_daemon();
    CHECK_EQ(rmdir(endpoint.data + strlen("shm:")), 0);
    buffer_free(&endpoint);
    toy_experts_destroy(&toy);
}

TEST(no_daemon_is_started_on_a_file_that_has_changed) {
    toy_experts toy = toy_with_private_sockets();
    CHECK_EQ(truncate(toy.path, 100000), 0);
    starter s = {.toy = &toy};
    start_and_fetch(&s);
    CHECK(!s.link);
    CHECK_CONTAINS(s.err.message, "toy-1.gguf has changed");
    await_no_daemon();
    toy_experts_destroy(&toy);
}
