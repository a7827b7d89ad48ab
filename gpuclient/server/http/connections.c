/* Decides which connections are closed: those whose client is silent for too long, and those that are in the way of
 * others. libmicrohttpd's own timeout is off: it counts time spent waiting for the model, and from version 1.0.0 it
 * cannot be lifted for one connection.
 *
 * To close a connection is to shut its socket down: that wakes its thread, which cleans up. */
#include "server/internal.h"

#include <sys/socket.h>
#include <unistd.h>

/* A transfer has stalled when STALL_NS pass with fewer bytes than this, so a trickle counts as a stall. */
enum { PROGRESS_BYTES = 32 << 10 };
enum { FEW_CONNECTIONS = MOST_CONNECTIONS / 8, CLOSING_PAUSE_US = 10000 };
#define WATCH_PERIOD_NS (500 * NS_PER_MS)

static void restart_clocks(connection *c) {
    c->heard_ns = c->progress_ns = clock_now_ns();
    c->unnoticed_bytes = 0;
}

static bool has_stalled(const connection *c, uint64_t now_ns) {
    return c->phase == PHASE_TRANSFER && now_ns - c->progress_ns >= STALL_NS;
}

static void shut_down(connection *c, const char *why) {
    if (c->exchange) log_line("%s %.200s: closed, since %s", c->exchange->method, c->exchange->path, why);
    c->phase = PHASE_CLOSING;
    shutdown(c->fd, SHUT_RDWR);
}

static uint32_t count_in_phase(const server *s, connection_phase phase) {
    uint32_t count = 0;
    for (size_t i = 0; i < COUNT_OF(s->connections); i++) count += s->connections[i].phase == phase;
    return count;
}

static connection *find_longest_waiting(server *s, connection_phase phase) {
    connection *longest = NULL;
    for (connection *c = s->connections; c < s->connections + COUNT_OF(s->connections); c++) {
        if (c->phase == phase && (!longest || c->progress_ns < longest->progress_ns)) longest = c;
    }
    return longest;
}

/* The connection to close for a new one, or NULL. Idle connections go first, so that clients without a key cut no
 * transfer. But when few are idle, those are likely new ones whose headers are on the way, and a stalled
 * transfer goes. */
static connection *choose_to_give_way(server *s) {
    connection *idle = find_longest_waiting(s, PHASE_IDLE);
    connection *transfer = find_longest_waiting(s, PHASE_TRANSFER);
    if (!idle) return transfer;
    bool are_few_idle = count_in_phase(s, PHASE_IDLE) < FEW_CONNECTIONS;
    return are_few_idle && transfer && has_stalled(transfer, clock_now_ns()) ? transfer : idle;
}

/* A free entry always exists, since libmicrohttpd admits no more connections than the table holds. */
static connection *add_connection(server *s, int fd) {
    pthread_mutex_lock(&s->lock);
    uint32_t closing_count = count_in_phase(s, PHASE_CLOSING);
    size_t open_count = COUNT_OF(s->connections) - count_in_phase(s, PHASE_UNUSED) - closing_count;
    connection *in_the_way = open_count >= MOST_CONNECTIONS ? choose_to_give_way(s) : NULL;
    if (in_the_way) shut_down(in_the_way, "the client stalled and another needed the connection");

    connection *c = s->connections;
    while (c->phase != PHASE_UNUSED) c++;
    *c = (connection){.fd = fd, .phase = PHASE_IDLE};
    restart_clocks(c);
    if (open_count >= MOST_CONNECTIONS && !in_the_way) shut_down(c, "all are busy");
    pthread_mutex_unlock(&s->lock);

    /* This thread accepts connections. In a burst it must not outrun the threads that are ending. */
    if (closing_count > MOST_CLOSING_CONNECTIONS / 2) usleep(CLOSING_PAUSE_US);
    return c;
}

void connections_note(void *owner, struct MHD_Connection *handle, void **state,
                      enum MHD_ConnectionNotificationCode event) {
    server *s = owner;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        *state = add_connection(s, MHD_get_connection_info(handle, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
        return;
    }
    pthread_mutex_lock(&s->lock);
    *(connection *)*state = (connection){.phase = PHASE_UNUSED};
    pthread_mutex_unlock(&s->lock);
}

void connection_set_phase(exchange *x, connection_phase phase) {
    connection *c = x->connection;
    if (!x->is_admitted) phase = PHASE_IDLE;
    pthread_mutex_lock(&x->server->lock);
    c->exchange = phase == PHASE_IDLE ? NULL : x;
    if (c->phase != PHASE_CLOSING) c->phase = phase;
    restart_clocks(c);
    pthread_mutex_unlock(&x->server->lock);
}

void connection_note_received(exchange *x, size_t bytes) {
    connection *c = x->connection;
    if (!x->is_admitted) return;
    pthread_mutex_lock(&x->server->lock);
    c->heard_ns = clock_now_ns();
    c->unnoticed_bytes += bytes;
    if (c->unnoticed_bytes >= PROGRESS_BYTES) restart_clocks(c);
    pthread_mutex_unlock(&x->server->lock);
}

static uint64_t held_by(const connection *c) {
    return c->exchange ? c->exchange->held_bytes + c->exchange->answer_bytes : 0;
}

bool connections_reclaim_memory(server *s) {
    uint64_t now_ns = clock_now_ns();
    connection *largest = NULL;
    for (connection *c = s->connections; c < s->connections + COUNT_OF(s->connections); c++) {
        if (!held_by(c)) continue;
        if (c->phase == PHASE_CLOSING && !c->exchange->awaits_memory) return true;
        bool may_go = has_stalled(c, now_ns) && !c->exchange->awaits_memory;
        if (may_go && (!largest || held_by(c) > held_by(largest))) largest = c;
    }
    if (largest) shut_down(largest, "the client stalled and another needed the memory");
    return largest;
}

void connection_end_wait(exchange *x) {
    x->awaits_memory = false;
    if (x->connection) restart_clocks(x->connection);
}

static void close_silent(server *s) {
    uint64_t now_ns = clock_now_ns(), timeout_ns = s->config.timeout_seconds * NS_PER_SECOND;
    uint64_t idle_ns = MIN(timeout_ns, IDLE_SECONDS * NS_PER_SECOND);
    for (connection *c = s->connections; c < s->connections + COUNT_OF(s->connections); c++) {
        uint64_t silent_ns = now_ns - c->heard_ns;
        bool awaits_client = c->phase == PHASE_TRANSFER && !c->exchange->awaits_memory;
        if ((c->phase == PHASE_IDLE && silent_ns >= idle_ns) || (awaits_client && silent_ns >= timeout_ns))
            shut_down(c, "the client stalled for longer than --timeout");
    }
}

void *connections_watch(void *owner) {
    server *s = owner;
    pthread_mutex_lock(&s->lock);
    while (!s->is_closing) {
        close_silent(s);
        server_wait(s, &s->closing_began, WATCH_PERIOD_NS);
    }
    pthread_mutex_unlock(&s->lock);
    return NULL;
}
