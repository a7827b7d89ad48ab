/* Cuts messages into frames. */
#include "transport/tcp/tcp.h"

#include <string.h>

frame frame_parse(zmq_msg_t *msg) {
    const char *bytes = zmq_msg_data(msg);
    if (!zmq_msg_size(msg) || zmq_msg_more(msg)) return (frame){0};
    return (frame){.type = (uint8_t)bytes[0], .body = {bytes + 1, zmq_msg_size(msg) - 1}};
}

/* Initialises `msg`, and returns where the frame's body goes. */
static char *start_frame(zmq_msg_t *msg, frame_type type, size_t body_bytes, error *err) {
    if (zmq_msg_init_size(msg, 1 + body_bytes)) {
        error_of_memory(err);
        return NULL;
    }
    char *bytes = zmq_msg_data(msg);
    bytes[0] = (char)type;
    return bytes + 1;
}

bool frame_send(channel *c, frame_sender *send, frame_type type, slice body, error *err) {
    zmq_msg_t msg;
    char *to = start_frame(&msg, type, body.size, err);
    if (!to) return false;
    if (body.size) memcpy(to, body.data, body.size);
    return send(c, &msg, err);
}

bool frames_send_message(channel *c, frame_sender *send, const slice *parts, size_t part_count, uint64_t limit,
                         error *err) {
    uint64_t left;
    if (!message_measure(parts, part_count, limit, &left, err)) return false;
    size_t used = 0; /* of parts[0] */
    do {
        size_t room = MIN(left, (uint64_t)FRAME_BODY_BYTES);
        left -= room;
        zmq_msg_t msg;
        char *to = start_frame(&msg, left ? FRAME_MORE : FRAME_LAST, room, err);
        if (!to) return false;
        while (room) {
            while (used == parts->size) {
                parts++;
                used = 0;
            }
            size_t size = MIN(room, parts->size - used);
            to = mempcpy(to, parts->data + used, size);
            used += size;
            room -= size;
        }
        if (!send(c, &msg, err)) return false;
    } while (left);
    return true;
}
