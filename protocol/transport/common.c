/* What all the transports share: deadlines, messages in parts, and error messages. */
#include "transport/internal.h"

#include <errno.h>
#include <string.h>

#define LONGEST_MESSAGE (4 * GIB)

enum { TURN_MS = 100, ENDLESS_TURN_MS = 3600 * 1000 };

countdown countdown_until(uint64_t deadline_ns) {
    return (countdown){.deadline_ns = deadline_ns, .last_turn_ns = clock_now_ns()};
}

/* A turn that lasted far longer than its sleep means that the process was stopped. It counts as one sleep. */
int countdown_turn_ms(countdown *c) {
    if (c->deadline_ns == NO_DEADLINE) return ENDLESS_TURN_MS;
    uint64_t now_ns = clock_now_ns(), turn_ns = now_ns - c->last_turn_ns;
    if (turn_ns > NS_PER_MS * TURN_MS * 2) {
        c->deadline_ns += MIN(turn_ns - TURN_MS * NS_PER_MS, NO_DEADLINE - c->deadline_ns);
    }
    c->last_turn_ns = now_ns;
    if (now_ns >= c->deadline_ns) return 0;
    return (int)MIN((c->deadline_ns - now_ns) / NS_PER_MS + 1, (uint64_t)TURN_MS);
}

bool wait_for_fds(struct pollfd *fds, size_t count, uint64_t deadline_ns, error *err) {
    countdown left = countdown_until(deadline_ns);
    for (;;) {
        int wait_ms = countdown_turn_ms(&left);
        if (!wait_ms) return error_late(err);
        int ready = poll(fds, count, wait_ms);
        if (ready > 0) return true;
        if (ready < 0 && errno != EINTR) return error_from_errno(err, "waiting for the peer");
    }
}

bool wait_readable(int fd, uint64_t deadline_ns, error *err) {
    return wait_for_fds(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, deadline_ns, err);
}

bool message_measure(const slice *parts, size_t part_count, uint64_t limit, uint64_t *size, error *err) {
    *size = 0;
    for (size_t i = 0; i < part_count; i++) {
        if (parts[i].size > limit - *size) return error_too_long(err, limit);
        *size += parts[i].size;
    }
    return true;
}

void message_gather(uint8_t *to, const slice *parts, size_t part_count) {
    for (size_t i = 0; i < part_count; i++) {
        if (parts[i].size) to = mempcpy(to, parts[i].data, parts[i].size);
    }
}

bool message_check_limit(uint64_t limit, error *err) {
    if (limit && limit <= LONGEST_MESSAGE) return true;
    return error_set(err, "it announces messages of %s, outside the range of 1 byte to %s", size_format(limit).text,
                     size_format(LONGEST_MESSAGE).text);
}

bool check_room_for_client(error *err) {
    return limits_check_descriptors(SPARE_DESCRIPTORS, err) || error_prefix(err, "the daemon can take no more clients");
}

bool error_closed(error *err) {
    return error_set(err, "the connection was closed");
}

bool error_late(error *err) {
    return error_set(err, "no answer in time");
}

bool error_malformed(error *err) {
    return error_set(err, "a malformed message arrived");
}

bool error_not_reading(error *err) {
    return error_set(err, "the peer is not reading");
}

bool error_too_long(error *err, uint64_t limit) {
    return error_set(err, "a message is longer than the limit of %s", size_format(limit).text);
}

bool error_of_keys(error *err, bool daemon_has_key, bool client_has_key) {
    if (!client_has_key) return error_set(err, "it needs a key: give a copy of its key file to --key-file");
    if (!daemon_has_key) return error_set(err, "it has no key: give it the same --key-file, or leave ours out");
    return error_set(err, "it has another key than the one in --key-file");
}

bool error_of_binding(error *err) {
    if (errno == EADDRINUSE) return error_set(err, "another daemon or program has that port");
    if (errno == EADDRNOTAVAIL) return error_set(err, "this machine has no such address");
    return error_from_errno(err, "taking the port");
}
