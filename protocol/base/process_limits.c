/* The limits that `ulimit` sets. A call that meets one fails with an errno that names none of them. */
#include "base/base.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* More than a library asks for at once: a thread's stack, or one of malloc's arenas. */
#define NEAR_LIMIT_BYTES (256 * MIB)

static const struct {
    int resource;
    const char *subject;
    bool is_in_bytes;
} limits[] = {
    [LIMIT_OPEN_FILES] = {RLIMIT_NOFILE, "open files (ulimit -n)", false},
    [LIMIT_FILE_SIZE] = {RLIMIT_FSIZE, "a file's size (ulimit -f)", true},
    [LIMIT_ADDRESS_SPACE] = {RLIMIT_AS, "address space (ulimit -v)", true},
    [LIMIT_DATA] = {RLIMIT_DATA, "private memory (ulimit -d)", true},
    [LIMIT_THREADS] = {RLIMIT_NPROC, "this user's threads (ulimit -u)", false},
};

void limits_fail_softly(void) {
    signal(SIGXFSZ, SIG_IGN);
}

uint64_t limit_value(process_limit which) {
    struct rlimit limit;
    if (getrlimit(limits[which].resource, &limit) || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
    return limit.rlim_cur;
}

bool error_add_limit(error *err, process_limit which) {
    uint64_t value = limit_value(which);
    const char *subject = limits[which].subject;
    if (value == UINT64_MAX || strstr(err->message, subject)) return false;
    if (limits[which].is_in_bytes) {
        return error_set(err, "%s; the limit on %s is %s", err->message, subject, size_format(value).text);
    }
    return error_set(err, "%s; the limit on %s is %" PRIu64, err->message, subject, value);
}

bool error_add_limits_of(error *err, int code) {
    if (code == EMFILE) error_add_limit(err, LIMIT_OPEN_FILES);
    if (code == EFBIG) error_add_limit(err, LIMIT_FILE_SIZE);
    if (code == ENOMEM) {
        error_add_limit(err, LIMIT_ADDRESS_SPACE);
        error_add_limit(err, LIMIT_DATA);
    }
    return false;
}

bool error_add_near_limits(error *err) {
    if (host_peak_mapped_bytes() + NEAR_LIMIT_BYTES > limit_value(LIMIT_ADDRESS_SPACE)) {
        error_add_limit(err, LIMIT_ADDRESS_SPACE);
    }
    return false;
}

bool error_of_memory(error *err) {
    error_set(err, "out of memory");
    return error_add_limits_of(err, ENOMEM);
}

bool error_of_thread(error *err) {
    error_set(err, "a thread could not be started");
    error_add_limits_of(err, ENOMEM); /* for its stack */
    return error_add_limit(err, LIMIT_THREADS);
}

bool descriptors_hold(held_descriptors *held, uint32_t count, error *err) {
    while (held->count < MIN(count, COUNT_OF(held->fds))) {
        int fd = eventfd(0, EFD_CLOEXEC);
        if (fd < 0) {
            error_from_errno(err, "too few descriptors are left");
            descriptors_release(held);
            return false;
        }
        held->fds[held->count++] = fd;
    }
    return true;
}

void descriptors_release(held_descriptors *held) {
    while (held->count) close(held->fds[--held->count]);
}

bool limits_check_descriptors(uint32_t count, error *err) {
    held_descriptors held = {0};
    bool ok = descriptors_hold(&held, count, err);
    descriptors_release(&held);
    return ok;
}

bool limits_check_memory(uint64_t bytes, error *err) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return error_from_errno(err, "less than %s is left", size_format(bytes).text);
    munmap(memory, bytes);
    return true;
}

/* Keeps a thread alive until the caller unlocks `mutex`, so that all the threads exist at once. */
static void *wait_for_unlock(void *mutex) {
    pthread_mutex_lock(mutex);
    pthread_mutex_unlock(mutex);
    return NULL;
}

bool limits_check_threads(uint32_t count, error *err) {
    pthread_t *threads = alloc_array(count, sizeof *threads, err);
    if (!threads) return false;
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    uint32_t started_count = 0;
    pthread_mutex_lock(&mutex);
    while (started_count < count && pthread_create(&threads[started_count], NULL, wait_for_unlock, &mutex) == 0) {
        started_count++;
    }
    pthread_mutex_unlock(&mutex);
    for (uint32_t i = 0; i < started_count; i++) pthread_join(threads[i], NULL);
    pthread_mutex_destroy(&mutex);
    free(threads);
    return started_count == count || error_of_thread(err);
}
