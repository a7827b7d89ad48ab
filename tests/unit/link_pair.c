#include "unit/link_pair.h"

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const shared_key our_key = {{1, 2, 3}}, other_key = {{1, 2, 3, [31] = 1}};

uint64_t patiently(void) {
    return clock_now_ns() + 60 * NS_PER_SECOND;
}

const char *rdma_prefix(void) {
    static char prefix[96];
    const char *address = getenv("RDMA_ADDRESS");
    if (!address) test_skip("RDMA_ADDRESS names no RDMA device; tests/rdma/guest provides one");
    snprintf(prefix, sizeof prefix, "rdma://%s", address);
    return prefix;
}

const char *test_prefix(void) {
    const char *text = getenv("TEST_PLACE");
    if (!text) return "shm:";
    return strcmp(text, "rdma://") == 0 ? rdma_prefix() : text;
}

uint16_t free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_EQ(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    CHECK_EQ(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    close(fd);
    return ntohs(address.sin_port);
}

/* RDMA's ports are not TCP's. These lie below those that the kernel gives to clients, and differ between programs. */
static uint16_t next_rdma_port(void) {
    static unsigned count;
    return (uint16_t)(10000 + getpid() % 300 * 64 + count++ % 64);
}

void free_endpoint(char *endpoint, size_t size, const char *prefix) {
    if (endpoint_is_local(prefix)) {
        snprintf(endpoint, size, "shm:%s", test_temporary_path("socket"));
    } else {
        snprintf(endpoint, size, "%s:%u", prefix, strstr(prefix, "rdma://") ? next_rdma_port() : free_port());
    }
}

void pair_listen(link_pair *p, const char *prefix, const shared_key *key) {
    error err;
    *p = (link_pair){.key = key, .config = {.message_limit = MESSAGE_LIMIT, .key = key}};
    free_endpoint(p->endpoint, sizeof p->endpoint, prefix);
    CHECK_OK(region_create_shared(&p->experts, &p->experts_fd, "test", 3 * MIB, &err), err);
    pair_listen_again(p);
}

void pair_listen_again(link_pair *p) {
    error err;
    listener_close(p->listener);
    p->listener = listener_open(p->endpoint, &p->config, &err);
    CHECK_OK(p->listener, err);
}

void *pair_connect_client(void *pair) {
    link_pair *p = pair;
    p->client = channel_connect(p->endpoint, p->key, patiently(), &p->is_absent, &p->client_err);
    return NULL;
}

void pair_begin_connect(link_pair *p) {
    CHECK_EQ(pthread_create(&p->thread, NULL, pair_connect_client, p), 0);
    CHECK(listener_wait(p->listener));
}

void pair_connect(link_pair *p) {
    error err;
    pair_begin_connect(p);
    p->daemon = listener_accept(p->listener, p->experts_fd, &err);
    CHECK_OK(p->daemon, err);
    pthread_join(p->thread, NULL);
    CHECK_OK(p->client, p->client_err);
}

void pair_open(link_pair *p, const char *prefix, const shared_key *key) {
    pair_listen(p, prefix, key);
    pair_connect(p);
}

void pair_close(link_pair *p) {
    channel_close(p->client);
    channel_close(p->daemon);
    listener_close(p->listener);
    region_unmap(&p->experts);
    close(p->experts_fd);
}

void *echo_until_closed(void *link) {
    error err;
    for (slice message; channel_receive(link, &message, NO_DEADLINE, &err) && channel_send(link, &message, 1, &err);) {
        if (message.size == 1) usleep(LONGER_THAN_A_SPIN_US);
    }
    return NULL;
}

void check_round_trip(channel *client, channel *daemon, const char *text) {
    slice message = slice_of(text);
    error err;
    CHECK_OK(channel_send(client, &message, 1, &err), err);
    CHECK_OK(channel_receive(daemon, &message, patiently(), &err), err);
    CHECK_OK(channel_send(daemon, &message, 1, &err), err);
    CHECK_OK(channel_receive(client, &message, patiently(), &err), err);
    CHECK(slice_is(message, text));
}

void check_ends_with(channel *c, const char *words) {
    error err;
    for (slice message; channel_receive(c, &message, patiently(), &err);) continue;
    CHECK_CONTAINS(err.message, words);
}
