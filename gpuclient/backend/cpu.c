#include "backend/backend.h"

#include "cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct allocation {
    region memory;
    struct allocation *next;
} allocation;

typedef struct {
    backend base;
    allocation *allocations;
} cpu_backend;

static void *allocate(backend *b, uint64_t bytes, error *err) {
    cpu_backend *cpu = (cpu_backend *)b;
    allocation *a = alloc_zeroed(sizeof *a, err);
    if (!a || !region_map_private(&a->memory, bytes, err)) {
        free(a);
        return NULL;
    }
    a->next = cpu->allocations;
    cpu->allocations = a;
    return a->memory.data;
}

static void release(backend *b, void *memory) {
    for (allocation **link = &((cpu_backend *)b)->allocations; *link; link = &(*link)->next) {
        allocation *a = *link;
        if (a->memory.data != memory) continue;
        *link = a->next;
        region_unmap(&a->memory);
        free(a);
        return;
    }
}

static void destroy(backend *b) {
    cpu_backend *cpu = (cpu_backend *)b;
    while (cpu->allocations) release(b, cpu->allocations->memory.data);
    cpu_context_destroy(b->context);
    free(cpu);
}

static const uint8_t *pin(backend *b, uint8_t *memory, uint64_t bytes) {
    (void)b, (void)bytes;
    return memory;
}

static void copy(backend *b, queue on, void *to, const void *from, uint64_t bytes) {
    (void)b, (void)on;
    memcpy(to, from, bytes);
}

static void copy_small(backend *b, const small_copies *list) {
    (void)b;
    for (const small_copy *c = list->items; c < list->items + list->count; c++) memcpy(c->to, c->from, c->bytes);
    const table_changes *changes = &list->changes;
    if (!changes->table) return;
    for (uint32_t i = 0; i < *changes->count; i++) changes->table[changes->indices[i]] = changes->addresses[i];
}

static void order(backend *b, queue later, queue earlier) {
    (void)b, (void)later, (void)earlier;
}

static bool is_idle(backend *b, queue which) {
    (void)b, (void)which;
    return true;
}

static bool finish(backend *b, queue which, error *err) {
    (void)err;
    return is_idle(b, which);
}

static void sample_now(backend *b, const op_batch *batch, profile_totals *totals, const profile_sample *sample) {
    (void)b, (void)batch;
    add_sample(totals, sample, clock_now_ns(), true);
}

backend *backend_open_cpu(uint32_t thread_count, error *err) {
    cpu_backend *cpu = alloc_zeroed(sizeof *cpu, err);
    if (!cpu) return NULL;
    cpu->base = (backend){
        .context = cpu_context_create(cpu_best_level(), thread_count, err),
        .destroy = destroy,
        .allocate = allocate,
        .allocate_pinned = allocate,
        .release = release,
        .pin = pin,
        .copy = copy,
        .copy_small = copy_small,
        .order = order,
        .is_idle = is_idle,
        .finish = finish,
        .profile_sample = sample_now,
    };
    if (!cpu->base.context) {
        destroy(&cpu->base);
        return NULL;
    }
    cpu->base.ops = cpu_context_ops(cpu->base.context);
    snprintf(cpu->base.description, sizeof cpu->base.description, "CPU, %s, %u thread%s",
             cpu_level_name(cpu_best_level()), thread_count, thread_count == 1 ? "" : "s");
    return &cpu->base;
}
