/* To ZeroMQ a closed port, a missing route and a missing key all look alike. So a plain connection goes first, and
 * reads the listener's greeting (ZMTP 3, rfc.zeromq.org/spec/23): a signature, a version, and its security mechanism.
 */
#include "transport/address.h"
#include "transport/tcp/tcp.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    uint8_t signature[10], major_version, minor_version;
    char mechanism[20];
} greeting;

static bool connect_by(int fd, const struct addrinfo *to, uint64_t deadline_ns, bool *is_absent, error *err) {
    int cause = fd < 0 || connect(fd, to->ai_addr, to->ai_addrlen) ? errno : 0;
    if (cause == EINPROGRESS) {
        if (!wait_for_fds(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, deadline_ns, err)) {
            return error_prefix(err, "the host is down, or a firewall is in the way");
        }
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    }
    *is_absent = cause == ECONNREFUSED || cause == ECONNRESET;
    if (*is_absent) return error_set(err, "nothing listens there");
    errno = cause;
    return !cause || error_from_errno(err, "connecting");
}

/* The listener sends the rest of its greeting once it has our version. */
static bool read_greeting(int fd, greeting *theirs, uint64_t deadline_ns, bool *is_absent, error *err) {
    static const greeting ours = {.signature = {[0] = 0xff, [9] = 0x7f}, .major_version = 3};
    send(fd, &ours, offsetof(greeting, minor_version), MSG_NOSIGNAL);
    for (size_t got = 0; got < sizeof *theirs;) {
        if (!wait_readable(fd, deadline_ns, err)) return false;
        ssize_t size = recv(fd, (char *)theirs + got, sizeof *theirs - got, 0);
        *is_absent = size <= 0;
        if (*is_absent) return error_closed(err);
        if (theirs->signature[0] != ours.signature[0]) return error_set(err, "another program is listening there");
        got += (size_t)size;
    }
    return true;
}

static bool check_mechanism(const greeting *theirs, bool has_key, error *err) {
    bool wants_key = strncmp(theirs->mechanism, "CURVE", sizeof theirs->mechanism) == 0;
    if (!wants_key && strncmp(theirs->mechanism, "NULL", sizeof theirs->mechanism) != 0) {
        return error_set(err, "another program is listening there");
    }
    return wants_key == has_key || error_of_keys(err, wants_key, has_key);
}

bool tcp_probe(const char *address, bool has_key, uint64_t deadline_ns, struct sockaddr_storage *found, bool *is_absent,
               error *err) {
    struct addrinfo *list = address_resolve(address, false, err);
    bool is_connected = false, ok = false, was_refused = false;
    for (const struct addrinfo *to = list; to && !is_connected; to = to->ai_next) {
        int fd = socket(to->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        greeting theirs = {0};
        is_connected = connect_by(fd, to, address_deadline(to, deadline_ns), is_absent, err);
        was_refused |= *is_absent;
        ok = is_connected && read_greeting(fd, &theirs, deadline_ns, is_absent, err) &&
             check_mechanism(&theirs, has_key, err);
        if (ok) memcpy(found, to->ai_addr, to->ai_addrlen);
        if (fd >= 0) close(fd);
    }
    if (list) freeaddrinfo(list);
    if (is_connected || !was_refused) return ok;
    *is_absent = true;
    return error_set(err, "nothing listens there");
}
