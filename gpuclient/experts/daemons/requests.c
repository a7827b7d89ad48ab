/* Requests and their replies. */
#include "experts/daemons/internal.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

/* Two of the largest chunks in flight fill a 10 Gb link, and hold up another connection's reply on it only briefly. */
#define LEAST_CHUNK_BYTES (16 * KIB)
#define MOST_FETCH_CHUNK_BYTES (256 * KIB)

bool remote_fail(remote *r, error *err) {
    error_prefix(err, "expertd at %s", r->endpoint.data);
    r->failure = *err;
    r->has_failed = true;
    return false;
}

bool remote_fail_with(remote *r, error *err, const char *format, ...) {
    char message[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(err, "%s", message);
    return remote_fail(r, err);
}

bool send_request(remote *r, wire_kind kind, slice body, const slice *more, size_t more_count, uint64_t reply_bytes,
                  error *err) {
    if (r->has_failed) return error_set(err, "%s", r->failure.message);
    assert(r->sent_id - r->answered_id < CHANNEL_DEPTH && more_count <= WIRE_MOST_USES);
    r->sent_id++;
    wire_header header = wire_header_for(kind, r->session, r->sent_id);
    r->awaited_bytes[header.id % CHANNEL_DEPTH] = reply_bytes;
    slice parts[2 + WIRE_MOST_USES];
    parts[0] = WIRE_BYTES(header);
    parts[1] = body;
    for (size_t i = 0; i < more_count; i++) parts[2 + i] = more[i];
    return channel_send(r->link, parts, 2 + more_count, err) || remote_fail(r, err);
}

bool receive_reply(remote *r, wire_kind kind, void *out, slice *rest, error *err) {
    if (r->has_failed) return error_set(err, "%s", r->failure.message);
    slice message, body;
    wire_header header;
    if (!channel_receive(r->link, &message, clock_now_ns() + r->config.timeout_ns, err)) return remote_fail(r, err);
    if (!wire_read_header(message, &header, &body, err)) {
        if (wire_is_other_version(&header)) wire_refuse_versions(header.version, WIRE_VERSION, err);
        return remote_fail(r, err);
    }
    if (header.kind == WIRE_ERROR) {
        return remote_fail_with(r, err, "%.*s", (int)MIN(body.size, sizeof *err), body.data);
    }
    if (r->session && header.session != r->session) return remote_fail_with(r, err, "it has restarted");
    r->answered_id++;
    if (header.kind != kind || header.id != r->answered_id) {
        return remote_fail_with(r, err, "it answered another request");
    }
    r->session = header.session;
    uint64_t bytes = r->awaited_bytes[header.id % CHANNEL_DEPTH];
    if (bytes && !wire_read_fixed(&body, out, bytes, err)) return remote_fail(r, err);
    if (!rest) return wire_read_end(body, err) || remote_fail(r, err);
    *rest = body;
    return true;
}

/* Only a whole message shows that the daemon lives, so a chunk must take much less than the timeout on any link. */
static void resize_chunks(remote *r, uint64_t bytes, uint64_t took_ns) {
    if (took_ns > r->config.timeout_ns / 4) r->chunk_bytes = bytes / 2;
    if (took_ns < r->config.timeout_ns / 16) r->chunk_bytes = MAX(r->chunk_bytes, 2 * bytes);
}

bool receive_range(remote *r, wire_kind kind, wire_range range, void *to, progress *bar, error *err) {
    uint64_t most_bytes = kind == WIRE_FETCH ? MOST_FETCH_CHUNK_BYTES : WIRE_MOST_RANGE_BYTES;
    for (uint64_t asked = 0, received = 0; received < range.bytes;) {
        while (asked < range.bytes && r->sent_id - r->answered_id < CHANNEL_DEPTH) {
            uint64_t size = MIN(MAX(r->chunk_bytes, LEAST_CHUNK_BYTES), most_bytes);
            wire_range chunk = range;
            chunk.offset += asked;
            chunk.bytes = MIN(size, range.bytes - asked);
            if (!send_request(r, kind, WIRE_BYTES(chunk), NULL, 0, chunk.bytes, err)) return false;
            asked += chunk.bytes;
        }
        uint64_t bytes = r->awaited_bytes[(r->answered_id + 1) % CHANNEL_DEPTH], start_ns = clock_now_ns();
        if (!receive_reply(r, kind, (uint8_t *)to + received, NULL, err)) return false;
        resize_chunks(r, bytes, clock_now_ns() - start_ns);
        if (bar) progress_add(bar, bytes);
        received += bytes;
    }
    return true;
}

bool remote_status(remote *r, wire_status *status, slice *model_path, error *err) {
    return send_request(r, WIRE_STATUS, (slice){0}, NULL, 0, sizeof *status, err) &&
           receive_reply(r, WIRE_STATUS, status, model_path, err);
}

bool remote_fetch_range(remote *r, uint32_t layer, uint32_t expert, uint64_t offset, uint64_t bytes, uint8_t *to,
                        error *err) {
    wire_range range = {.index = layer, .expert = expert, .offset = offset, .bytes = bytes};
    return receive_range(r, WIRE_FETCH, range, to, NULL, err);
}

bool remote_fetch(remote *r, uint32_t layer, uint32_t expert, uint8_t *to, error *err) {
    return remote_fetch_range(r, layer, expert, 0, r->config.catalog->layers[layer].layout.bytes, to, err);
}

static size_t rows_bytes(const remote *r, uint32_t count) {
    return sizeof(float) * count * r->config.catalog->width;
}

bool remote_begin_compute(remote *r, const wire_compute *request, const slice *inputs, size_t input_count, error *err) {
    return send_request(r, WIRE_COMPUTE, wire_compute_bytes(request), inputs, input_count,
                        rows_bytes(r, request->use_count), err);
}

bool remote_end_compute(remote *r, float *rows, error *err) {
    return receive_reply(r, WIRE_COMPUTE, rows, NULL, err);
}

bool remote_begin_sums(remote *r, uint32_t layer, act_fn act, const wire_weighted_use *uses, uint32_t use_count,
                       const float *inputs, uint32_t token_count, error *err) {
    wire_sums request = {.layer = layer, .act = act, .token_count = token_count, .use_count = use_count};
    slice more[] = {{(const char *)uses, use_count * sizeof *uses}, {(const char *)inputs, rows_bytes(r, token_count)}};
    return send_request(r, WIRE_SUMS, WIRE_BYTES(request), more, COUNT_OF(more), rows_bytes(r, token_count), err);
}

bool remote_end_sums(remote *r, float *sums, error *err) {
    return receive_reply(r, WIRE_SUMS, sums, NULL, err);
}
