#include "catalog/catalog.h"
#include "support/check.h"
#include "support/gguf_writer.h"

#include <stdio.h>

enum { WIDTH = 32, FFN_WIDTH = 64, EXPERTS = 3, ELEMENTS = WIDTH * FFN_WIDTH };

/* Each float of a tensor holds its own index, plus `base`. */
static void add_counting_tensor(gguf_writer *w, const char *name, uint64_t columns, uint64_t rows, float base) {
    static float values[2 * ELEMENTS * EXPERTS];
    for (size_t i = 0; i < COUNT_OF(values); i++) values[i] = base + (float)i;
    writer_add_tensor(w, name, FORMAT_F32, (uint64_t[]){columns, rows, EXPERTS}, values);
}

static gguf_writer begin_model(uint32_t expert_count, float base) {
    gguf_writer w = {0};
    writer_add_string(&w, "general.architecture", "toy");
    writer_add_u32(&w, "toy.block_count", 2);
    writer_add_u32(&w, "toy.embedding_length", WIDTH);
    writer_add_u32(&w, "toy.expert_count", expert_count);
    writer_add_array(&w, "numbers", GGUF_I16, (int16_t[]){-2, 7}, 2);
    writer_add_array(&w, "words", GGUF_STRING, (const char *[]){"a", "", "bc"}, 3);
    add_counting_tensor(&w, "blk.1.ffn_gate_up_exps.weight", WIDTH, 2 * (uint64_t)FFN_WIDTH, base);
    add_counting_tensor(&w, "blk.1.ffn_down_exps.weight", FFN_WIDTH, WIDTH, base);
    return w;
}

static gguf *open_written(gguf_writer *w, error *err) {
    buffer bytes = writer_finish(w);
    gguf *g = gguf_open(write_temporary_file("toy.gguf", bytes.data, bytes.size), err);
    buffer_free(&bytes);
    return g;
}

TEST(values_read_back) {
    error err;
    gguf_writer w = begin_model(EXPERTS, 0);
    gguf *g = open_written(&w, &err);
    CHECK_OK(g, err);
    int64_t number = 0;
    slice string;
    CHECK(gguf_integer(gguf_find_key(g, "numbers"), 0, &number));
    CHECK_EQ(number, -2);
    CHECK(!gguf_integer(gguf_find_key(g, "numbers"), 2, &number));
    CHECK(!gguf_integer(gguf_find_key(g, "words"), 0, &number));
    CHECK(!gguf_string(gguf_find_key(g, "absent"), &string));
    const uint8_t *cursor = gguf_find_key(g, "words")->data;
    CHECK(slice_is(gguf_next_string(&cursor), "a"));
    CHECK(slice_is(gguf_next_string(&cursor), ""));
    CHECK(slice_is(gguf_next_string(&cursor), "bc"));
    gguf_close(g);
}

TEST(a_fused_tensor_gives_each_expert_its_gate_then_its_up) {
    error err;
    gguf_writer w = begin_model(EXPERTS, 0);
    gguf *g = open_written(&w, &err);
    catalog *c = catalog_create(g, &err);
    CHECK_OK(c, err);
    CHECK(!c->layers[0].has_experts);
    CHECK_EQ(c->host_bytes, (size_t)EXPERTS * 3 * ELEMENTS * sizeof(float));
    const gguf_tensor *fused = c->layers[1].tensors[EXPERT_UP];
    CHECK_EQ(catalog_extent(c, 1, 2, EXPERT_GATE).offset, fused->offset + sizeof(float) * 4 * ELEMENTS);
    CHECK_EQ(catalog_extent(c, 1, 2, EXPERT_UP).offset, fused->offset + sizeof(float) * 5 * ELEMENTS);
    CHECK_EQ(catalog_extent(c, 1, 2, EXPERT_UP).bytes, sizeof(float) * ELEMENTS);
    catalog_destroy(c);
    gguf_close(g);
}

static uint64_t fingerprint_of(float base) {
    error err;
    gguf_writer w = begin_model(EXPERTS, base);
    gguf *g = open_written(&w, &err);
    catalog *c = catalog_create(g, &err);
    uint64_t fingerprint = 0;
    CHECK_OK(c && catalog_fingerprint(c, &fingerprint, &err), err);
    catalog_destroy(c);
    gguf_close(g);
    return fingerprint;
}

TEST(the_fingerprint_tells_weights_of_one_shape_apart) {
    CHECK_EQ(fingerprint_of(0), fingerprint_of(0));
    CHECK(fingerprint_of(0) != fingerprint_of(1));
}

TEST(contradictions_are_named) {
    error err;
    gguf_writer w = begin_model(EXPERTS + 1, 0);
    gguf *g = open_written(&w, &err);
    CHECK(!catalog_create(g, &err));
    CHECK_CONTAINS(err.message, "toy.gguf: tensor blk.1.ffn_gate_up_exps.weight is [32, 128, 3]");
    gguf_close(g);

    w = begin_model(EXPERTS, 0);
    writer_add_u32(&w, "two\nlines", 1);
    writer_add_u32(&w, "two\nlines", 2);
    CHECK(!open_written(&w, &err));
    CHECK_CONTAINS(err.message, "key two?lines appears twice");
}

/* `depth` arrays, each within the last, of which the innermost has no items of `type`. */
static gguf *open_nested(uint32_t depth, uint32_t type, error *err) {
    gguf_writer w = {0};
    writer_add_array(&w, "nested", GGUF_ARRAY, "", 1);
    for (uint32_t level = 2; level <= depth; level++) {
        buffer_append(&w.keys, &(uint32_t){level < depth ? GGUF_ARRAY : type}, 4);
        buffer_append(&w.keys, &(uint64_t){level < depth}, 8);
    }
    writer_add_u32(&w, "next", 7);
    return open_written(&w, err);
}

TEST(nested_arrays_are_passed_over_up_to_a_depth) {
    error err;
    gguf *g = open_nested(16, GGUF_STRING, &err);
    CHECK_OK(g, err);
    int64_t number = 0;
    CHECK(!gguf_integer(gguf_find_key(g, "nested"), 0, &number));
    CHECK(!gguf_real(gguf_find_key(g, "nested"), 0, &(double){0}));
    CHECK(gguf_integer(gguf_find_key(g, "next"), 0, &number));
    CHECK_EQ(number, 7);
    gguf_close(g);

    CHECK(!open_nested(17, GGUF_STRING, &err));
    CHECK_CONTAINS(err.message, "key nested has arrays that nest more than 16 deep");
    CHECK(!open_nested(3, 13, &err));
    CHECK_CONTAINS(err.message, "key nested has the unknown value type 13");
}

TEST(every_truncation_is_refused) {
    gguf_writer w = begin_model(EXPERTS, 0);
    buffer bytes = writer_finish(&w);
    for (size_t size = 4; size < bytes.size; size += size < 600 || size + 999 >= bytes.size ? 1 : 997) {
        test_context("%zu bytes", size);
        error err;
        CHECK(!gguf_open(write_temporary_file("cut.gguf", bytes.data, size), &err));
        CHECK_CONTAINS(err.message, "cut.gguf: truncated");
    }
    buffer_free(&bytes);
}

/* Long enough that the copy of the header grows many times, while keys and tensors already point into it. */
static buffer write_long_header(uint32_t item_count) {
    gguf_writer w = {0};
    for (uint32_t i = 0; i < item_count; i++) {
        char name[32];
        float values[WIDTH] = {(float)i};
        snprintf(name, sizeof name, "item.%u", i);
        writer_add_string(&w, name, name);
        writer_add_tensor(&w, name, FORMAT_F32, (uint64_t[]){WIDTH, 1, 1}, values);
    }
    return writer_finish(&w);
}

TEST(a_long_header_reads_back_whole_and_is_refused_when_cut) {
    enum { ITEMS = 20000 };
    buffer bytes = write_long_header(ITEMS);
    error err;
    gguf *g = gguf_open(write_temporary_file("long.gguf", bytes.data, bytes.size), &err);
    CHECK_OK(g, err);
    uint64_t header_bytes = gguf_measure_shard(g, 0).header_bytes;
    CHECK_GT(header_bytes, MIB);
    for (uint32_t i = 0; i < ITEMS; i++) {
        char name[32];
        snprintf(name, sizeof name, "item.%u", i);
        slice value;
        CHECK(gguf_string(gguf_find_key(g, name), &value) && slice_is(value, name));
        const gguf_tensor *t = gguf_find_tensor(g, "%s", name);
        CHECK(t);
        CHECK_BYTES_EQ(bytes.data + t->offset, (void *)&(float){(float)i}, sizeof(float));
    }
    gguf_close(g);

    size_t cuts[] = {64 * KIB, 64 * KIB + 1, header_bytes / 2, header_bytes - 1};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        test_context("%zu bytes", cuts[i]);
        CHECK(!gguf_open(write_temporary_file("cut.gguf", bytes.data, cuts[i]), &err));
        CHECK_CONTAINS(err.message, "cut.gguf: truncated: it ends inside its header");
    }
    buffer_free(&bytes);
}

TEST(a_damaged_header_is_refused_or_stays_inside_the_file) {
    int opened = 0, refused = 0;
    for (uint64_t seed = 1; seed <= 5000; seed++) {
        test_context("seed %" PRIu64, seed);
        gguf_writer w = begin_model(EXPERTS, 0);
        uint64_t state = seed, header_bytes = 24 + w.keys.size + w.directory.size;
        buffer bytes = writer_finish(&w);
        for (uint64_t n = 0; n <= seed % 3; n++) {
            bytes.data[random_next(&state) % header_bytes] = (char)random_next(&state);
        }

        error err;
        gguf *g = gguf_open(write_temporary_file("damaged.gguf", bytes.data, bytes.size), &err);
        catalog *c = g ? catalog_create(g, &err) : NULL;
        if (!c) CHECK_CONTAINS(err.message, "damaged.gguf: ");
        for (uint32_t layer = 0; c && layer < c->layer_count; layer++) {
            for (uint32_t part = 0; c->layers[layer].has_experts && part < EXPERT_PARTS; part++) {
                file_extent last = catalog_extent(c, layer, c->expert_count - 1, part);
                CHECK_LE(last.offset + last.bytes, bytes.size);
            }
        }
        opened += c != NULL;
        refused += c == NULL;
        catalog_destroy(c);
        gguf_close(g);
        buffer_free(&bytes);
    }
    CHECK_GT(opened, 100);
    CHECK_GT(refused, 100);
}
