/* Joins frames into messages. Message n lies in slot n % CHANNEL_SLOTS. */
#include "transport/tcp/tcp.h"

#include <stdlib.h>
#include <string.h>

static uint8_t *slot_of(const inbox *in, uint64_t number) {
    return in->slots + number % CHANNEL_SLOTS * ROUND_UP(in->limit, PAGE_BYTES);
}

bool inbox_open(inbox *in, uint64_t limit, error *err) {
    in->limit = limit;
    in->slots = alloc_array(CHANNEL_SLOTS, ROUND_UP(limit, PAGE_BYTES), err);
    return in->slots != NULL;
}

void inbox_close(inbox *in) {
    free(in->slots);
}

bool inbox_add(inbox *in, frame arrived, error *err) {
    uint64_t number = atomic_load(&in->completed);
    if (arrived.type != FRAME_MORE && arrived.type != FRAME_LAST) return error_malformed(err);
    if (number - atomic_load(&in->released) >= CHANNEL_SLOTS) {
        return error_set(err, "more than %d requests arrived at once", CHANNEL_DEPTH);
    }
    if (arrived.body.size > in->limit - in->filled_bytes) return error_too_long(err, in->limit);
    memcpy(slot_of(in, number) + in->filled_bytes, arrived.body.data, arrived.body.size);
    in->filled_bytes += arrived.body.size;
    if (arrived.type == FRAME_MORE) return true;
    in->sizes[number % CHANNEL_SLOTS] = in->filled_bytes;
    in->filled_bytes = 0;
    atomic_store(&in->completed, number + 1);
    return true;
}

bool inbox_take(inbox *in, slice *message) {
    if (atomic_load(&in->released) != in->taken) atomic_store(&in->released, in->taken);
    if (atomic_load(&in->completed) == in->taken) return false;
    *message = (slice){(const char *)slot_of(in, in->taken), in->sizes[in->taken % CHANNEL_SLOTS]};
    in->taken++;
    return true;
}
