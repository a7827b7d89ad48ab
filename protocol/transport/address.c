#include "transport/address.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

typedef struct {
    char host[256], port[6];
} host_and_port;

static bool split(host_and_port *out, const char *address, error *err) {
    const char *colon = strrchr(address, ':');
    if (!colon || strchr(colon, ']')) return error_set(err, "'%s' has no port: write HOST:PORT", address);

    size_t digits = strspn(colon + 1, "0123456789");
    const char *rest = colon + 1 + digits;
    int64_t port;
    snprintf(out->port, sizeof out->port, "%.*s", (int)digits, colon + 1);
    if (digits >= sizeof out->port || (*rest && strcmp(rest, "/") != 0) ||
        !parse_integer(out->port, 1, UINT16_MAX, &port)) {
        return error_set(err, "the port of '%s' must be a number from 1 to %d", address, UINT16_MAX);
    }
    slice host = {address, (size_t)(colon - address)};
    if (host.size >= 2 && address[0] == '[' && colon[-1] == ']') {
        host = (slice){address + 1, host.size - 2};
    } else if (strcspn(address, ":[]") < host.size) {
        return error_set(err, "'%s' is not HOST:PORT; an IPv6 address goes in brackets, as in [::1]:7000", address);
    }
    if (!host.size || host.size >= sizeof out->host) {
        return error_set(err, "the host of '%s' must have 1 to %zu bytes", address, sizeof out->host - 1);
    }
    if (slice_is(host, "*")) host = slice_of("0.0.0.0");
    snprintf(out->host, sizeof out->host, "%.*s", (int)host.size, host.data);
    return true;
}

bool address_check(const char *address, error *err) {
    host_and_port parts;
    return split(&parts, address, err);
}

bool address_is_loopback(const char *address) {
    host_and_port parts;
    error ignored;
    struct in_addr v4;
    struct in6_addr v6;
    if (!split(&parts, address, &ignored)) return false;
    if (inet_pton(AF_INET, parts.host, &v4) == 1) return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, parts.host, &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
    return strcasecmp(parts.host, "localhost") == 0;
}

/* Debian and Ubuntu give a machine's own name the address 127.0.1.1, where no other machine would find the daemon. So
 * a name other than `localhost` is refused when all its addresses are loopback ones. */
static bool check_own_name(const char *address, const host_and_port *parts, const struct addrinfo *list, error *err) {
    if (address_is_loopback(address)) return true;
    for (const struct addrinfo *at = list; at; at = at->ai_next) {
        char host[NI_MAXHOST], numeric[NI_MAXHOST + 8];
        if (getnameinfo(at->ai_addr, at->ai_addrlen, host, sizeof host, NULL, 0, NI_NUMERICHOST)) continue;
        snprintf(numeric, sizeof numeric, "[%s]:1", host);
        if (!address_is_loopback(numeric)) return true;
        if (!at->ai_next) {
            return error_set(err, "here %s means %s, which no other machine can reach: give an address, or * for all",
                             parts->host, host);
        }
    }
    return true;
}

struct addrinfo *address_resolve(const char *address, bool is_for_listening, error *err) {
    host_and_port parts;
    if (!split(&parts, address, err)) return NULL;
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    int code = getaddrinfo(parts.host, parts.port, &hints, &found);
    if (code) {
        error_set(err, "looking up %s: %s", parts.host, gai_strerror(code));
        return NULL;
    }
    if (!is_for_listening || check_own_name(address, &parts, found, err)) return found;
    freeaddrinfo(found);
    return NULL;
}

uint64_t address_deadline(const struct addrinfo *address, uint64_t deadline_ns) {
    return address->ai_next ? clock_now_ns() / 2 + deadline_ns / 2 : deadline_ns;
}
