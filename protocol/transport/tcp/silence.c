/* Tells a host that has gone from a client that is only suspended, whose kernel still answers.
 *
 * Keepalive does that on an idle connection. With a reply under way Linux tries for a quarter of an hour, and its own
 * remedy, TCP_USER_TIMEOUT (ZMQ_TCP_MAXRT), also ends a connection whose reader has merely stopped reading. */
#include "transport/tcp/daemon.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

enum { UNANSWERED_TRIES = 3 };

/* When the client's window is full, TCP's probes come up to two minutes apart, so a long silence alone proves nothing.
 */
static bool has_host_gone(int fd) {
    struct tcp_info state;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &state, &(socklen_t){sizeof state})) return false;
    return state.tcpi_last_ack_recv >= PEER_SILENCE_MS &&
           MAX(state.tcpi_retransmits, state.tcpi_probes) >= UNANSWERED_TRIES;
}

/* The descriptor is ZeroMQ's, which takes the shutdown for a hang-up. */
void hang_up_on_silent_hosts(const tcp_listener *l) {
    for (const tcp_peer *p = l->peers; p; p = p->next) {
        if (!p->is_disconnected && has_host_gone(p->fd)) shutdown(p->fd, SHUT_RDWR);
    }
}
