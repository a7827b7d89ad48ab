/* What both ends of shm: need of a Unix socket. */
#include "transport/shm/shm.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool shm_check_path(const char *path, error *err) {
    size_t longest = sizeof((struct sockaddr_un){0}.sun_path) - 1;
    if (*path && strlen(path) <= longest) return true;
    return error_set(err, "the socket's path must have 1 to %zu bytes, and '%s' has %zu", longest, path, strlen(path));
}

struct sockaddr_un shm_address_of(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    return address;
}

int shm_connect_socket(const char *path) {
    struct sockaddr_un address = shm_address_of(path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) == 0) return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

uid_t shm_peer_user(int socket_fd) {
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.uid;
}

bool shm_is_trusted(uid_t user) {
    return user == geteuid() || user == 0;
}
