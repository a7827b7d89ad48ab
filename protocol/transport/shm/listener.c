/* The daemon's end of shm:. It claims the path, and hands its memory to each client that it admits. */
#include "transport/shm/lock.h"
#include "transport/shm/shm.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RETRY_US = 20000, LOCK_TRIES = 1500 };

typedef struct {
    listener base;
    struct sockaddr_un address;
    int socket_fd, lock_fd;
    bool is_bound;
    atomic_bool is_stopped;
} shm_listener;

static void shm_stop(listener *base) {
    shm_listener *l = (shm_listener *)base;
    if (atomic_exchange(&l->is_stopped, true) || !l->is_bound) return;
    socket_lock_tell(l->lock_fd, UNSETTLED_BYTES);
    unlink(l->address.sun_path);
    shutdown(l->socket_fd, SHUT_RDWR);
    for (;;) { /* hangs up on the clients in the backlog */
        int waiting_fd = accept4(l->socket_fd, NULL, NULL, SOCK_CLOEXEC);
        if (waiting_fd < 0) break;
        close(waiting_fd);
    }
}

static void shm_tell_pending(listener *base, uint64_t bytes) {
    socket_lock_tell(((shm_listener *)base)->lock_fd, bytes);
}

static void shm_close_listener(listener *base) {
    shm_listener *l = (shm_listener *)base;
    shm_stop(base);
    if (l->socket_fd >= 0) close(l->socket_fd);
    if (l->lock_fd >= 0) socket_lock_release(l->address.sun_path, l->lock_fd);
    free(l);
}

static bool is_listened_on(const char *path) {
    int fd = shm_connect_socket(path);
    if (fd < 0) return errno == EAGAIN;
    close(fd);
    return true;
}

/* A daemon that was killed leaves its socket, and may keep the lock while its memory is freed. */
static bool claim_path(shm_listener *l, const char *path, error *err) {
    for (int tries = 0;; tries++) {
        l->lock_fd = socket_lock_take(path);
        if (l->lock_fd >= 0) break;
        if (errno != EWOULDBLOCK) return error_from_errno(err, "%s.lock", path);
        if (is_listened_on(path) || tries == LOCK_TRIES) return error_set(err, "another daemon is running there");
        usleep(RETRY_US);
    }
    struct stat status;
    if (lstat(path, &status)) return true;
    if (!S_ISSOCK(status.st_mode)) return error_set(err, "a file that is not a socket is in the way");
    if (is_listened_on(path)) return error_set(err, "another program is listening there");
    return unlink(path) == 0 || error_from_errno(err, "removing the stale socket");
}

static bool open_socket(shm_listener *l) {
    l->socket_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (l->socket_fd < 0 || bind(l->socket_fd, (struct sockaddr *)&l->address, sizeof l->address)) return false;
    l->is_bound = true;
    mode_t mode = l->base.config.guest_count ? 0666 : 0600;
    return chmod(l->address.sun_path, mode) == 0 && listen(l->socket_fd, SOMAXCONN) == 0;
}

static listener *shm_listen(const char *path, const listener_config *config, error *err) {
    shm_listener *l = alloc_zeroed(sizeof *l, err);
    if (!l) return NULL;
    l->base = (listener){.ops = &shm_transport, .config = *config};
    l->address = shm_address_of(path);
    l->socket_fd = -1;
    if (claim_path(l, path, err)) {
        if (open_socket(l)) return &l->base;
        error_from_errno(err, "creating the socket");
    }
    shm_close_listener(&l->base);
    return NULL;
}

static bool send_fds(int socket_fd, const int *fds, error *err) {
    size_t bytes = (fds[EXPERTS_FD] >= 0 ? HANDED_FDS : 1) * sizeof(int);
    fd_control_message control = {0};
    control.header.cmsg_len = CMSG_LEN(bytes);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(control.bytes + CMSG_LEN(0), fds, bytes);
    struct msghdr message = {.msg_iov = &(struct iovec){&(uint8_t){SHM_LAYOUT_VERSION}, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    return sendmsg(socket_fd, &message, MSG_NOSIGNAL) == 1 || error_from_errno(err, "handing over the memory");
}

static bool create_queues(uint64_t message_limit, region *queues, int *fd, error *err) {
    if (!check_room_for_client(err)) return false;
    return region_create_shared(queues, fd, "expertd-queues", shm_queues_bytes(message_limit), err) ||
           error_prefix(err, "the daemon can take no more clients");
}

static void send_reason(int socket_fd, error *why) {
    uint8_t code = SHM_REFUSED_WITH_REASON;
    struct iovec parts[] = {{&code, 1}, {why->message, strlen(why->message)}};
    sendmsg(socket_fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)}, MSG_NOSIGNAL);
}

static bool is_guest(const listener_config *config, uid_t user) {
    for (size_t i = 0; i < config->guest_count; i++) {
        if (config->guests[i] == user) return true;
    }
    return false;
}

/* Takes over the socket, also when it fails. */
static channel *admit(int socket_fd, const listener_config *config, int experts_fd, error *err) {
    uid_t user = shm_peer_user(socket_fd);
    if (!shm_is_trusted(user) && !is_guest(config, user)) {
        send(socket_fd, &(uint8_t){SHM_REFUSED_USER}, 1, MSG_NOSIGNAL);
        close(socket_fd);
        error_set(err, "--allow-user does not name user %u", user);
        return NULL;
    }
    int fds[HANDED_FDS] = {[QUEUES_FD] = -1, [EXPERTS_FD] = shm_is_trusted(user) ? experts_fd : -1};
    region queues = {0};
    bool has_queues = create_queues(config->message_limit, &queues, &fds[QUEUES_FD], err);
    if (!has_queues) send_reason(socket_fd, err);
    bool ok = has_queues && send_fds(socket_fd, fds, err);
    if (fds[QUEUES_FD] >= 0) close(fds[QUEUES_FD]);
    if (ok) return shm_channel_create(socket_fd, queues, -1, true, err);
    region_unmap(&queues);
    close(socket_fd);
    return NULL;
}

static bool shm_wait(listener *base) {
    shm_listener *l = (shm_listener *)base;
    error ignored;
    return wait_readable(l->socket_fd, NO_DEADLINE, &ignored) && !atomic_load(&l->is_stopped);
}

static channel *shm_accept(listener *base, int experts_fd, error *err) {
    int socket_fd = accept4(((shm_listener *)base)->socket_fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket_fd >= 0) return admit(socket_fd, &base->config, experts_fd, err);
    error_from_errno(err, "accepting it");
    return NULL;
}

const transport_ops shm_transport = {
    .scheme = "shm:",
    .check = shm_check_path,
    .connect = shm_connect,
    .listen = shm_listen,
    .wait = shm_wait,
    .accept = shm_accept,
    .tell_pending = shm_tell_pending,
    .stop = shm_stop,
    .close_listener = shm_close_listener,
};
