/* Whether an open file still has the bytes that it was opened with.
 *
 * A write sets the modification time before any byte changes, so a check after a read vouches for that read. A writer
 * may put the old time back, as `cp -p` does. Only the status time shows that, and it also moves for a rename, a link
 * or a chmod, which change no byte. inotify tells the two apart; a file that it does not watch counts as written. */
#include "gguf/internal.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

/* Marks a shard whose events may have been missed. */
enum { UNSEEN_EVENTS = IN_Q_OVERFLOW };

struct write_watch {
    pthread_mutex_t lock;
    bool has_started;
    int fd;
    int ids[MOST_SHARDS];         /* inotify's watch descriptors */
    uint32_t events[MOST_SHARDS]; /* the union of each shard's event masks so far */
};

bool read_file_facts(int fd, gguf_file_facts *facts) {
    struct stat status;
    if (fstat(fd, &status)) return false;
    *facts = (gguf_file_facts){
        .device = status.st_dev,
        .inode = status.st_ino,
        .bytes = (uint64_t)status.st_size,
        .modified = status.st_mtim,
        .status_changed = status.st_ctim,
    };
    return true;
}

static bool is_same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

bool has_same_times(gguf_file_facts a, gguf_file_facts b) {
    return is_same_time(a.modified, b.modified) && is_same_time(a.status_changed, b.status_changed);
}

bool refuse_changed(const shard_file *s, error *err) {
    return error_set(err, "%s has changed since it was opened: restart to load it again", s->path);
}

write_watch *watch_create(error *err) {
    write_watch *w = alloc_zeroed(sizeof *w, err);
    if (!w) return NULL;
    w->fd = -1;
    pthread_mutex_init(&w->lock, NULL);
    return w;
}

void watch_destroy(write_watch *w) {
    if (!w) return;
    if (w->fd >= 0) close(w->fd);
    pthread_mutex_destroy(&w->lock);
    free(w);
}

/* Watching starts only at the first check: closing an inotify descriptor takes many milliseconds, and a program that
 * reads only the header should not pay them. A file whose status time has moved by then may have been written unseen.
 */
static void start_watching(const gguf *g, write_watch *w) {
    w->has_started = true;
    w->fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    for (uint32_t i = 0; i < g->shard_count; i++) {
        const shard_file *s = &g->shards[i];
        char open_file[32];
        snprintf(open_file, sizeof open_file, "/proc/self/fd/%d", s->fd);
        w->ids[i] = inotify_add_watch(w->fd, open_file, IN_MODIFY | IN_CLOSE_WRITE);
        gguf_file_facts now;
        if (w->ids[i] < 0 || !read_file_facts(s->fd, &now) ||
            !is_same_time(now.status_changed, s->opened.status_changed)) {
            w->events[i] = UNSEEN_EVENTS;
        }
    }
}

/* The watched paths are files, so no event is followed by a name. */
static uint32_t events_of(const gguf *g, uint32_t shard) {
    write_watch *w = g->watch;
    pthread_mutex_lock(&w->lock);
    if (!w->has_started) start_watching(g, w);
    struct inotify_event event;
    while (read(w->fd, &event, sizeof event) == sizeof event) {
        for (uint32_t i = 0; i < g->shard_count; i++) {
            if (event.wd == w->ids[i] || (event.mask & IN_Q_OVERFLOW)) w->events[i] |= event.mask;
        }
    }
    uint32_t events = w->events[shard];
    pthread_mutex_unlock(&w->lock);
    return events;
}

gguf_file_facts gguf_facts_at_opening(const gguf *g, uint32_t shard) {
    return g->shards[shard].opened;
}

bool gguf_check_shard(const gguf *g, uint32_t shard, gguf_file_facts *now, error *err) {
    const shard_file *s = &g->shards[shard];
    *now = s->opened;
    if (gguf_is_remote(g)) return true;
    if (!read_file_facts(s->fd, now)) return error_from_errno(err, "%s", s->path);

    uint32_t events = events_of(g, shard);
    if ((events & IN_MODIFY) || now->bytes != s->opened.bytes || !is_same_time(now->modified, s->opened.modified)) {
        return refuse_changed(s, err);
    }
    /* A write through a mapping gives no IN_MODIFY, only the IN_CLOSE_WRITE that any writer leaves. */
    bool may_be_written = events & (IN_CLOSE_WRITE | UNSEEN_EVENTS);
    if (may_be_written && !is_same_time(now->status_changed, s->opened.status_changed)) return refuse_changed(s, err);
    return true;
}

bool gguf_check_unchanged(const gguf *g, error *err) {
    for (uint32_t shard = 0; shard < g->shard_count; shard++) {
        if (!gguf_check_shard(g, shard, &(gguf_file_facts){0}, err)) return false;
    }
    return true;
}
