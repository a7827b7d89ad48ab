#include "transport/shm/lock.h"

#include "transport/shm/shm.h"
#include "transport/transport.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PROBE_PERIOD_US = 5000 };

typedef struct {
    char text[PATH_MAX];
} lock_path;

static lock_path lock_path_of(const char *path) {
    lock_path lock;
    snprintf(lock.text, sizeof lock.text, "%s.lock", path);
    return lock;
}

/* A holder removes the file before it lets go, so a lock that was won on a removed file is worth nothing. */
static int take(const char *path, int open_flags) {
    for (;;) {
        int fd = open(lock_path_of(path).text, O_RDWR | O_CLOEXEC | O_NOFOLLOW | open_flags, 0600);
        if (fd < 0) return -1;
        struct stat status;
        bool is_held = flock(fd, LOCK_EX | LOCK_NB) == 0 && fstat(fd, &status) == 0;
        if (is_held && status.st_nlink) return fd;
        int cause = errno;
        close(fd);
        errno = cause;
        if (!is_held) return -1;
    }
}

int socket_lock_take(const char *path) {
    int fd = take(path, O_CREAT);
    if (fd >= 0) socket_lock_tell(fd, UNSETTLED_BYTES);
    return fd;
}

/* An empty file reads as 0, which is the best answer when the figure cannot be written. */
void socket_lock_tell(int lock_fd, uint64_t pending_bytes) {
    if (pwrite(lock_fd, &pending_bytes, sizeof pending_bytes, 0) != sizeof pending_bytes) (void)!ftruncate(lock_fd, 0);
}

void socket_lock_release(const char *path, int lock_fd) {
    unlink(lock_path_of(path).text);
    close(lock_fd);
}

/* Whether the lock is held. A lock that we may not open is another user's, whose daemon is assumed to be running. */
static bool probe(const char *path, uint64_t *pending_bytes) {
    *pending_bytes = 0;
    int fd = open(lock_path_of(path).text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0) return errno == EACCES;
    bool is_claimed = flock(fd, LOCK_SH | LOCK_NB) != 0;
    if (!is_claimed || pread(fd, pending_bytes, sizeof *pending_bytes, 0) != sizeof *pending_bytes) *pending_bytes = 0;
    close(fd);
    return is_claimed;
}

bool shm_is_claimed(const char *path, uint64_t deadline_ns, uint64_t *pending_bytes) {
    while (probe(path, pending_bytes)) {
        if (*pending_bytes != UNSETTLED_BYTES) return true;
        if (clock_now_ns() >= deadline_ns) {
            *pending_bytes = 0;
            return true;
        }
        usleep(PROBE_PERIOD_US);
    }
    return false;
}

void endpoint_clear_stale(const char *endpoint) {
    if (!endpoint_is_local(endpoint)) return;
    const char *path = endpoint + strlen("shm:");
    int lock_fd = take(path, 0);
    if (lock_fd < 0) return;
    struct stat status;
    if (lstat(path, &status) == 0 && S_ISSOCK(status.st_mode)) unlink(path);
    socket_lock_release(path, lock_fd);
}
