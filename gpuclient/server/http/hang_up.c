/* Tells a client that has gone from one that has only closed its sending side, as `nc -N` and some proxies do. Both
 * send a FIN, and only the first answers further data with a reset. So after a FIN the client is sent a probe: a few
 * harmless bytes.
 *
 * A stream's probe is an SSE comment. A response that is sent whole has no status yet, so its probes are the bytes that
 * every status line starts with. libmicrohttpd cannot go on from there, so the rest of that response is
 * written here. */
#include "server/internal.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

static const char status_line_start[] = "HTTP/1.1 ";
enum { MOST_PROBES = sizeof status_line_start - 1 };

bool hang_up_has_happened(exchange *x) {
    struct pollfd state = {.fd = x->connection->fd, .events = POLLRDHUP};
    if (poll(&state, 1, 0) <= 0) return false;
    if (!x->half_close_ns) x->half_close_ns = clock_now_ns();
    return state.revents & (POLLERR | POLLHUP);
}

/* Probes are due at once, and then after 1, 3, 7... seconds, since the client may go later. */
bool hang_up_take_probe(exchange *x) {
    if (!x->half_close_ns || x->probe_count == MOST_PROBES) return false;
    if (clock_now_ns() - x->half_close_ns < ((1u << x->probe_count) - 1) * NS_PER_SECOND) return false;
    x->probe_count++;
    return true;
}

void hang_up_probe_before_status(exchange *x) {
    if (!hang_up_take_probe(x)) return;
    if (send(x->connection->fd, &status_line_start[x->status_sent_bytes], 1, MSG_NOSIGNAL) > 0) x->status_sent_bytes++;
}

/* A client that stops reading has its socket shut down, which ends the wait. */
static bool send_all(int fd, slice bytes) {
    while (bytes.size) {
        ssize_t size = send(fd, bytes.data, bytes.size, MSG_NOSIGNAL);
        if (size >= 0) {
            bytes = (slice){bytes.data + size, bytes.size - (size_t)size};
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return false;
        }
    }
    return true;
}

static enum MHD_Result append_header(void *head, enum MHD_ValueKind kind, const char *name, const char *value) {
    (void)kind;
    buffer_printf(head, "%s: %s\r\n", name, value);
    return MHD_YES;
}

void hang_up_finish_response(exchange *x, unsigned status) {
    buffer head = {0};
    buffer_printf(&head, "%s%u %s\r\nConnection: close\r\n", status_line_start + x->status_sent_bytes, status,
                  MHD_get_reason_phrase_for(status));
    MHD_get_response_headers(x->response, append_header, &head);
    if (x->response_bytes != MHD_SIZE_UNKNOWN)
        buffer_printf(&head, "Content-Length: %" PRIu64 "\r\n", x->response_bytes);
    buffer_printf(&head, "\r\n");
    bool is_sent = !head.failed && send_all(x->connection->fd, (slice){head.data, head.size});
    buffer_free(&head);

    char block[RESPONSE_BLOCK_BYTES];
    while (is_sent) {
        ssize_t size = respond_read(x, 0, block, sizeof block);
        is_sent = size > 0 && send_all(x->connection->fd, (slice){block, (size_t)size});
    }
}
