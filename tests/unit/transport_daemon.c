/* A real expertd with a key: strangers, nonsense, and its own death. test_prefix says on which transport. */
#include "unit/daemon_rig.h"
#include "unit/link_pair.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static daemon_rig start_daemon(shared_key *key) {
    const char *prefix = test_prefix();
    daemon_rig rig = {.toy = toy_experts_create(1)};
    free_endpoint(rig.endpoint, sizeof rig.endpoint, prefix);
    if (!endpoint_is_local(prefix)) {
        const char *path = test_temporary_path("key");
        error err;
        unlink(path);
        CHECK_OK(key_create_file(path, &err) && key_read_file(key, path, &err), err);
        snprintf(rig.flag, sizeof rig.flag, "--key-file=%s", path);
        rig.key = key;
    }
    rig_restart(&rig, 1);
    return rig;
}

static void check_serves_and_stop(daemon_rig *rig, remote *sound) {
    error err;
    CHECK_OK(fetches_the_files_bytes(sound, &rig->toy, 1, 0, &err), err);
    for (uint64_t start_ns = clock_now_ns(); status_of(sound).connection_count > 1;) wait_a_moment(start_ns);
    remote_close(sound);
    rig_stop(rig);
}

TEST(a_client_without_the_key_is_told_why_within_seconds) {
    if (endpoint_is_local(test_prefix())) test_skip("shm: has no keys");
    shared_key key;
    daemon_rig rig = start_daemon(&key);
    remote *sound = rig_join(&rig, PATIENCE_NS);
    for (int i = 0; i < 2; i++) {
        error err;
        remote_config config = {.catalog = rig.toy.catalog,
                                .endpoint = rig.endpoint,
                                .timeout_ns = 5 * NS_PER_SECOND,
                                .key = i ? &other_key : NULL};
        CHECK(!remote_open(&config, &err));
        CHECK_CONTAINS(err.message, rig.endpoint);
        CHECK_CONTAINS(err.message, i ? "another key" : "needs a key");
    }
    check_serves_and_stop(&rig, sound);
}

static wire_header exchange(channel *link, wire_header header, slice body, error *text) {
    slice message;
    CHECK_OK(channel_send(link, (slice[]){WIRE_BYTES(header), body}, 2, text) &&
                 channel_receive(link, &message, patiently(), text) && wire_read_header(message, &header, &body, text),
             *text);
    error_set(text, "%.*s", SLICE_ARGS(body));
    return header;
}

TEST(a_malformed_or_oversized_request_ends_that_connection_only) {
    shared_key key;
    daemon_rig rig = start_daemon(&key);
    remote *sound = rig_join(&rig, PATIENCE_NS);
    error err;
    size_t longest = wire_message_limit(rig.toy.catalog) - sizeof(wire_header);
    char *noise = alloc_zeroed(longest, &err);
    for (uint64_t i = 0, state = 1; i < PAGE_BYTES; i++) noise[i] = (char)random_next(&state);
    wire_range huge = {1, 0, 0, UINT64_MAX}, beyond = {1, 0, UINT64_MAX, 1};
    const struct {
        wire_kind kind;
        slice body;
    } cases[] = {{WIRE_KIND_COUNT},
                 {WIRE_FETCH, {noise, sizeof(wire_range) - 1}},
                 {WIRE_FETCH, WIRE_BYTES(huge)},
                 {WIRE_FETCH, WIRE_BYTES(beyond)},
                 {WIRE_TENSOR, WIRE_BYTES(huge)},
                 {WIRE_COMPUTE, {noise, PAGE_BYTES}},
                 {WIRE_SUMS, {noise, longest}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        test_context("case %zu", i);
        channel *link = channel_connect(rig.endpoint, rig.key, patiently(), &(bool){0}, &err);
        CHECK_OK(link, err);
        wire_header welcome = exchange(link, wire_header_for(WIRE_HELLO, 0, 1), WIRE_BYTES(i), &err);
        CHECK_EQ(welcome.kind, WIRE_HELLO);
        CHECK_EQ(exchange(link, wire_header_for(cases[i].kind, welcome.session, 2), cases[i].body, &err).kind,
                 WIRE_ERROR);
        check_ends_with(link, "closed");
        channel_close(link);
    }
    free(noise);
    check_serves_and_stop(&rig, sound);
}

TEST(a_frozen_or_killed_daemon_is_named_and_the_next_one_serves) {
    shared_key key;
    daemon_rig rig = start_daemon(&key);
    remote *clients[] = {rig_join(&rig, 2 * NS_PER_SECOND), rig_join(&rig, PATIENCE_NS)};
    CHECK_EQ(kill(rig.pid, SIGSTOP), 0);
    CHECK_EQ(waitpid(rig.pid, NULL, WUNTRACED), rig.pid);
    for (int is_killed = 0; is_killed < 2; is_killed++) {
        error err;
        if (is_killed) rig_kill(&rig);
        CHECK(!fetches_the_files_bytes(clients[is_killed], &rig.toy, 1, 0, &err));
        CHECK_CONTAINS(err.message, rig.endpoint);
        CHECK_CONTAINS(err.message, is_killed ? "closed" : "no answer in time");
        remote_close(clients[is_killed]);
    }
    rig_restart(&rig, 1);
    check_serves_and_stop(&rig, rig_join(&rig, PATIENCE_NS));
}
