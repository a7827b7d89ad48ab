/* The arena, and the limits on memory, steps and depth. */
#include "text/jinja/machine.h"

#include "base/meter.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* AddressSanitizer sees an overrun only when each object has a block of its own. */
#ifdef __SANITIZE_ADDRESS__
enum { CHUNK_BYTES = 8 };
#else
enum { CHUNK_BYTES = 32768 };
#endif

typedef struct chunk {
    struct chunk *next;
    char bytes[];
} chunk;

bool machine_run(machine *m, void (*task)(machine *m, void *argument), void *argument, error *err) {
    m->err = err;
    m->line = 1;
    if (setjmp(m->escape)) return false;
    task(m, argument);
    return true;
}

void machine_free(machine *m) {
    meter_give_back(m->heap_bytes);
    while (m->chunks) {
        chunk *next = m->chunks->next;
        free(m->chunks);
        m->chunks = next;
    }
}

void machine_fail(machine *m, const char *format, ...) {
    error cause;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause.message, sizeof cause.message, format, arguments);
    va_end(arguments);
    error_set(m->err, "line %u: %s", m->line, cause.message);
    longjmp(m->escape, 1);
}

void machine_allow(machine *m, size_t bytes, size_t item_count) {
    uint64_t pair_steps = (uint64_t)item_count * item_count * JINJA_STEPS_PER_ITEM_PAIR;
    m->data_bytes += bytes;
    m->pair_steps = MAX(m->pair_steps, MIN(pair_steps, (uint64_t)JINJA_MOST_PAIR_STEPS));
}

static void check_room(machine *m, size_t bytes) {
    uint64_t most_bytes = JINJA_BASE_HEAP_BYTES + m->data_bytes * JINJA_HEAP_BYTES_PER_DATA_BYTE;
    if (bytes > most_bytes - m->heap_bytes - m->output_bytes)
        machine_fail(m, "the template needs more than %s of memory", size_format(most_bytes).text);
}

void machine_count_output(machine *m, size_t bytes) {
    check_room(m, bytes);
    m->output_bytes += bytes;
}

static char *add_chunk(machine *m, size_t bytes) {
    check_room(m, bytes);
    chunk *c = meter_take(bytes) ? calloc(1, sizeof *c + bytes) : NULL;
    if (!c) machine_fail(m, "out of memory");
    m->heap_bytes += bytes;
    c->next = m->chunks;
    m->chunks = c;
    return c->bytes;
}

void *machine_alloc(machine *m, size_t bytes) {
    if (bytes > CHUNK_BYTES / 8) return add_chunk(m, bytes);
    bytes = ROUND_UP(MAX(bytes, 1), 8);
    if (bytes > m->spare_bytes) {
        m->spare = add_chunk(m, CHUNK_BYTES);
        m->spare_bytes = CHUNK_BYTES;
    }
    m->spare_bytes -= bytes;
    return m->spare + m->spare_bytes;
}

void *machine_keep(machine *m, const void *data, size_t bytes) {
    return memcpy(machine_alloc(m, bytes), data, bytes);
}

void machine_spend(machine *m, uint64_t steps) {
    m->steps += steps;
    if (m->steps <= JINJA_BASE_STEPS) return;
    uint64_t most_steps = JINJA_BASE_STEPS + m->data_bytes * JINJA_STEPS_PER_DATA_BYTE + m->pair_steps;
    if (m->steps > most_steps) machine_fail(m, "the template takes more than %" PRIu64 " steps", most_steps);
}

void machine_enter(machine *m) {
    m->depth++;
    if (m->depth > JINJA_MOST_DEPTH) machine_fail(m, "nested more than %d deep", JINJA_MOST_DEPTH);
    machine_spend(m, 1);
}

void machine_leave(machine *m) {
    m->depth--;
}
