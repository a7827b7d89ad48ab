/* Device memory, pinned memory, copies, and the checks on who may touch what.
 *
 * A device address is never used twice, and the gaps are poisoned, so AddressSanitizer sees overruns and stale
 * pointers. */
#include "emulator/internal.h"

#include <map>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

using namespace emulator;

namespace {

/* How far into a page an allocation starts. CUDA promises no more alignment than this. */
constexpr size_t SKEW = 256;

struct range {
    uint8_t *start;
    size_t bytes;
    uint8_t *on_device;
    bool is_registered, is_read_only;
    cost paid;

    bool holds(const void *at, size_t size) const {
        size_t offset = reinterpret_cast<uintptr_t>(at) - reinterpret_cast<uintptr_t>(start);
        return offset < bytes && size <= bytes - offset;
    }
};

/* By their start. Pinned memory is listed as the host sees it, and as the device does. */
using range_map = std::map<const void *, range>;
range_map allocations, pinned, mapped;
uint64_t space_used_bytes = GLOBAL_START;

const range *find(const range_map &ranges, const void *at) {
    auto after = ranges.upper_bound(at);
    return after != ranges.begin() && (--after)->second.holds(at, 1) ? &after->second : nullptr;
}

bool is_in_space(const void *at) {
    return range{space, SPACE_BYTES}.holds(at, 1);
}

void add_pinned(range r) {
    pinned[r.start] = r;
    r.start = r.on_device;
    mapped[r.start] = r;
}

/* Like CUDA, this waits for the device. */
bool remove_pinned(void *memory, bool is_registered, range *removed) {
    auto found = pinned.find(memory);
    if (found == pinned.end() || found->second.is_registered != is_registered) return false;
    finish_all_streams();
    *removed = found->second;
    give_back(removed->paid);
    mapped.erase(removed->on_device);
    pinned.erase(found);
    return true;
}

/* CUDA refuses a copy that starts in a range that it knows and runs out of it. */
bool can_copy(const void *at, size_t bytes) {
    for (const range_map *ranges : {&allocations, &pinned, &mapped}) {
        if (const range *r = find(*ranges, at)) return r->holds(at, bytes);
    }
    return !is_in_space(at);
}

/* A kernel too old to tell gives EINVAL for a read as well. */
bool is_writable(void *memory) {
    return madvise(memory, PAGE_BYTES, MADV_POPULATE_WRITE) == 0 ||
           madvise(memory, PAGE_BYTES, MADV_POPULATE_READ) != 0;
}

/* Whole pages are dropped, not written: one that is never used then costs no RAM, and no time in mprotect. */
void clear(void *memory, size_t bytes) {
    auto *start = static_cast<uint8_t *>(memory);
    size_t head = MIN(-reinterpret_cast<uintptr_t>(memory) % PAGE_BYTES, bytes), tail = (bytes - head) % PAGE_BYTES;
    size_t whole = bytes - head - tail;
    memset(start, 0, head);
    if (whole && madvise(start + head, whole, MADV_DONTNEED)) fault("madvise failed");
    memset(start + head + whole, 0, tail);
}

} // namespace

void emulator::map_space() {
    void *mapping = mmap(nullptr, SPACE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping, GLOBAL_START, PROT_READ | PROT_WRITE)) fault("no address space");
    space = static_cast<uint8_t *>(mapping);
    madvise(space, GLOBAL_START, MADV_NOHUGEPAGE); /* a fiber uses little of its stack */
}

/* mprotect walks every page, so it skips the long stretches that have been freed. */
void emulator::expose_device_memory(bool is_exposed) {
    constexpr ptrdiff_t LONGEST_GAP_BYTES = MIB;
    for (auto next = allocations.begin(); next != allocations.end();) {
        uint8_t *start = next->second.start - SKEW, *end = start;
        for (; next != allocations.end() && next->second.start - end < LONGEST_GAP_BYTES; ++next) {
            end = next->second.start + next->second.bytes;
        }
        if (mprotect(start, end - start, is_exposed ? PROT_READ | PROT_WRITE : PROT_NONE)) fault("mprotect failed");
    }
}

void emulator::check_device_range(const void *at, size_t bytes, const char *user) {
    const range *r = find(allocations, at);
    if (!r || !r->holds(at, bytes)) fault("%s was given %zu bytes at %p, which are not device memory", user, bytes, at);
}

reachable_range emulator::find_reachable_range(const void *at) {
    const range *r = find(is_in_space(at) ? allocations : mapped, at);
    return r ? reachable_range{r->start, r->bytes, !is_in_space(at), r->is_read_only} : reachable_range{};
}

void emulator::check_link_access(const void *at, size_t bytes, bool is_write) {
    if (reinterpret_cast<uintptr_t>(at) % bytes) fault("a kernel made a misaligned access of %zu bytes", bytes);
    if (is_in_space(at)) fault("a kernel used a global load on shared or local memory");
    const range *r = find(mapped, at);
    if (!r || !r->holds(at, bytes)) fault("a kernel touched host memory that is not pinned, at %p", at);
    if (is_write && r->is_read_only) fault("a kernel wrote to memory that is pinned read-only");
    if (!is_write) counts.link_bytes += bytes;
}

void emulator::check_addresses(const void *argument, size_t bytes) {
    /* Heaps, stacks and mappings lie above this, and a pair of small integers below. */
    constexpr uintptr_t LOWEST_ADDRESS = 0x500000000000;
    for (size_t offset = 0; offset < bytes; offset += sizeof(uintptr_t)) {
        uintptr_t word;
        memcpy(&word, static_cast<const uint8_t *>(argument) + offset, sizeof word);
        const void *at = reinterpret_cast<void *>(word);
        if (word < LOWEST_ADDRESS || word >> 47 || is_in_space(at) || find(mapped, at)) continue;
        if (msync(reinterpret_cast<void *>(word / PAGE_BYTES * PAGE_BYTES), PAGE_BYTES, MS_ASYNC) != 0) continue;
        fault("a kernel was given host memory that is not pinned, at %p", at);
    }
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    if (cudaError_t loss = context_status()) return loss;
    *total_bytes = settings.vram_bytes + settings.held_back_bytes;
    *free_bytes = settings.vram_bytes - MIN(counts.device_bytes, settings.vram_bytes);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
    if (cudaError_t loss = context_status()) return loss;
    if (bytes > SPACE_BYTES - space_used_bytes - 2 * PAGE_BYTES) return cudaErrorMemoryAllocation;
    cost paid = cost_of_allocation(bytes);
    if (!take(paid)) return cudaErrorMemoryAllocation;
    size_t span = ROUND_UP(SKEW + bytes, PAGE_BYTES) + PAGE_BYTES;
    uint8_t *pages = space + space_used_bytes, *start = pages + SKEW;
    space_used_bytes += span;
    ASAN_POISON_MEMORY_REGION(pages, SKEW);
    ASAN_POISON_MEMORY_REGION(start + bytes, span - SKEW - bytes);
    allocations[start] = {start, bytes, start, false, false, paid};
    counts.late_allocations += counts.live_graph_launches > 0;
    *memory = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
    auto found = allocations.find(memory);
    if (found == allocations.end()) return cudaErrorInvalidValue;
    finish_all_streams();
    range r = found->second;
    madvise(r.start - SKEW, SKEW + r.bytes, MADV_DONTNEED);
    ASAN_POISON_MEMORY_REGION(r.start, r.bytes);
    give_back(r.paid);
    allocations.erase(found);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
    if (cudaError_t loss = context_status()) return loss;
    cost paid = cost_of_pinning(bytes, false);
    if (!take(paid)) return cudaErrorMemoryAllocation;
    if (posix_memalign(memory, 256, bytes) != 0) {
        give_back(paid);
        return cudaErrorMemoryAllocation;
    }
    auto *start = static_cast<uint8_t *>(*memory);
    add_pinned({start, bytes, start, false, false, paid});
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    range r;
    if (!remove_pinned(memory, false, &r)) return cudaErrorInvalidValue;
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *memory, size_t bytes, unsigned flags) {
    auto *start = static_cast<uint8_t *>(memory);
    bool is_read_only = flags & cudaHostRegisterReadOnly;
    if (!bytes || (reinterpret_cast<uintptr_t>(memory) | bytes) % PAGE_BYTES) return cudaErrorInvalidValue;
    if (find(pinned, start) || pinned.lower_bound(start) != pinned.lower_bound(start + bytes)) {
        return cudaErrorHostMemoryAlreadyRegistered;
    }
    if (!is_read_only && !is_writable(memory)) return cudaErrorInvalidValue;
    if (cudaError_t loss = context_status()) return loss;
    cost paid = cost_of_pinning(bytes, true);
    if (!take(paid)) return cudaErrorMemoryAllocation;

    /* The device's address may differ from the host's, and for a shared mapping it can here too. */
    void *alias = settings.fault == driver_fault::MAPPING
                      ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                      : mremap(memory, 0, bytes, MREMAP_MAYMOVE);
    add_pinned({start, bytes, alias == MAP_FAILED ? start : static_cast<uint8_t *>(alias), true, is_read_only, paid});
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *memory) {
    range r;
    if (!remove_pinned(memory, true, &r)) return cudaErrorHostMemoryNotRegistered;
    if (r.on_device != r.start) munmap(r.on_device, r.bytes);
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *memory, unsigned) {
    const range *r = find(pinned, memory);
    if (!r) return cudaErrorInvalidValue;
    *on_device = r->on_device + (static_cast<uint8_t *>(memory) - r->start);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory) {
    bool is_pinned = find(pinned, memory) || find(mapped, memory);
    attributes->type = is_in_space(memory) ? cudaMemoryTypeDevice
                       : is_pinned         ? cudaMemoryTypeHost
                                           : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    check_device_range(memory, bytes, "cudaMemsetAsync");
    return queue_work(stream, [=] {
        if (value) {
            memset(memory, value, bytes);
        } else {
            clear(memory, bytes);
        }
    });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    if (!can_copy(to, bytes) || !can_copy(from, bytes)) return cudaErrorInvalidValue;
    bool is_upload = is_in_space(to) && !is_in_space(from), is_download = is_in_space(from) && !is_in_space(to);
    return queue_work(stream, [=] {
        if (is_upload) counts.link_bytes += bytes;
        counts.main_uploads += is_upload && has_launched_graph(stream);
        counts.main_downloads += is_download && has_launched_graph(stream);
        memcpy(to, from, bytes);
    });
}
