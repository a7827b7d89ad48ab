/* Plumbing that both programs share. Any thread may call these, unless a section says otherwise. */
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(n, unit) (((n) + (unit)-1) / (unit))
#define ROUND_UP(n, unit) (DIVIDE_UP(n, unit) * (unit))

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define PAGE_BYTES ((uint64_t)4096)

/* ---- Errors and the log. A message is one line: control characters in it are replaced. */

typedef struct {
    char message[1024];
} error;

/* All three return false, for `return error_set(...)`. */
bool error_set(error *err, const char *format, ...) PRINTF_LIKE(2);
bool error_from_errno(error *err, const char *format, ...) PRINTF_LIKE(2);
bool error_prefix(error *err, const char *format, ...) PRINTF_LIKE(2);

/* A line on standard error. */
void log_line(const char *format, ...) PRINTF_LIKE(1);
/* Later lines are appended to the file as well. Call it before any other thread starts. */
bool log_copy_to(const char *path, error *err);

/* ---- Allocation. Release with free. */

void *alloc_zeroed(size_t bytes, error *err);
void *alloc_array(size_t count, size_t item_bytes, error *err);

/* Hands out consecutive 256-byte aligned parts of one block. With a NULL `base` an arena only measures, and its
 * addresses must not be dereferenced: code that lays memory out runs once that way, and again on a block of
 * `peak_bytes`. */
typedef struct {
    void *base;
    uint64_t used_bytes, peak_bytes;
} arena;

void *arena_take(arena *a, uint64_t count, uint64_t item_bytes);

/* ---- Bytes. */

/* Borrowed, and not terminated. Print with "%.*s" and SLICE_ARGS. */
typedef struct {
    const char *data;
    size_t size;
} slice;

#define SLICE_ARGS(s) (int)MIN((s).size, (size_t)200), (s).data

slice slice_of(const char *string);
bool slice_is(slice s, const char *string);

/* Grows as needed, from all zeros. `data` is NULL or terminated. After a failed allocation appends do nothing, so
 * check `failed` once at the end. */
typedef struct {
    char *data;
    size_t size, capacity;
    bool failed;
} buffer;

void buffer_append(buffer *b, const void *bytes, size_t size);
void buffer_printf(buffer *b, const char *format, ...) PRINTF_LIKE(2);
/* Appends a whole file, or standard input for a NULL path. Refuses more than `limit_bytes`. */
bool buffer_read_file(buffer *b, const char *path, size_t limit_bytes, error *err);
/* Appends `word`, quoted for Bash if it needs quoting. */
void buffer_append_shell_word(buffer *out, const char *word);
void buffer_free(buffer *b);

/* ---- Words, numbers and sizes as people read and type them. */

typedef struct {
    char text[24];
} size_text;

/* "1.5 MiB". The result lives to the end of the calling expression. */
size_text size_format(uint64_t bytes);

/* All four ignore case, and blanks around the text. */
bool is_blank_text(const char *text);
/* The index of `text` among `words`, which `|` separates; or -1. */
int find_typed_word(const char *words, const char *text);
bool parse_integer(const char *text, int64_t least, int64_t most, int64_t *out);
/* "7.5G", "512 MiB", "4096": always in powers of 1024. */
bool parse_size(const char *text, uint64_t *bytes);

/* ---- Time, and waiting without sleeping. */

#define NS_PER_MS ((uint64_t)1000000)
#define NS_PER_SECOND ((uint64_t)1000000000)

uint64_t clock_now_ns(void);
double clock_seconds_since(uint64_t start_ns);

/* Start from all zeros. */
typedef struct {
    uint32_t turns;
    uint64_t start_ns;
    uint64_t pause_ns; /* optional: how long to keep the core before the first yield */
} spinner;

/* One turn of a busy wait: a pause at first, later a yield, since pools may share cores. False once the wait has lasted
 * so long that no generation can be running, and the caller should sleep. */
bool spinner_turn(spinner *s);

/* ---- Seeded random numbers (SplitMix64). Any value is a valid state. */

uint64_t random_next(uint64_t *state);
/* Uniform in [0, 1). */
double random_fraction(uint64_t *state);

/* ---- Mapped memory. All zeros is an unmapped region. */

typedef struct {
    uint8_t *data;
    uint64_t bytes;
} region;

/* Zeroed and resident, in huge pages where the kernel gives them. */
bool region_map_private(region *r, uint64_t bytes, error *err);
/* A memfd of sealed size. The caller closes `*fd`. */
bool region_create_shared(region *r, int *fd, const char *name, uint64_t bytes, error *err);
/* Maps a peer's memfd, and refuses one that could shrink under us. */
bool region_map_shared(region *r, int fd, error *err);
/* Asks for the huge pages that start in [from, to) of a shared region, which is cheapest before they are written.
 * Returns how many bytes became huge pages. */
uint64_t region_take_huge_pages(region r, uint64_t from, uint64_t to);
/* Keeps the region in RAM, or fails naming `ulimit -l`. */
bool region_lock(region r, error *err);
/* As region_lock, but each page becomes resident only when it is first touched. */
bool region_lock_when_touched(region r, error *err);
/* The message for a failure to lock `bytes`: errno, and the limit on locked memory. Returns false. */
bool error_from_locking(error *err, uint64_t bytes);
void region_unmap(region *r);

/* ---- What this process may use, with its cgroup's limits counted. */

uint32_t host_cpu_count(void);
/* How much more unreclaimable memory the process can take. `why` says which limit sets that. */
uint64_t host_available_bytes(error *why);
/* Fails, naming the limit, when `bytes` more of unreclaimable memory would get the process killed. */
bool host_check_memory(uint64_t bytes, error *err);
/* The process's resident memory that no file or other process backs. */
uint64_t host_anonymous_bytes(void);
/* The most address space that the process has had mapped. */
uint64_t host_peak_mapped_bytes(void);
bool host_is_wsl(void);

/* ---- The limits that `ulimit` sets. */

typedef enum { LIMIT_OPEN_FILES, LIMIT_FILE_SIZE, LIMIT_ADDRESS_SPACE, LIMIT_DATA, LIMIT_THREADS } process_limit;

/* Call it from main. A write past `ulimit -f` then fails with EFBIG, instead of killing the process. */
void limits_fail_softly(void);
/* UINT64_MAX when unlimited. */
uint64_t limit_value(process_limit which);
/* Whether the process can take that many more descriptors, threads or bytes. Ask before calling a library that aborts
 * when it cannot have them. */
bool limits_check_descriptors(uint32_t count, error *err);
bool limits_check_threads(uint32_t count, error *err);
bool limits_check_memory(uint64_t bytes, error *err);

/* Appends the limit and its value to the message, unless it is unlimited or named already. This and the next four
 * return false. */
bool error_add_limit(error *err, process_limit which);
/* Appends the limits that can cause the errno `code`. error_from_errno does this itself. */
bool error_add_limits_of(error *err, int code);
/* Appends the limit on address space if the process has come close to it. For main, since a library seldom says why it
 * failed. */
bool error_add_near_limits(error *err);
/* The whole message for a failed pthread_create. */
bool error_of_thread(error *err);
/* The whole message for a failed allocation. */
bool error_of_memory(error *err);

/* Descriptors that are opened only to reserve them, until they are released. Start from all zeros. */
typedef struct {
    int fds[16];
    uint32_t count;
} held_descriptors;

bool descriptors_hold(held_descriptors *held, uint32_t count, error *err);
void descriptors_release(held_descriptors *held);

/* ---- Status messages to systemd. They do nothing unless NOTIFY_SOCKET is set. */

void notify_ready(void);
void notify_stopping(void);

/* ---- A progress bar on standard error; a few plain lines when that is no terminal. One thread at a time. */

typedef struct {
    const char *label;
    uint64_t total_bytes, done_bytes, start_ns, drawn_ns;
} progress;

progress progress_begin(const char *label, uint64_t total_bytes);
void progress_add(progress *p, uint64_t bytes);

/* ---- A pool of spinning workers. One thread at a time calls thread_pool_run, and works too. */

typedef struct thread_pool thread_pool;
typedef void thread_pool_task(const void *argument, uint32_t index);

thread_pool *thread_pool_create(uint32_t thread_count, error *err);
void thread_pool_destroy(thread_pool *p);
uint32_t thread_pool_size(const thread_pool *p);
/* Calls `task` for each index below `count`, in any order, and returns when all have finished. */
void thread_pool_run(thread_pool *p, thread_pool_task *task, const void *argument, uint32_t count);

#ifdef __cplusplus
}
#endif
