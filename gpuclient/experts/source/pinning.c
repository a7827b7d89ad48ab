/* An index here is layer * expert_count + expert, which is also the experts' order in the mapping. */
#include "experts/source/pinning.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PIN_RANGE_BYTES GIB
/* Each refusal is slow, and may spoil later pinning, so the search for the last few experts is not worth it. */
#define LEAST_PIN_RANGE_BYTES (64 * MIB)

/* A step's misses are copied by a kernel, and fills and prefill's experts by the copy engine. */
typedef enum { BY_KERNEL, BY_COPY_ENGINE } copy_way;

static uint32_t index_count(const catalog *c) {
    return c->layer_count * c->expert_count;
}

/* 0 in a dense layer. */
static uint64_t expert_bytes(const catalog *c, uint32_t index) {
    return c->layers[index / c->expert_count].layout.bytes;
}

static uint8_t *mapped_expert(const pinning *p, uint32_t index) {
    const catalog *c = p->catalog;
    return p->mapping.data + catalog_host_offset(c, index / c->expert_count, index % c->expert_count);
}

/* Brings one expert to a slot that holds its opposite, and back. */
static bool read_back(pinning *p, uint32_t index, copy_way way, error *err) {
    backend *b = p->kernel.backend;
    uint64_t bytes = expert_bytes(p->catalog, index);
    const uint8_t *expected = mapped_expert(p, index);
    uint8_t *slot = p->kernel.slots[0], *seen = p->staging;

    for (uint64_t i = 0; i < bytes; i++) seen[i] = (uint8_t)~expected[i];
    b->copy(b, QUEUE_COPY, slot, seen, bytes);
    if (way == BY_KERNEL) {
        copy_kernel_list(&p->kernel, &p->addresses.host[index], 1);
        copy_kernel_queue(&p->kernel, bytes);
    } else {
        b->copy(b, QUEUE_COPY, slot, expected, bytes);
    }
    b->copy(b, QUEUE_COPY, seen, slot, bytes);
    if (!b->finish(b, QUEUE_COPY, err)) return false;
    if (memcmp(seen, expected, bytes) != 0) p->is_misread = true;
    return true;
}

/* A driver may accept pages that the device then reads as zeros. That sets is_misread, and is no failure. */
static bool check_range(pinning *p, uint32_t first, uint32_t end, error *err) {
    if (!p->kernel.backend->is_gpu) return true;
    uint32_t last = end - 1;
    while (!expert_bytes(p->catalog, first)) first++;
    while (!expert_bytes(p->catalog, last)) last--;
    bool has_run = read_back(p, first, BY_KERNEL, err) && read_back(p, last, BY_KERNEL, err) &&
                   read_back(p, last, BY_COPY_ENGINE, err);
    return has_run || error_prefix(err, "reading the daemon's pinned memory (--pin 0 may avoid this)");
}

static void list_addresses(pinning *p, uint32_t first, uint32_t end, const uint8_t *on_device) {
    for (uint32_t i = first; i < end; i++) {
        p->addresses.host[i] = on_device;
        on_device += expert_bytes(p->catalog, i);
    }
}

static void clear_addresses(pinning *p, uint32_t first, uint32_t end) {
    for (uint32_t i = first; i < end; i++) p->addresses.host[i] = NULL;
}

/* A range ends between experts, since no copy may span two registrations. Halving it after a refusal finds most of what
 * a limit such as WSL2's leaves. */
static bool pin_ranges(pinning *p, uint64_t wanted_bytes, error *err) {
    const catalog *c = p->catalog;
    backend *b = p->kernel.backend;
    uint64_t range_limit = MAX(PIN_RANGE_BYTES, c->largest_expert_bytes);
    for (uint32_t first = 0; first < index_count(c);) {
        uint64_t bytes = 0, room = MIN(range_limit, wanted_bytes - p->bytes);
        uint32_t end = first;
        while (end < index_count(c) && bytes + expert_bytes(c, end) <= room) {
            bytes += expert_bytes(c, end);
            end++;
        }
        if (!bytes) return true;

        uint8_t *start = p->mapping.data + p->bytes;
        const uint8_t *on_device = b->pin(b, start, bytes);
        if (!on_device) {
            if (bytes <= MIN(LEAST_PIN_RANGE_BYTES, wanted_bytes / 16)) return true;
            range_limit = bytes / 2;
            continue;
        }
        list_addresses(p, first, end, on_device);
        bool has_run = check_range(p, first, end, err);
        if (!has_run || p->is_misread) {
            b->release(b, start);
            clear_addresses(p, first, end);
            return has_run;
        }
        p->starts_range[first] = true;
        p->bytes += bytes;
        first = end;
    }
    return true;
}

/* Graphs, cuBLAS and copies to ordinary memory draw on the same limit later. The ballast keeps their share meanwhile,
 * and a system that cannot spare it has nothing for experts. */
static bool pin_beside_ballast(pinning *p, uint64_t wanted_bytes, error *err) {
    backend *b = p->kernel.backend;
    if (!b->is_gpu) return pin_ranges(p, wanted_bytes, err);
    region ballast;
    if (!region_map_private(&ballast, experts_ballast_bytes(p->catalog), err)) return false;
    bool has_room = b->pin(b, ballast.data, ballast.bytes) != NULL;
    bool ok = !has_room || pin_ranges(p, wanted_bytes, err);
    b->release(b, ballast.data);
    region_unmap(&ballast);
    return ok;
}

static void upload_addresses(const pinning *p) {
    backend *b = p->kernel.backend;
    b->copy(b, QUEUE_MAIN, p->addresses.device, p->addresses.host, sizeof *p->addresses.host * index_count(p->catalog));
}

bool pinning_begin(pinning *p, uint64_t wanted_bytes, error *err) {
    if (!p->mapping.data) return true;
    p->starts_range = alloc_array(index_count(p->catalog), sizeof *p->starts_range, err);
    if (!p->starts_range || !pin_beside_ballast(p, wanted_bytes, err)) return false;
    if (p->is_misread || p->bytes + p->catalog->largest_expert_bytes <= wanted_bytes) {
        log_line("notice: %s %s of the %s wanted be pinned; the other experts are staged or computed by the daemon",
                 p->is_misread ? "the card misreads the daemon's memory, which let only" : "the system let only",
                 size_format(p->bytes).text, size_format(wanted_bytes).text);
    }
    /* Both are precautions that may fail: against a stray write, and against page faults in the first tokens. */
    mprotect(p->mapping.data, p->mapping.bytes, PROT_READ);
    if (!p->kernel.backend->is_gpu) madvise(p->mapping.data, p->mapping.bytes, MADV_POPULATE_READ);
    upload_addresses(p);
    return true;
}

void pinning_end(pinning *p) {
    if (!p->starts_range) return;
    backend *b = p->kernel.backend;
    uint8_t *at = p->mapping.data;
    for (uint32_t i = 0; i < index_count(p->catalog); i++) {
        if (p->starts_range[i]) b->release(b, at);
        at += expert_bytes(p->catalog, i);
    }
    free(p->starts_range);
    clear_addresses(p, 0, index_count(p->catalog));
    upload_addresses(p);
    /* The mapping may be pinned again, and not every card can register memory that is read-only. */
    mprotect(p->mapping.data, p->mapping.bytes, PROT_READ | PROT_WRITE);
}
