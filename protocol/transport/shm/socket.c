/* Finding the peer, and the hand-over: the daemon sends one byte, the queues' layout version, with both memfds. In its
 * place may come REFUSED_USER, or REFUSED_WITH_REASON and a text. */
#include "transport/shm/lock.h"
#include "transport/shm/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { LAYOUT_VERSION = 1, REFUSED_USER = 0, REFUSED_WITH_REASON = 255, QUEUES_FD = 0, EXPERTS_FD = 1, HANDED_FDS = 2 };
enum { RETRY_US = 20000, LOCK_TRIES = 1500 };

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(HANDED_FDS * sizeof(int))];
} fd_parcel;

typedef struct {
    listener base;
    struct sockaddr_un address;
    int socket_fd, lock_fd;
    bool is_bound;
    atomic_bool is_stopped;
} shm_listener;

static bool check_path(const char *path, error *err) {
    size_t longest = sizeof((struct sockaddr_un){0}.sun_path) - 1;
    if (*path && strlen(path) <= longest) return true;
    return error_set(err, "the socket's path must have 1 to %zu bytes, and '%s' has %zu", longest, path, strlen(path));
}

static struct sockaddr_un address_of(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    return address;
}

/* Never blocks: a full backlog gives EAGAIN. */
static int connect_socket(const char *path) {
    struct sockaddr_un address = address_of(path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) == 0) return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static uid_t user_of(int socket_fd) {
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.uid;
}

/* Whoever maps the experts can write them. Root could anyway. */
static bool is_trusted(uid_t user) {
    return user == geteuid() || user == 0;
}

/* In a folder such as /tmp, anyone could have taken the name before the daemon that was meant. */
static bool check_owner(int socket_fd, const char *path, error *err) {
    struct sockaddr_un copy = address_of(path);
    struct stat folder;
    uid_t owner = user_of(socket_fd);
    if (is_trusted(owner) || geteuid() == 0) return true;
    if (stat(dirname(copy.sun_path), &folder) == 0 && folder.st_uid == owner) return true;
    return error_set(err, "it belongs to another user, who does not own the socket's folder");
}

static bool error_not_admitted(error *err) {
    return error_set(err, "it does not admit this user: start it with --allow-user %u", geteuid());
}

static bool receive_reason(int socket_fd, error *err) {
    char reason[sizeof err->message];
    ssize_t size = recv(socket_fd, reason, sizeof reason, 0);
    return size > 0 ? error_set(err, "%.*s", (int)size, reason) : error_closed(err);
}

static bool receive_fds(int socket_fd, int *fds, bool *is_absent, error *err) {
    uint8_t version = 0;
    fd_parcel parcel;
    struct msghdr message = {.msg_iov = &(struct iovec){&version, 1},
                             .msg_iovlen = 1,
                             .msg_control = &parcel,
                             .msg_controllen = sizeof parcel};
    *is_absent = recvmsg(socket_fd, &message, MSG_CMSG_CLOEXEC) != 1;
    if (*is_absent) return error_closed(err);

    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        memcpy(fds, CMSG_DATA(header), MIN(header->cmsg_len - CMSG_LEN(0), HANDED_FDS * sizeof(int)));
    }
    if (version == REFUSED_USER) return error_not_admitted(err);
    if (version == REFUSED_WITH_REASON) return receive_reason(socket_fd, err);
    if (version != LAYOUT_VERSION) {
        return error_set(err, "it speaks shm version %u, and this program version %d", version, LAYOUT_VERSION);
    }
    if (message.msg_flags & MSG_CTRUNC) {
        error_set(err, "the descriptors of its memory could not be taken");
        return error_add_limit(err, LIMIT_OPEN_FILES);
    }
    return fds[QUEUES_FD] >= 0 || error_set(err, "it handed over no memory");
}

static channel *shm_connect(const char *path, const shared_key *key, uint64_t deadline_ns, bool *is_absent,
                            error *err) {
    (void)key;
    int socket_fd = connect_socket(path), fds[HANDED_FDS] = {-1, -1};
    if (socket_fd < 0) {
        *is_absent = errno == ENOENT || errno == ECONNREFUSED;
        if (*is_absent) {
            error_set(err, "nothing listens there");
        } else if (errno == EACCES && access(path, F_OK) == 0) {
            error_not_admitted(err);
        } else {
            error_from_errno(err, "connecting");
        }
        return NULL;
    }
    region queues = {0};
    bool ok = check_owner(socket_fd, path, err) && wait_readable(socket_fd, deadline_ns, err) &&
              receive_fds(socket_fd, fds, is_absent, err) && region_map_shared(&queues, fds[QUEUES_FD], err);
    if (fds[QUEUES_FD] >= 0) close(fds[QUEUES_FD]);
    if (ok) return shm_channel_create(socket_fd, queues, fds[EXPERTS_FD], false, err);
    if (fds[EXPERTS_FD] >= 0) close(fds[EXPERTS_FD]);
    close(socket_fd);
    return NULL;
}

static void shm_stop(listener *base) {
    shm_listener *l = (shm_listener *)base;
    if (atomic_exchange(&l->is_stopped, true) || !l->is_bound) return;
    socket_lock_tell(l->lock_fd, UNSETTLED_BYTES);
    unlink(l->address.sun_path);
    shutdown(l->socket_fd, SHUT_RDWR);
    for (int waiting; (waiting = accept4(l->socket_fd, NULL, NULL, SOCK_CLOEXEC)) >= 0;) close(waiting);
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
    int fd = connect_socket(path);
    if (fd < 0) return errno == EAGAIN;
    close(fd);
    return true;
}

/* A daemon that was killed leaves its socket, and may keep the lock while its memory is freed. */
static bool claim_path(shm_listener *l, const char *path, error *err) {
    for (int tries = 0; (l->lock_fd = socket_lock_take(path)) < 0; tries++) {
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

static listener *shm_listen(const char *path, const listener_config *config, error *err) {
    shm_listener *l = alloc_zeroed(sizeof *l, err);
    if (!l) return NULL;
    l->base = (listener){&shm_transport, *config};
    l->address = address_of(path);
    l->socket_fd = -1;
    if (claim_path(l, path, err)) {
        l->socket_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        l->is_bound = l->socket_fd >= 0 && bind(l->socket_fd, (struct sockaddr *)&l->address, sizeof l->address) == 0;
        mode_t mode = config->guest_count ? 0666 : 0600;
        if (l->is_bound && chmod(path, mode) == 0 && listen(l->socket_fd, SOMAXCONN) == 0) return &l->base;
        error_from_errno(err, "creating the socket");
    }
    shm_close_listener(&l->base);
    return NULL;
}

static bool send_fds(int socket_fd, const int *fds, error *err) {
    size_t bytes = (fds[EXPERTS_FD] >= 0 ? HANDED_FDS : 1) * sizeof(int);
    fd_parcel parcel = {0};
    parcel.header.cmsg_len = CMSG_LEN(bytes);
    parcel.header.cmsg_level = SOL_SOCKET;
    parcel.header.cmsg_type = SCM_RIGHTS;
    memcpy(parcel.bytes + CMSG_LEN(0), fds, bytes);
    struct msghdr message = {.msg_iov = &(struct iovec){&(uint8_t){LAYOUT_VERSION}, 1},
                             .msg_iovlen = 1,
                             .msg_control = &parcel,
                             .msg_controllen = sizeof parcel};
    return sendmsg(socket_fd, &message, MSG_NOSIGNAL) == 1 || error_from_errno(err, "handing over the memory");
}

static bool create_queues(int socket_fd, uint64_t message_limit, region *queues, int *fd, error *err) {
    if (check_room_for_client(err) &&
        (region_create_shared(queues, fd, "expertd-queues", shm_queues_bytes(message_limit), err) ||
         error_prefix(err, "the daemon can take no more clients"))) {
        return true;
    }
    struct iovec parts[] = {{&(uint8_t){REFUSED_WITH_REASON}, 1}, {err->message, strlen(err->message)}};
    sendmsg(socket_fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)}, MSG_NOSIGNAL);
    return false;
}

static channel *admit(int socket_fd, const listener_config *config, int experts_fd, error *err) {
    uid_t user = user_of(socket_fd);
    bool is_guest = false;
    for (size_t i = 0; i < config->guest_count; i++) is_guest |= config->guests[i] == user;
    int fds[HANDED_FDS] = {-1, is_trusted(user) ? experts_fd : -1};
    region queues = {0};
    bool ok = is_trusted(user) || is_guest || error_set(err, "--allow-user does not name user %u", user);
    if (!ok) send(socket_fd, &(uint8_t){REFUSED_USER}, 1, MSG_NOSIGNAL);
    ok = ok && create_queues(socket_fd, config->message_limit, &queues, &fds[QUEUES_FD], err) &&
         send_fds(socket_fd, fds, err);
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

const transport_kind shm_transport = {
    .scheme = "shm:",
    .check = check_path,
    .connect = shm_connect,
    .listen = shm_listen,
    .wait = shm_wait,
    .accept = shm_accept,
    .tell_pending = shm_tell_pending,
    .stop = shm_stop,
    .close_listener = shm_close_listener,
};
