/* The client's end of shm:. It connects, checks whose daemon it has reached, and takes the memory that is handed over.
 */
#include "transport/shm/shm.h"

#include <errno.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* In a folder such as /tmp, anyone could have taken the name before the daemon that was meant. */
static bool check_owner(int socket_fd, const char *path, error *err) {
    struct sockaddr_un copy = shm_address_of(path);
    struct stat folder;
    uid_t owner = shm_peer_user(socket_fd);
    if (shm_is_trusted(owner) || geteuid() == 0) return true;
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
    fd_control_message control;
    struct msghdr message = {.msg_iov = &(struct iovec){&version, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    *is_absent = recvmsg(socket_fd, &message, MSG_CMSG_CLOEXEC) != 1;
    if (*is_absent) return error_closed(err);

    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        memcpy(fds, CMSG_DATA(header), MIN(header->cmsg_len - CMSG_LEN(0), HANDED_FDS * sizeof(int)));
    }
    if (version == SHM_REFUSED_USER) return error_not_admitted(err);
    if (version == SHM_REFUSED_WITH_REASON) return receive_reason(socket_fd, err);
    if (version != SHM_LAYOUT_VERSION) {
        return error_set(err, "it speaks shm version %u, and this program version %d", version, SHM_LAYOUT_VERSION);
    }
    if (message.msg_flags & MSG_CTRUNC) {
        error_set(err, "the descriptors of its memory could not be taken");
        return error_add_limit(err, LIMIT_OPEN_FILES);
    }
    return fds[QUEUES_FD] >= 0 || error_set(err, "it handed over no memory");
}

channel *shm_connect(const char *path, const shared_key *key, uint64_t deadline_ns, bool *is_absent, error *err) {
    (void)key;
    int socket_fd = shm_connect_socket(path);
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
    int fds[HANDED_FDS] = {-1, -1};
    region queues = {0};
    bool ok = check_owner(socket_fd, path, err) && wait_readable(socket_fd, deadline_ns, err) &&
              receive_fds(socket_fd, fds, is_absent, err) && region_map_shared(&queues, fds[QUEUES_FD], err);
    if (fds[QUEUES_FD] >= 0) close(fds[QUEUES_FD]);
    if (ok) return shm_channel_create(socket_fd, queues, fds[EXPERTS_FD], false, err);
    if (fds[EXPERTS_FD] >= 0) close(fds[EXPERTS_FD]);
    close(socket_fd);
    return NULL;
}
