/* What a running daemon answers. */
#include "ref/ref.h"
#include "transport/transport.h"
#include "unit/daemon_rig.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { CLIENTS = 4, MOST_TOKENS = 20 };

TEST(fetch_and_the_mapping_give_the_files_bytes) {
    daemon_rig rig = rig_start(1);
    remote *r = rig_join(&rig, PATIENCE_NS);
    const catalog *c = rig.toy.catalog;
    region mapped;
    error err;
    CHECK_OK(remote_map_experts(r, &mapped, &err), err);
    for (uint32_t layer = 1; layer < TOY_LAYERS; layer++) {
        for (uint32_t expert = 0; expert < TOY_EXPERTS; expert++) {
            CHECK_OK(fetches_the_files_bytes(r, &rig.toy, layer, expert, &err), err);
            slice down = toy_matrix(&rig.toy, layer, expert, EXPERT_DOWN);
            uint64_t at = catalog_host_offset(c, layer, expert) + c->layers[layer].layout.offsets[EXPERT_DOWN];
            CHECK_BYTES_EQ(mapped.data + at, down.data, down.size);
        }
    }
    CHECK_EQ(status_of(r).fetch_count, (TOY_LAYERS - 1) * TOY_EXPERTS);
    CHECK_EQ(status_of(r).fetch_bytes, c->host_bytes);
    remote_close(r);
    rig_stop(&rig);
}

/* From the written tensors and the reference's dot product alone. */
static void reference_expert(const toy_experts *toy, const wire_compute *request, uint32_t expert, const float *x,
                             float *out) {
    const expert_layout *layout = &toy->catalog->layers[request->layer].layout;
    float y[EXPERT_DOWN][TOY_WIDTH], inner[TOY_WIDTH];
    for (uint32_t part = 0; part < EXPERT_PARTS; part++) {
        bool is_down = part == EXPERT_DOWN;
        for (uint32_t i = 0; is_down && i < layout->ffn_width; i++) {
            inner[i] = gated_product(request->act, y[EXPERT_GATE][i], y[EXPERT_UP][i]);
        }
        slice m = toy_matrix(toy, request->layer, expert, part);
        uint32_t rows = is_down ? TOY_WIDTH : layout->ffn_width, columns = is_down ? layout->ffn_width : TOY_WIDTH;
        for (uint32_t row = 0; row < rows; row++) {
            const uint8_t *weights = (const uint8_t *)m.data + m.size / rows * row;
            float sum = ref_dot(layout->formats[part], weights, is_down ? inner : x, columns);
            if (request->layer == TOY_BIASED_LAYER) sum += toy_bias(expert, part, row);
            (is_down ? out : y[part])[row] = sum;
        }
    }
}

/* Runs of one expert are `run` uses long. */
static bool computes_as_the_reference(remote *r, const toy_experts *toy, uint32_t use_count, uint32_t run,
                                      uint64_t *seed, error *err) {
    wire_compute request = {1 + random_next(seed) % (TOY_LAYERS - 1), toy_activation(random_next(seed)),
                            1 + random_next(seed) % MOST_TOKENS, use_count};
    float inputs[MOST_TOKENS * TOY_WIDTH], expected[TOY_WIDTH] = {0};
    for (size_t i = 0; i < COUNT_OF(inputs); i++) inputs[i] = (float)(2 * random_fraction(seed) - 1);
    for (uint32_t i = 0; i < use_count; i++) {
        uint32_t expert = i % run ? request.uses[i - 1].expert : random_next(seed) % TOY_EXPERTS;
        request.uses[i] = (wire_use){expert, random_next(seed) % request.token_count};
    }
    slice input = {(const char *)inputs, sizeof(float) * request.token_count * TOY_WIDTH};
    float(*rows)[TOY_WIDTH] = alloc_array(use_count, sizeof *rows, err);
    bool ok = rows && remote_begin_compute(r, &request, &input, 1, err) && remote_end_compute(r, rows[0], err);
    for (uint32_t i = 0; ok && i < use_count; i++) {
        reference_expert(toy, &request, request.uses[i].expert, inputs + (size_t)request.uses[i].token * TOY_WIDTH,
                         expected);
        ok = (isnormal(expected[0]) && memcmp((void *)rows[i], (void *)expected, sizeof expected) == 0) ||
             error_set(err, "row %u of %u, in layer %u, differs from the reference", i, use_count, request.layer);
    }
    free(rows);
    return ok;
}

TEST(compute_has_the_references_bits_at_any_thread_count) {
    static const uint32_t shapes[][2] = {{1, 1}, {8, 1}, {21, 7}, {40, 40}};
    for (uint32_t threads = 1; threads <= 7; threads += threads < 3 ? 1 : 4) {
        test_context("%u threads", threads);
        daemon_rig rig = rig_start(threads);
        remote *r = rig_join(&rig, PATIENCE_NS);
        uint64_t seed = threads;
        error err;
        for (size_t i = 0; i < COUNT_OF(shapes); i++) {
            CHECK_OK(computes_as_the_reference(r, &rig.toy, shapes[i][0], shapes[i][1], &seed, &err), err);
        }
        if (threads == 2) CHECK_OK(computes_as_the_reference(r, &rig.toy, WIRE_MOST_USES, 3, &seed, &err), err);
        CHECK_EQ(status_of(r).model.thread_count, threads);
        remote_close(r);
        rig_stop(&rig);
    }
}

/* A third of the uses go to one expert, which then fills more than one batch. */
static void check_sums(remote *r, const toy_experts *toy, uint32_t token_count, uint32_t use_count, uint64_t seed) {
    static wire_weighted_use uses[WIRE_MOST_SUM_USES];
    static float inputs[MOST_TOKENS][TOY_WIDTH], outputs[TOY_EXPERTS][MOST_TOKENS][TOY_WIDTH];
    float sums[MOST_TOKENS][TOY_WIDTH], expected[MOST_TOKENS][TOY_WIDTH] = {0};
    wire_compute like = {1 + seed % (TOY_LAYERS - 1), toy_activation(seed / 2)};
    for (uint32_t token = 0; token < token_count; token++) {
        for (int i = 0; i < TOY_WIDTH; i++) inputs[token][i] = (float)(2 * random_fraction(&seed) - 1);
        for (uint32_t e = 0; e < TOY_EXPERTS; e++) reference_expert(toy, &like, e, inputs[token], outputs[e][token]);
    }
    for (uint32_t at = 0; at < use_count; at++) {
        wire_weighted_use use = {(MAX(at * 8 / use_count, 2) - 2), random_next(&seed) % token_count,
                                 (float)random_fraction(&seed)};
        for (int i = 0; i < TOY_WIDTH; i++) expected[use.token][i] += use.weight * outputs[use.expert][use.token][i];
        uses[at] = use;
    }
    error err;
    for (int i = 0; i < CHANNEL_DEPTH; i++) {
        CHECK_OK(remote_begin_sums(r, like.layer, like.act, uses, use_count, inputs[0], token_count, &err), err);
    }
    for (int i = 0; i < CHANNEL_DEPTH; i++) {
        memset(sums, 0xff, sizeof sums);
        CHECK_OK(remote_end_sums(r, sums[0], &err), err);
        CHECK_BYTES_EQ((void *)sums, (void *)expected, token_count * sizeof *sums);
    }
}

/* With room in RAM for `count` experts of each layer. */
static daemon_rig rig_with_room(uint32_t count) {
    toy_experts toy = toy_experts_create_split(1);
    return rig_start_with(toy, 2, "--ram=%" PRIu64, toy.catalog->host_bytes / TOY_EXPERTS * count);
}

static const uint32_t rooms[] = {TOY_EXPERTS, TOY_EXPERTS / 2, 1};

TEST(sums_are_the_references_outputs_weighted_in_order_from_ram_or_disk) {
    for (size_t i = 0; i < COUNT_OF(rooms); i++) {
        test_context("room for %u", rooms[i]);
        daemon_rig rig = rig_with_room(rooms[i]);
        remote *r = rig_join(&rig, PATIENCE_NS);
        check_sums(r, &rig.toy, 7, 800, 1);
        CHECK_EQ(status_of(r).computed_experts, CHANNEL_DEPTH * TOY_EXPERTS);
        CHECK_EQ(status_of(r).disk_misses > 0, rooms[i] < TOY_EXPERTS);
        CHECK_LE(status_of(r).disk_misses, CHANNEL_DEPTH * TOY_EXPERTS);
        check_sums(r, &rig.toy, 5, 3, 2);
        check_sums(r, &rig.toy, 1, 0, 3);
        remote_close(r);
        rig_stop(&rig);
    }
}

typedef struct {
    const toy_experts *toy;
    remote *link;
    uint64_t seed;
    bool ok;
    error err;
} client;

enum { CLIENT_ROUNDS = 20 };

static void *run_client(void *argument) {
    client *c = argument;
    for (uint32_t round = 0; c->ok && round < CLIENT_ROUNDS; round++) {
        c->ok = computes_as_the_reference(c->link, c->toy, 3, 1, &c->seed, &c->err) &&
                fetches_the_files_bytes(c->link, c->toy, 1 + round % 2, c->seed % TOY_EXPERTS, &c->err);
    }
    return NULL;
}

static void check_clients_at_once(uint32_t room) {
    daemon_rig rig = rig_with_room(room);
    client clients[CLIENTS];
    pthread_t threads[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = (client){.toy = &rig.toy, .link = rig_join(&rig, PATIENCE_NS), .seed = i, .ok = true};
    }
    for (int i = 0; i < CLIENTS; i++) CHECK_EQ(pthread_create(&threads[i], NULL, run_client, &clients[i]), 0);
    for (int i = 0; i < CLIENTS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < CLIENTS; i++) CHECK_OK(clients[i].ok, clients[i].err);

    wire_status status = status_of(clients[0].link);
    CHECK_EQ(status.client_count, 1);
    CHECK_EQ(status.connection_count, CLIENTS);
    CHECK_EQ(status.compute_count, CLIENTS * CLIENT_ROUNDS);
    CHECK_EQ(status.model.flags, room < TOY_EXPERTS ? WIRE_READS_DISK : 0);
    CHECK_EQ(status.disk_bytes > rig.toy.catalog->host_bytes, room < TOY_EXPERTS);
    rig_stop(&rig); /* with its clients still there */
    for (int i = 0; i < CLIENTS; i++) remote_close(clients[i].link);
}

TEST(clients_at_once_each_get_their_own_answers_from_ram_or_disk) {
    for (size_t i = 0; i < COUNT_OF(rooms); i++) {
        test_context("room for %u", rooms[i]);
        check_clients_at_once(rooms[i]);
    }
}

TEST(a_daemon_of_some_layers_serves_only_those_and_shares_no_memory) {
    daemon_rig rig = rig_start_with(toy_experts_create(1), 1, "--layers=2-2");
    remote *r = rig_join(&rig, PATIENCE_NS);
    CHECK(remote_welcome(r)->first_layer == 2 && remote_welcome(r)->last_layer == 2);
    CHECK_EQ(remote_welcome(r)->loaded_bytes, rig.toy.catalog->layers[2].layout.bytes * TOY_EXPERTS);
    region mapped;
    error err;
    CHECK(remote_map_experts(r, &mapped, &err) && !mapped.data);
    for (uint32_t i = 0; i < TOY_EXPERTS; i++) CHECK_OK(fetches_the_files_bytes(r, &rig.toy, 2, i, &err), err);
    check_sums(r, &rig.toy, 3, 20, 1);
    CHECK(!fetches_the_files_bytes(r, &rig.toy, 1, 0, &err));
    CHECK_CONTAINS(err.message, "holds layers 2-2, and not 1");
    remote_close(r);

    r = rig_join(&rig, PATIENCE_NS);
    CHECK(remote_begin_compute(r, &(wire_compute){.layer = 1}, NULL, 0, &err) && !remote_end_compute(r, NULL, &err));
    CHECK_CONTAINS(err.message, "holds layers 2-2, and not 1");
    remote_close(r);
    rig_stop(&rig);
}

static channel *connect_to(const daemon_rig *rig) {
    bool is_absent;
    error err;
    channel *link = channel_connect(rig->endpoint, NULL, clock_now_ns() + PATIENCE_NS, &is_absent, &err);
    CHECK_OK(link, err);
    return link;
}

TEST(every_client_is_handed_the_same_memory) {
    daemon_rig rig = rig_start(1);
    channel *links[] = {connect_to(&rig), connect_to(&rig)};
    struct stat files[2];
    for (int i = 0; i < 2; i++) CHECK_EQ(fstat(channel_experts_fd(links[i]), &files[i]), 0);
    CHECK_EQ(files[0].st_ino, files[1].st_ino);
    CHECK_EQ(files[0].st_size, rig.toy.catalog->host_bytes);
    for (int i = 0; i < 2; i++) channel_close(links[i]);
    rig_stop(&rig);
}

static void check_refusal(const daemon_rig *rig, wire_header request, size_t size, const char *cause) {
    channel *link = connect_to(rig);
    wire_header header;
    slice body;
    error err;
    CHECK_OK(channel_send(link, &(slice){(const char *)&request, size}, 1, &err) &&
                 channel_receive(link, &body, clock_now_ns() + PATIENCE_NS, &err) &&
                 wire_read_fixed(&body, &header, sizeof header, &err),
             err);
    CHECK_EQ(header.kind, WIRE_ERROR);
    CHECK_EQ(header.version, request.version); /* or a client would not show the text */
    error_set(&err, "%.*s", SLICE_ARGS(body));
    CHECK_CONTAINS(err.message, cause);
    channel_close(link);
}

TEST(a_wrong_request_is_refused_and_costs_only_its_own_connection) {
    daemon_rig rig = rig_start(1);
    remote *sound = rig_join(&rig, PATIENCE_NS), *wrong = rig_join(&rig, PATIENCE_NS);
    wire_header hello = wire_header_for(WIRE_HELLO, 0, 1), later = hello, earlier = hello;
    later.version = 9;
    check_refusal(&rig, later, sizeof later, "version 2, and the client version 9: upgrade expertd");
    earlier.version = 1;
    check_refusal(&rig, earlier, sizeof earlier, "version 2, and the client version 1: upgrade the client");
    check_refusal(&rig, hello, sizeof hello - 1, "ends 1 bytes early");
    check_refusal(&rig, wire_header_for(WIRE_FETCH, 0, 1), sizeof hello, "say HELLO first");

    error err;
    for (int again = 0; again < 2; again++) {
        CHECK(!fetches_the_files_bytes(wrong, &rig.toy, 1, again ? 0 : TOY_EXPERTS, &err));
        CHECK_CONTAINS(err.message, rig.endpoint);
        CHECK_CONTAINS(err.message, "no expert 6 in layer 1");
    }
    CHECK_OK(fetches_the_files_bytes(sound, &rig.toy, 1, 0, &err), err);
    remote_close(wrong);
    remote_close(sound);
    rig_stop(&rig);
}

/* A sound body of that kind, in words. The inputs are any bits, so NaN and infinity too. */
static size_t write_body(wire_kind kind, uint32_t *words, uint64_t *seed) {
    enum { COMPUTE_WORDS = offsetof(wire_compute, uses) / 4 + 4, SUMS_WORDS = 12 };
    static const uint32_t starts[WIRE_KIND_COUNT][COMPUTE_WORDS] = {
        [WIRE_FETCH] = {1, 5, 16, 0, 64},
        [WIRE_HEADER] = {0, 0, 16, 0, 64},
        [WIRE_TENSOR] = {1, 0, 16, 0, 64},
        [WIRE_COMPUTE] = {1, 0, 0, 0, 1, 2, 1, 0, 2, 4, [COMPUTE_WORDS - 2] = 5},
        [WIRE_SUMS] = {2, 0, 0, 0, 1, 2, 0, 0, 0, 5},
        [WIRE_ROWS] = {1, 2, 7, 0, 3},
    };
    static const size_t counts[WIRE_KIND_COUNT] = {[WIRE_HELLO] = 2,
                                                   [WIRE_FETCH] = 6,
                                                   [WIRE_HEADER] = 6,
                                                   [WIRE_TENSOR] = 6,
                                                   [WIRE_COMPUTE] = COMPUTE_WORDS,
                                                   [WIRE_SUMS] = SUMS_WORDS,
                                                   [WIRE_ROWS] = 6};
    size_t count = counts[kind];
    memcpy(words, starts[kind], sizeof starts[kind]);
    for (int i = 0; (kind == WIRE_COMPUTE || kind == WIRE_SUMS) && i < TOY_WIDTH; i++) {
        words[count++] = (uint32_t)random_next(seed);
    }
    return count;
}

static wire_header exchange(channel *link, wire_header request, slice body, slice *reply) {
    wire_header header;
    error err;
    CHECK_OK(channel_send(link, (slice[]){WIRE_BYTES(request), body}, 2, &err) &&
                 channel_receive(link, reply, clock_now_ns() + PATIENCE_NS, &err) &&
                 wire_read_header(*reply, &header, reply, &err),
             err);
    CHECK_EQ(header.id, request.id);
    return header;
}

TEST(damaged_requests_are_answered_or_refused_and_leave_nothing_held) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 5, 6, 17, 256, 257, 1u << 20, 1u << 31, UINT32_MAX};
    daemon_rig rig = rig_with_room(1); /* so that one slot that stays held would stop the last requests */
    uint32_t answered[WIRE_KIND_COUNT] = {0}, refused[WIRE_KIND_COUNT] = {0};
    for (uint64_t seed = 1; seed <= 1000; seed++) {
        test_context("seed %" PRIu64, seed);
        uint64_t state = seed;
        wire_kind kind = 1 + seed % (WIRE_KIND_COUNT - 1);
        uint32_t words[2 * TOY_WIDTH] = {0};
        size_t size = 4 * write_body(kind, words, &state), sound_size = size;
        words[random_next(&state) % 10] = numbers[random_next(&state) % COUNT_OF(numbers)];
        if (random_next(&state) % 4 == 0) size = random_next(&state) % (size + 8);

        channel *link = connect_to(&rig);
        slice reply;
        uint64_t session = exchange(link, wire_header_for(WIRE_HELLO, 0, 1), WIRE_BYTES(seed), &reply).session;
        wire_header header = exchange(link, wire_header_for(kind, session, 2), (slice){(char *)words, size}, &reply);
        channel_close(link);
        CHECK(header.kind == WIRE_ERROR || (header.kind == kind && size == sound_size));
        if (header.kind == kind) {
            answered[kind]++;
        } else {
            refused[kind]++;
        }
    }
    for (int kind = 1; kind < WIRE_KIND_COUNT; kind++) {
        test_context("kind %d", kind);
        CHECK_GT(answered[kind], 10);
        CHECK_GT(refused[kind], 10);
    }

    remote *r = rig_join(&rig, PATIENCE_NS);
    check_sums(r, &rig.toy, 3, 20, 1);
    check_sums(r, &rig.toy, 3, 20, 2);
    remote_close(r);
    rig_stop(&rig);
}

TEST(a_client_of_another_model_of_the_same_shape_is_refused) {
    daemon_rig rig = rig_start(1);
    toy_experts other = toy_experts_create(2);
    error err;
    remote *r = remote_open(
        &(remote_config){.catalog = other.catalog, .endpoint = rig.endpoint, .timeout_ns = PATIENCE_NS}, &err);
    CHECK_OK(r, err);
    CHECK(!remote_join(r, &err));
    CHECK_CONTAINS(err.message, "holds another model than");
    remote_close(r);
    toy_experts_destroy(&other);
    rig_stop(&rig);
}
