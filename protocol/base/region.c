#include "base/base.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES (2 * MIB)
/* A mapping must leave this much under `ulimit -v`, for libraries that abort when malloc fails. */
#define SLACK_BYTES (32 * MIB)

enum { ADVICE_COLLAPSE = 25 }; /* MADV_COLLAPSE of Linux 6.1, which glibc 2.36 does not name */

/* Maps at a huge page's boundary, or else the kernel would map a memfd's huge pages as small ones. */
static bool region_map(region *r, uint64_t bytes, int flags, int fd, error *err) {
    uint64_t length = ROUND_UP(bytes, PAGE_BYTES);
    uint8_t *reserved = mmap(NULL, length + SLACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reserved == MAP_FAILED) return error_from_errno(err, "mapping %s", size_format(bytes).text);
    uint64_t lead = -(uintptr_t)reserved % HUGE_PAGE_BYTES;
    uint8_t *data = reserved + lead;
    if (mmap(data, bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0) == MAP_FAILED) {
        error_from_errno(err, "mapping %s", size_format(bytes).text);
        munmap(reserved, length + SLACK_BYTES);
        return false;
    }
    if (lead) munmap(reserved, lead);
    munmap(data + length, SLACK_BYTES - lead);
    madvise(data, bytes, MADV_HUGEPAGE); /* advice: the kernel may have none to give */
    *r = (region){.data = data, .bytes = bytes};
    return true;
}

bool region_map_private(region *r, uint64_t bytes, error *err) {
    if (!region_map(r, MAX(bytes, 1), MAP_PRIVATE | MAP_ANONYMOUS, -1, err)) return false;
    for (uint64_t at = 0; at < bytes; at += PAGE_BYTES) ((volatile uint8_t *)r->data)[at] = 0;
    return true;
}

/* No write seal: it would force clients' mappings to be read-only, which CUDA cannot pin. */
bool region_create_shared(region *r, int *fd, const char *name, uint64_t bytes, error *err) {
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0 || ftruncate(*fd, (off_t)bytes) || fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
        return error_from_errno(err, "creating %s of shared memory", size_format(bytes).text);
    }
    return region_map(r, bytes, MAP_SHARED, *fd, err);
}

bool region_map_shared(region *r, int fd, error *err) {
    struct stat status;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status)) {
        return error_set(err, "the shared memory that was handed over is not sealed against shrinking");
    }
    return region_map(r, (uint64_t)status.st_size, MAP_SHARED, fd, err);
}

/* Most kernels are set to ignore MADV_HUGEPAGE on shared memory, but on request they collapse a range that has at least
 * one page. The huge page goes to that page's NUMA node. Interleaving puts every range's first page on the same node,
 * so the page that is touched is a random one. */
uint64_t region_take_huge_pages(region r, uint64_t from, uint64_t to) {
    uint64_t bytes = 0;
    for (uint64_t at = ROUND_UP(from, HUGE_PAGE_BYTES); at < to && at + HUGE_PAGE_BYTES <= r.bytes;
         at += HUGE_PAGE_BYTES) {
        uint64_t seed = at;
        uint64_t touched = at + random_next(&seed) % HUGE_PAGE_BYTES;
        (void)((volatile uint8_t *)r.data)[touched];
        if (madvise(r.data + at, HUGE_PAGE_BYTES, ADVICE_COLLAPSE) == 0) bytes += HUGE_PAGE_BYTES;
    }
    return bytes;
}

bool error_from_locking(error *err, uint64_t bytes) {
    error_from_errno(err, "locking %s in RAM", size_format(bytes).text);
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    return error_set(err, "%s; the limit on locked memory (ulimit -l) is %s", err->message,
                     limit.rlim_cur == RLIM_INFINITY ? "unlimited" : size_format(limit.rlim_cur).text);
}

/* Always mlock2, since sanitizers make mlock do nothing. */
static bool lock(region r, unsigned flags, error *err) {
    if (r.bytes && mlock2(r.data, r.bytes, flags)) return error_from_locking(err, r.bytes);
    return true;
}

bool region_lock(region r, error *err) {
    return lock(r, 0, err);
}

bool region_lock_when_touched(region r, error *err) {
    return lock(r, MLOCK_ONFAULT, err);
}

void region_unmap(region *r) {
    if (r->data) munmap(r->data, r->bytes);
    *r = (region){0};
}
