#include "transport/tcp/tcp.h"

#include <stdlib.h>
#include <string.h>

piece piece_of(zmq_msg_t *frame) {
    const char *bytes = zmq_msg_data(frame);
    if (!zmq_msg_size(frame) || zmq_msg_more(frame)) return (piece){0};
    return (piece){(uint8_t)bytes[0], {bytes + 1, zmq_msg_size(frame) - 1}};
}

/* Returns where its body goes. */
static char *start_piece(zmq_msg_t *frame, piece_kind kind, size_t body_bytes, error *err) {
    if (zmq_msg_init_size(frame, 1 + body_bytes)) {
        error_of_memory(err);
        return NULL;
    }
    char *bytes = zmq_msg_data(frame);
    bytes[0] = (char)kind;
    return bytes + 1;
}

bool piece_send(channel *c, piece_sender *send, piece_kind kind, slice body, error *err) {
    zmq_msg_t frame;
    char *to = start_piece(&frame, kind, body.size, err);
    if (to && body.size) memcpy(to, body.data, body.size);
    return to && send(c, &frame, err);
}

bool pieces_send(channel *c, piece_sender *send, const slice *parts, size_t part_count, uint64_t limit, error *err) {
    uint64_t left;
    if (!message_measure(parts, part_count, limit, &left, err)) return false;
    size_t used = 0; /* of parts[0] */
    do {
        size_t room = MIN(left, (uint64_t)PIECE_BYTES);
        left -= room;
        zmq_msg_t frame;
        char *to = start_piece(&frame, left ? PIECE_MORE : PIECE_LAST, room, err);
        if (!to) return false;
        while (room) {
            for (; used == parts->size; parts++) used = 0;
            size_t size = MIN(room, parts->size - used);
            to = mempcpy(to, parts->data + used, size);
            used += size;
            room -= size;
        }
        if (!send(c, &frame, err)) return false;
    } while (left);
    return true;
}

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

bool inbox_add(inbox *in, piece p, error *err) {
    uint64_t number = atomic_load(&in->completed);
    if (p.kind != PIECE_MORE && p.kind != PIECE_LAST) return error_malformed(err);
    if (number - atomic_load(&in->released) >= CHANNEL_SLOTS) {
        return error_set(err, "more than %d requests arrived at once", CHANNEL_DEPTH);
    }
    if (p.body.size > in->limit - in->filled_bytes) return error_too_long(err, in->limit);
    memcpy(slot_of(in, number) + in->filled_bytes, p.body.data, p.body.size);
    in->filled_bytes += p.body.size;
    if (p.kind == PIECE_MORE) return true;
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
