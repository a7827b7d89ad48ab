/* Answers one connection's requests. wire.h lists them. */
#include "service/internal.h"

#include <stdlib.h>
#include <string.h>

static bool reply(const connection *c, wire_header request, slice body, slice more, error *err) {
    wire_header header = wire_header_for(request.kind, c->owner->session, request.id);
    slice parts[] = {WIRE_BYTES(header), body, more};
    return channel_send(c->link, parts, COUNT_OF(parts), err);
}

/* The refusal carries the request's own version, so that a client of any version shows the text. */
void send_refusal(channel *link, wire_header request, const error *why) {
    wire_header header = wire_header_for(WIRE_ERROR, request.session, request.id);
    if (wire_is_other_version(&request)) header.version = request.version;
    error ignored;
    channel_send(link, (slice[]){WIRE_BYTES(header), slice_of(why->message)}, 2, &ignored);
}

static bool answer_status(const connection *c, wire_header request, error *err) {
    wire_status status = service_report(c->owner);
    return reply(c, request, WIRE_BYTES(status), slice_of(c->owner->model_path), err);
}

static bool answer_hello(connection *c, wire_header request, slice body, error *err) {
    uint64_t id;
    if (!wire_read_fixed(&body, &id, sizeof id, err) || !wire_read_end(body, err)) return false;
    c->client_id = MAX(id, 1);
    wire_welcome welcome = service_report(c->owner).model;
    return reply(c, request, WIRE_BYTES(welcome), (slice){0}, err);
}

/* The length of the folder in the model's path. Replies leave the folder out, since a client passes what it is told on
 * to its own users. */
static size_t folder_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (size_t)(slash + 1 - path) : 0;
}

/* The last shard may be a draft head, in another folder. */
static void leave_out_folder(const gguf *file, error *why) {
    const char *paths[] = {gguf_shard_path(file, 0), gguf_shard_path(file, gguf_shard_count(file) - 1)};
    size_t longest = 0;
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        size_t length = folder_length(paths[i]);
        if (strncmp(why->message, paths[i], length) == 0) longest = MAX(longest, length);
    }
    error_set(why, "%s", why->message + longest);
}

static bool answer_model(const connection *c, wire_header request, error *err) {
    const gguf *file = c->owner->catalog->file;
    struct {
        wire_model model;
        gguf_shard_size sizes[MOST_SHARDS];
    } list = {.model.shard_count = gguf_shard_count(file)};
    for (uint32_t i = 0; i < list.model.shard_count; i++) list.sizes[i] = gguf_measure_shard(file, i);
    slice body = {(const char *)&list, sizeof list.model + list.model.shard_count * sizeof *list.sizes};
    const char *path = gguf_shard_path(file, 0);
    return reply(c, request, body, slice_of(path + folder_length(path)), err);
}

_Static_assert((int)MOST_READ_ROWS_BYTES <= (int)WIRE_MOST_RANGE_BYTES, "rows fit in the file buffer");

static bool take_file_buffer(connection *c, error *err) {
    if (!c->file_buffer) c->file_buffer = alloc_zeroed(WIRE_MOST_RANGE_BYTES, err);
    return c->file_buffer != NULL;
}

/* For service_check. Returns false. */
static bool record_file_failure(service *s, wire_kind kind, const error *why) {
    pthread_mutex_lock(&s->connections_lock);
    s->has_lost_file = true;
    if (kind == WIRE_ROWS) s->has_lost_rows = true;
    s->file_failure = *why;
    pthread_mutex_unlock(&s->connections_lock);
    return false;
}

static bool send_file_bytes(const connection *c, wire_header request, uint64_t bytes, error *err) {
    c->owner->model_bytes += bytes;
    return reply(c, request, (slice){(const char *)c->file_buffer, bytes}, (slice){0}, err);
}

static bool answer_from_file(connection *c, wire_header request, slice body, error *err) {
    const gguf *file = c->owner->catalog->file;
    wire_range range;
    if (!wire_read_range(body, request.kind, c->owner->catalog, &range, err) || !take_file_buffer(c, err)) return false;
    uint32_t shard = range.index;
    uint64_t offset = range.offset;
    if (request.kind == WIRE_TENSOR) {
        const gguf_tensor *t = gguf_tensors(file, &(size_t){0}) + range.index;
        shard = t->shard;
        offset += t->offset;
    }
    if (!gguf_read(file, shard, offset, range.bytes, c->file_buffer, err)) {
        return record_file_failure(c->owner, request.kind, err);
    }
    return send_file_bytes(c, request, range.bytes, err);
}

static bool answer_rows(connection *c, wire_header request, slice body, error *err) {
    const gguf *file = c->owner->catalog->file;
    wire_rows list;
    if (!wire_read_rows(body, c->owner->catalog, &list, err) || !take_file_buffer(c, err)) return false;
    const gguf_tensor *t = gguf_tensors(file, &(size_t){0}) + list.tensor;
    gguf_expect_rows(file, t, list.rows, list.count);
    if (!gguf_read_rows(file, t, list.rows, list.count, c->file_buffer, err)) {
        return record_file_failure(c->owner, WIRE_ROWS, err);
    }
    return send_file_bytes(c, request, list.count * block_format_bytes(t->format, t->shape[0]), err);
}

static bool answer_digest(const connection *c, wire_header request, error *err) {
    wire_digest state;
    if (!advance_digest(c->owner, &state, err)) return record_file_failure(c->owner, WIRE_DIGEST, err);
    return reply(c, request, WIRE_BYTES(state), (slice){0}, err);
}

/* A client fetches an expert in several ranges. The first counts as a use, and each but the last hints that the expert
 * should stay in RAM. */
static bool answer_fetch(const connection *c, wire_header request, slice body, error *err) {
    service *s = c->owner;
    wire_range range;
    if (!wire_read_range(body, WIRE_FETCH, s->catalog, &range, err) ||
        !store_check_layer(s->experts, range.index, err)) {
        return false;
    }
    uint32_t layer = range.index;
    if (range.offset == 0) {
        store_expect(s->experts, layer, &range.expert, 1);
        s->fetch_count++;
    }
    s->fetch_bytes += range.bytes;
    store_hold(s->experts, layer, range.expert, true);
    const char *expert = (const char *)store_await(s->experts, layer, range.expert, err);
    bool ok = expert && reply(c, request, (slice){expert + range.offset, range.bytes}, (slice){0}, err);
    store_release(s->experts, layer, range.expert);
    bool is_last = range.offset + range.bytes == s->catalog->layers[layer].layout.bytes;
    if (ok && !is_last) store_hint(s->experts, layer, range.expert);
    return ok;
}

static bool answer_compute(connection *c, wire_header request, slice body, error *err) {
    service *s = c->owner;
    if (!c->compute_session) c->compute_session = compute_session_create(s->computer, err);
    if (!c->compute_session) return false;
    slice rows;
    if (!compute_run(c->compute_session, request.kind, body, &rows, err)) return false;
    s->compute_count++;
    if (request.kind == WIRE_SUMS) s->sums_count++;
    return reply(c, request, rows, (slice){0}, err);
}

static bool answer(connection *c, wire_header request, slice body, error *err) {
    const service *s = c->owner;
    if (request.kind == WIRE_ERROR) return error_set(err, "an ERROR is no request");
    if (request.kind == WIRE_STATUS) return wire_read_end(body, err) && answer_status(c, request, err);
    if (request.kind == WIRE_HELLO) return answer_hello(c, request, body, err);
    if (request.session != s->session) return error_set(err, "the request is for another session: say HELLO first");
    if (request.kind == WIRE_MODEL) return wire_read_end(body, err) && answer_model(c, request, err);
    if (request.kind == WIRE_HEADER || request.kind == WIRE_TENSOR) return answer_from_file(c, request, body, err);
    if (request.kind == WIRE_ROWS) return answer_rows(c, request, body, err);
    if (request.kind == WIRE_DIGEST) return wire_read_end(body, err) && answer_digest(c, request, err);
    if (!store_is_loaded(s->experts)) return error_set(err, "the experts are still loading");
    return request.kind == WIRE_FETCH ? answer_fetch(c, request, body, err) : answer_compute(c, request, body, err);
}

/* Whether to spin for the next request. An idle client pings with HELLO, and a spin after each ping would take a tenth
 * of a core. */
static bool is_followed_closely(wire_kind kind) {
    return kind != WIRE_HELLO && kind != WIRE_STATUS && kind != WIRE_DIGEST;
}

void *serve_connection(void *argument) {
    connection *c = argument;
    error err;
    channel_set_spinning(c->link, false);
    slice message;
    while (channel_receive(c->link, &message, NO_DEADLINE, &err)) {
        wire_header request;
        slice body;
        if (wire_read_header(message, &request, &body, &err) && answer(c, request, body, &err)) {
            channel_set_spinning(c->link, is_followed_closely(request.kind));
            continue;
        }
        if (wire_is_other_version(&request)) wire_refuse_versions(WIRE_VERSION, request.version, &err);
        log_line("a client was dropped: %s", err.message);
        leave_out_folder(c->owner->catalog->file, &err);
        send_refusal(c->link, request, &err);
        break;
    }
    compute_session_destroy(c->compute_session);
    free(c->file_buffer);
    c->compute_session = NULL;
    c->file_buffer = NULL;
    c->client_id = 0;
    c->has_ended = true;
    service_wake(c->owner);
    return NULL;
}
