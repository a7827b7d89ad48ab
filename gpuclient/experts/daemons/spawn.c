/* Starts the local daemon. */
#include "base/thread.h"
#include "experts/daemons/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RETRY_US = 2000 };

/* The expertd beside this program, so that the two are of one build; or else the one on PATH. */
static void find_daemon(char *path) {
    static const char name[] = "expertd";
    ssize_t size = readlink("/proc/self/exe", path, PATH_MAX - sizeof name);
    char *slash = size > 0 ? memrchr(path, '/', (size_t)size) : NULL;
    if (slash) memcpy(slash + 1, name, sizeof name);
    if (!slash || access(path, X_OK)) memcpy(path, name, sizeof name);
}

/* Our environment and `added`, less systemd's socket: the daemon's readiness is not the service's. Release with free.
 */
static char **daemon_environment(char *added, error *err) {
    static const char left_out[] = "NOTIFY_SOCKET=";
    size_t count = 0;
    while (environ[count]) count++;
    char **kept = alloc_array(count + 2, sizeof *kept, err);
    if (!kept) return NULL;
    kept[0] = added;
    for (size_t from = 0, to = 1; from < count; from++) {
        if (strncmp(environ[from], left_out, strlen(left_out)) != 0) kept[to++] = environ[from];
    }
    return kept;
}

/* The daemon gets the files that we have open, since their names may have passed to others. */
typedef struct {
    int fds[MOST_SHARDS]; /* copies, above the standard streams */
    uint32_t count;
    buffer variable;
} handed_shards;

static bool hand_over_shards(handed_shards *shards, const gguf *file, error *err) {
    buffer_printf(&shards->variable, "EXPERTD_SHARD_FDS=");
    for (uint32_t i = 0; i < gguf_shard_count(file); i++) {
        int fd = fcntl(gguf_shard_fd(file, i), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        if (fd < 0) return error_from_errno(err, "%s", gguf_shard_path(file, i));
        shards->fds[shards->count++] = fd;
        buffer_printf(&shards->variable, i ? ",%d" : "%d", fd);
    }
    return !shards->variable.failed || error_of_memory(err);
}

/* The daemon gets its own session and none of our streams: other clients may rely on it after we have gone. */
static bool spawn_with_shards(const remote_config *config, const char *endpoint, const handed_shards *shards,
                              int log_fd, pid_t *pid, error *err) {
    char path[PATH_MAX], threads[16];
    find_daemon(path);
    snprintf(threads, sizeof threads, "%d", config->thread_count ? (int)config->thread_count : -1);
    const char *model = gguf_shard_path(config->catalog->file, 0);
    const char *arguments[] = {path,
                               "-m",
                               model,
                               "--listen",
                               endpoint,
                               "-t",
                               threads,
                               "--exit-when-idle",
                               config->reads_directly ? "-dio" : NULL,
                               NULL};

    char **environment = daemon_environment(shards->variable.data, err);
    if (!environment) return false;
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, log_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, log_fd, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    for (uint32_t i = 0; i < shards->count; i++) {
        posix_spawn_file_actions_adddup2(&files, shards->fds[i], shards->fds[i]); /* which clears FD_CLOEXEC */
    }
    posix_spawnattr_init(&attributes);
    sigset_t none; /* this may be a thread that blocks signals */
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    errno = posix_spawnp(pid, path, &files, &attributes, (char *const *)arguments, environment);
    bool ok = !errno || error_from_errno(err, "starting %s", path);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    free(environment);
    return ok;
}

static bool spawn_daemon(const remote_config *config, const char *endpoint, int log_fd, pid_t *pid, error *err) {
    const gguf *file = config->catalog->file;
    handed_shards shards = {0};
    bool ok = gguf_check_unchanged(file, err) && hand_over_shards(&shards, file, err) &&
              spawn_with_shards(config, endpoint, &shards, log_fd, pid, err);
    for (uint32_t i = 0; i < shards.count; i++) close(shards.fds[i]);
    buffer_free(&shards.variable);
    return ok;
}

/* ---- A daemon that ends before we do is waited for, on a thread of its own, so that it leaves nothing behind. */

typedef struct {
    pid_t pid;
    char endpoint[];
} child;

static void *reap(void *argument) {
    child *c = argument;
    while (waitpid(c->pid, NULL, 0) < 0 && errno == EINTR) continue;
    endpoint_clear_stale(c->endpoint);
    free(c);
    return NULL;
}

static bool reap_later(pid_t pid, const char *endpoint, error *err) {
    child *c = alloc_zeroed(sizeof *c + strlen(endpoint) + 1, err);
    if (!c) return false;
    c->pid = pid;
    memcpy(c->endpoint, endpoint, strlen(endpoint));
    pthread_t thread;
    if (!thread_start(&thread, reap, c, err)) {
        free(c);
        return false;
    }
    pthread_detach(thread);
    return true;
}

/* Repeats the daemon's notices, and leaves its last line in `last`. */
static void relay_log(int log_fd, error *last) {
    char text[8192];
    ssize_t size = pread(log_fd, text, sizeof text - 1, 0);
    text[MAX(size, 0)] = 0;
    error_set(last, "the daemon ended while starting, and said nothing");
    for (char *rest = text; rest;) {
        const char *line = strsep(&rest, "\n");
        if (strncmp(line, "notice:", strlen("notice:")) == 0) log_line("%s", line);
        if (*line) error_set(last, "%s", line);
    }
}

/* A daemon that never listens is ended, since no other client can have come to rely on it. */
static channel *await_listening(const remote_config *config, const char *endpoint, pid_t pid, bool *has_ended,
                                error *err) {
    uint64_t deadline_ns = clock_now_ns() + config->timeout_ns;
    *has_ended = false;
    while (waitpid(pid, NULL, WNOHANG) == 0) {
        usleep(RETRY_US);
        bool is_absent, is_last_try = clock_now_ns() > deadline_ns;
        channel *link = channel_connect(endpoint, NULL, clock_now_ns() + config->timeout_ns, &is_absent, err);
        if (!is_absent) return link;
        if (is_last_try) {
            kill(pid, SIGKILL);
            error_set(err, "it was started, and did not listen within %.3g s (--experts-timeout)",
                      (double)config->timeout_ns / NS_PER_SECOND);
            return NULL;
        }
    }
    *has_ended = true;
    return NULL;
}

static channel *start_with_log(const remote_config *config, const char *endpoint, int log_fd, error *err) {
    pid_t pid;
    if (!spawn_daemon(config, endpoint, log_fd, &pid, err)) return NULL;
    bool has_ended;
    channel *link = await_listening(config, endpoint, pid, &has_ended, err);
    error last;
    relay_log(log_fd, &last);
    if (has_ended) {
        *err = last;
        return NULL;
    }
    if (reap_later(pid, endpoint, err)) return link;
    channel_close(link);
    return NULL;
}

static channel *start_and_connect(const remote_config *config, const char *endpoint, error *err) {
    int log_fd = memfd_create("expertd-log", MFD_CLOEXEC);
    if (log_fd < 0) {
        error_from_errno(err, "creating the daemon's log");
        return NULL;
    }
    channel *link = start_with_log(config, endpoint, log_fd, err);
    close(log_fd);
    return link;
}

channel *connect_or_start(const remote_config *config, const char *endpoint, error *err) {
    /* Clients take turns, on the model's own file, so that two of them never start two daemons. Without the lock the
     * second daemon would only refuse to start. */
    int model_fd = gguf_shard_fd(config->catalog->file, 0);
    uint64_t deadline_ns = clock_now_ns() + config->timeout_ns;
    while (flock(model_fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK && clock_now_ns() < deadline_ns) usleep(RETRY_US);

    bool is_absent;
    channel *link = channel_connect(endpoint, NULL, clock_now_ns() + config->timeout_ns, &is_absent, err);
    if (is_absent) link = start_and_connect(config, endpoint, err);
    flock(model_fd, LOCK_UN);
    return link;
}
