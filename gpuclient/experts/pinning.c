/* Registers the experts' home with the device: as much as is wanted, as leaves the system room, and as reads right. */
#include "experts/internal.h"

#include <string.h>
#include <sys/mman.h>

#define PIN_RANGE_BYTES GIB
/* Each refusal is slow, and may spoil later pinning, so the search for the last few experts is not worth it. */
#define LEAST_PIN_RANGE_BYTES (64 * MIB)
#define BALLAST_BYTES (256 * MIB)

uint64_t experts_ballast_bytes(const catalog *c) {
    return ROUND_UP(MIN(BALLAST_BYTES, c->host_bytes / 8), PAGE_BYTES);
}

/* Experts in the order of their home: index = layer * expert_count + expert. */
static uint64_t expert_bytes(const catalog *c, uint32_t index) {
    return c->layers[index / c->expert_count].layout.bytes;
}

/* Brings one expert to a landing slot, by a kernel as a step does or by the copy engine as a prompt does, and back. */
static bool read_back(experts *x, uint32_t index, bool by_kernel, bool *is_right, error *err) {
    backend *b = x->backend;
    uint32_t layer = index / x->catalog->expert_count, expert = index % x->catalog->expert_count;
    uint64_t bytes = expert_bytes(x->catalog, index);
    const uint8_t *host_address = x->host_experts.data + catalog_host_offset(x->catalog, layer, expert);
    const slot_pool *p = &x->pools[x->pool_of[layer]];
    uint8_t *slot = slot_address(p, p->ring_slots[0]), *seen = x->pinned.transfer_staging;

    for (uint64_t i = 0; i < bytes; i++) seen[i] = (uint8_t)~host_address[i];
    b->copy(b, QUEUE_COPY, slot, seen, bytes);
    if (by_kernel) {
        list_landing_copies(x, layer, expert, 1);
        queue_landing_copies(x, layer);
    } else {
        b->copy(b, QUEUE_COPY, slot, host_address, bytes);
    }
    b->copy(b, QUEUE_COPY, seen, slot, bytes);
    if (!b->finish(b, QUEUE_COPY, err)) return false;
    *is_right = *is_right && memcmp(seen, host_address, bytes) == 0;
    return true;
}

/* A driver may accept pages that the device then reads as zeros. */
static bool check_range(experts *x, uint32_t first, uint32_t end, bool *is_right, error *err) {
    *is_right = true;
    if (!x->backend->is_gpu) return true;
    while (!expert_bytes(x->catalog, first)) first++;
    while (!expert_bytes(x->catalog, end - 1)) end--;
    bool has_run = read_back(x, first, true, is_right, err) && read_back(x, end - 1, true, is_right, err) &&
                   read_back(x, end - 1, false, is_right, err);
    return has_run || error_prefix(err, "reading the daemon's pinned memory (--pin 0 may avoid this)");
}

/* A range ends between experts, since no copy may span two registrations. Halving it after a refusal finds most of what
 * a limit such as WSL2's leaves. */
static bool pin_ranges(experts *x, uint64_t wanted_bytes, bool *is_right, error *err) {
    const catalog *c = x->catalog;
    uint64_t *pinned = &x->stats.pinned_bytes, range_limit = MAX(PIN_RANGE_BYTES, c->largest_expert_bytes);
    for (uint32_t first = 0, count = c->layer_count * c->expert_count; first < count;) {
        uint64_t bytes = 0, room = MIN(range_limit, wanted_bytes - *pinned);
        uint32_t end = first;
        while (end < count && bytes + expert_bytes(c, end) <= room) bytes += expert_bytes(c, end++);
        if (!bytes) return true;
        uint8_t *start = x->host_experts.data + *pinned;
        const uint8_t *address = x->backend->pin(x->backend, start, bytes);
        if (!address) {
            if (bytes <= MIN(LEAST_PIN_RANGE_BYTES, wanted_bytes / 16)) return true;
            range_limit = bytes / 2;
            continue;
        }
        for (uint32_t i = first; i < end; address += expert_bytes(c, i++)) x->pinned.tables.host_addresses[i] = address;
        bool has_run = check_range(x, first, end, is_right, err);
        if (!has_run || !*is_right) {
            x->backend->release(x->backend, start);
            for (uint32_t i = first; i < end; i++) x->pinned.tables.host_addresses[i] = NULL;
            return has_run;
        }
        x->starts_pin[first] = true;
        *pinned += bytes;
        first = end;
    }
    return true;
}

/* Graphs, cuBLAS and copies to ordinary memory draw on the same limit later. The ballast keeps their share meanwhile,
 * and a system that cannot spare it has nothing for experts. */
static bool pin_beside_ballast(experts *x, uint64_t wanted_bytes, bool *is_right, error *err) {
    backend *b = x->backend;
    if (!b->is_gpu) return pin_ranges(x, wanted_bytes, is_right, err);
    region ballast;
    if (!region_map_private(&ballast, experts_ballast_bytes(x->catalog), err)) return false;
    bool ok = !b->pin(b, ballast.data, ballast.bytes) || pin_ranges(x, wanted_bytes, is_right, err);
    b->release(b, ballast.data);
    region_unmap(&ballast);
    return ok;
}

static void publish_host_addresses(experts *x) {
    size_t table_bytes = sizeof(uint8_t *) * x->catalog->layer_count * x->catalog->expert_count;
    x->backend->copy(x->backend, QUEUE_MAIN, x->device.host_addresses, x->pinned.tables.host_addresses, table_bytes);
    if (x->config.reads_in_place) memcpy(x->pinned.tables.cached, x->pinned.tables.host_addresses, table_bytes);
    x->is_cached_table_stale = true;
}

bool pin_host_experts(experts *x, error *err) {
    const catalog *c = x->catalog;
    if (x->config.pin_bytes && !fleet_map_experts(x->daemons, &x->host_experts, err)) return false;
    if (!x->host_experts.data) return true;

    uint64_t wanted_bytes = MIN(x->config.pin_bytes, c->host_bytes);
    bool is_right = true;
    if (!pin_beside_ballast(x, wanted_bytes, &is_right, err)) return false;
    x->stats.is_misread = !is_right;
    if (!is_right || x->stats.pinned_bytes + c->largest_expert_bytes <= wanted_bytes) {
        log_line("notice: %s %s of the %s wanted be pinned; the other experts are staged or computed by the daemon",
                 is_right ? "the system let only" : "the card misreads the daemon's memory, which let only",
                 size_format(x->stats.pinned_bytes).text, size_format(wanted_bytes).text);
    }
    /* Both are precautions that may fail: against a stray write, and against page faults in the first tokens. */
    mprotect(x->host_experts.data, x->host_experts.bytes, PROT_READ);
    if (!x->backend->is_gpu) madvise(x->host_experts.data, x->host_experts.bytes, MADV_POPULATE_READ);
    publish_host_addresses(x);
    return true;
}

void unpin_host_experts(experts *x) {
    const catalog *c = x->catalog;
    uint8_t *at = x->host_experts.data;
    for (uint32_t i = 0; at && i < c->layer_count * c->expert_count; at += expert_bytes(c, i++)) {
        if (x->starts_pin[i]) x->backend->release(x->backend, at);
        x->starts_pin[i] = false;
        x->pinned.tables.host_addresses[i] = NULL;
    }
    x->host_experts = (region){0};
    x->stats.pinned_bytes = 0;
    publish_host_addresses(x);
}
