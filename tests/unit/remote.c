/* What a client makes of wrong replies, from a stand-in daemon on a thread. It serves a toy's header truly, but for one
 * reply that a test spoils. */
#include "unit/daemon_rig.h"

#include <pthread.h>
#include <stdio.h>

typedef void spoiler(buffer *message, uint64_t seed);

typedef struct {
    toy_experts toy;
    char endpoint[128];
    listener *listener;
    wire_kind spoiled_kind;
    spoiler *spoil;
    uint64_t seed;
} stand_in;

typedef struct {
    const stand_in *owner;
    channel *link;
    pthread_t thread;
} peer;

static void write_reply(const stand_in *s, wire_header request, slice body, buffer *out) {
    const catalog *c = s->toy.catalog;
    wire_header header = wire_header_for(request.kind, 7, request.id);
    wire_welcome welcome = {1, c->host_bytes, c->host_bytes, c->host_bytes, 0, TOY_LAYERS - 1, .stamp = 1};
    gguf_shard_size size = gguf_measure_shard(c->file, 0);
    wire_range range;
    error err;
    buffer_append(out, &header, sizeof header);
    if (request.kind == WIRE_HELLO) buffer_append(out, &welcome, sizeof welcome);
    if (request.kind == WIRE_MODEL) {
        buffer_append(out, &(wire_model){1}, sizeof(wire_model));
        buffer_append(out, &size, sizeof size);
        buffer_printf(out, "toy\033[2J.gguf");
    }
    if (request.kind == WIRE_HEADER && wire_read_range(body, WIRE_HEADER, c, &range, &err)) {
        char bytes[PAGE_BYTES];
        if (gguf_read(c->file, 0, range.offset, range.bytes, bytes, &err)) buffer_append(out, bytes, range.bytes);
    }
    if (request.kind == s->spoiled_kind) s->spoil(out, s->seed);
}

static void *serve_peer(void *argument) {
    const peer *p = argument;
    wire_header request;
    error err;
    for (slice message, body;
         channel_receive(p->link, &message, NO_DEADLINE, &err) && wire_read_header(message, &request, &body, &err);) {
        buffer out = {0};
        write_reply(p->owner, request, body, &out);
        channel_send(p->link, &(slice){out.data, out.size}, 1, &err);
        buffer_free(&out);
    }
    channel_close(p->link);
    return NULL;
}

/* A client has two connections at most. */
static void *accept_peers(void *argument) {
    const stand_in *s = argument;
    peer peers[2];
    size_t count = 0;
    error err;
    while (count < COUNT_OF(peers) && listener_wait(s->listener)) {
        peers[count] = (peer){s, listener_accept(s->listener, -1, &err)};
        if (peers[count].link && !pthread_create(&peers[count].thread, NULL, serve_peer, &peers[count])) count++;
    }
    while (count) pthread_join(peers[--count].thread, NULL);
    return NULL;
}

static void check_lies_inside_its_file(const gguf *model) {
    size_t count;
    const gguf_tensor *tensors = gguf_tensors(model, &count);
    for (const gguf_tensor *t = tensors; t < tensors + count; t++) {
        CHECK_LE(t->offset + t->bytes, gguf_measure_shard(model, t->shard).file_bytes);
    }
    CHECK(!strchr(gguf_shard_path(model, 0), '\033'));
}

static bool opens_model(stand_in *s, error *err) {
    snprintf(s->endpoint, sizeof s->endpoint, "shm:%s", test_temporary_path("socket"));
    CHECK_OK(s->listener = listener_open(s->endpoint, &(listener_config){2 * PAGE_BYTES}, err), *err);
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, accept_peers, s), 0);
    remote *r = remote_open(&(remote_config){s->toy.catalog, s->endpoint, .timeout_ns = PATIENCE_NS,
                                             .model = {.fingerprint = 1, .stamp = 1}, .is_quiet = true},
                            err);
    CHECK_OK(r, *err);
    gguf *model = remote_open_model(r, err);
    bool ok = model != NULL;
    if (ok) check_lies_inside_its_file(model);
    if (!ok) CHECK_CONTAINS(err->message, s->endpoint);
    gguf_close(model);
    remote_close(r);
    listener_stop(s->listener);
    pthread_join(thread, NULL);
    listener_close(s->listener);
    return ok;
}

/* The seed is a place and a byte. */
static void set_byte(buffer *message, uint64_t seed) {
    message->data[seed >> 8] = (char)seed;
}

static void cut_short(buffer *message, uint64_t seed) {
    message->size = seed;
}

static void lengthen(buffer *message, uint64_t seed) {
    buffer_append(message, &seed, sizeof seed);
}

#define AT(place, byte) set_byte, (place) << 8 | (byte)

TEST(a_wrong_reply_is_refused_with_its_cause) {
    enum { BODY = sizeof(wire_header) };
    static const struct {
        wire_kind kind;
        spoiler *spoil;
        uint64_t seed;
        const char *cause;
    } cases[] = {
        {WIRE_HELLO, AT(offsetof(wire_header, version), 9),
         "daemon speaks wire version 9, and the client version 2: upgrade the client"},
        {WIRE_HELLO, AT(offsetof(wire_header, version), 1),
         "daemon speaks wire version 1, and the client version 2: upgrade expertd"},
        {WIRE_HELLO, AT(offsetof(wire_header, id), 9), "answered another request"},
        {WIRE_HELLO, AT(BODY + offsetof(wire_welcome, fingerprint), 9), "holds another model"},
        {WIRE_HELLO, AT(BODY + offsetof(wire_welcome, last_layer) + 3, 9), "its layers are not those of"},
        {WIRE_HELLO, AT(BODY + offsetof(wire_welcome, first_layer), 2), "its layers are not those of"},
        {WIRE_HELLO, AT(BODY + offsetof(wire_welcome, loaded_bytes) + 7, 9), "sizes contradict each other"},
        {WIRE_HELLO, AT(BODY + offsetof(wire_welcome, ram_bytes) + 7, 9), "sizes contradict each other"},
        {WIRE_HELLO, lengthen, 0, "8 bytes too many"},
        {WIRE_MODEL, AT(offsetof(wire_header, session), 9), "it has restarted"},
        {WIRE_MODEL, AT(BODY, 0), "1 to 512 shards"},
        {WIRE_MODEL, AT(BODY, 9), "bytes early"},
        {WIRE_MODEL, AT(BODY + 4, 1), "limit of 512 shards"},
        {WIRE_MODEL, AT(BODY + 8 + 5, 1), "longer than its file"},
        {WIRE_MODEL, AT(BODY + 8 + 1, 0), "header is damaged"},
        {WIRE_MODEL, AT(BODY + 16 + 2, 0), "truncated"},
        {WIRE_HEADER, cut_short, BODY + 100, "bytes early"},
        {WIRE_HEADER, lengthen, 0, "8 bytes too many"},
    };
    stand_in s = {toy_experts_create(1)};
    error err;
    CHECK_OK(opens_model(&s, &err), err);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        test_context("case %zu", i);
        s = (stand_in){s.toy, .spoiled_kind = cases[i].kind, cases[i].spoil, cases[i].seed};
        CHECK(!opens_model(&s, &err));
        CHECK_CONTAINS(err.message, cases[i].cause);
    }
    toy_experts_destroy(&s.toy);
}

static void damage(buffer *message, uint64_t seed) {
    message->data[random_next(&seed) % message->size] ^= (char)(1 << random_next(&seed) % 8);
}

TEST(a_damaged_model_is_refused_or_safe_to_read) {
    stand_in s = {toy_experts_create(1), .spoil = damage};
    int accepted = 0, refused = 0;
    for (s.seed = 1; s.seed <= 150; s.seed++) {
        test_context("seed %" PRIu64, s.seed);
        s.spoiled_kind = s.seed % 4 ? WIRE_HEADER : WIRE_MODEL;
        opens_model(&s, &(error){0}) ? accepted++ : refused++;
    }
    CHECK(accepted > 20 && refused > 20);
    toy_experts_destroy(&s.toy);
}
