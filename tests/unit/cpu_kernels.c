/* What only the CPU's vector code could get wrong. The checks that every back end takes are in tests/ops. */
#include "cpu/cpu.h"
#include "ref/format.h"
#include "support/check.h"

#include <sys/mman.h>

enum { MOST_TOKENS = 67, MOST_COLUMNS = 512, MOST_ROWS = 49, GUARD_BYTES = 4096, ROOM_BYTES = 8 * GUARD_BYTES };

static void on_each_level(void (*play)(op_batch batch)) {
    if (cpu_best_level() == CPU_SCALAR) test_skip("this CPU has no AVX2");
    for (cpu_level level = CPU_AVX2; level <= cpu_best_level(); level++) {
        error err;
        cpu_context *context = cpu_context_create(level, 1, &err);
        CHECK_OK(context, err);
        play((op_batch){.ops = cpu_context_ops(context), .context = context});
        cpu_context_destroy(context);
    }
}

static bool is_quantised(uint32_t format) {
    return ref_supports(format) && block_format_find(format)->block_elements > 1;
}

static void check_product(op_batch batch, matrix m, float *inputs, uint32_t token_count) {
    _Alignas(64) static uint8_t packed[sizeof(float[MOST_TOKENS][MOST_COLUMNS])];
    static float out[MOST_TOKENS * MOST_ROWS];
    activation in = {.values = inputs, .packed = packed, .width = m.columns};
    batch.token_count = token_count;
    batch.is_prefill = token_count > MOST_STEP_TOKENS;
    cpu_pack(&batch, in);
    batch.ops->multiply(&batch,
                        &(multiply_args){.products = &(product){.weights = m, .out = out}, .count = 1, .in = in});
    for (size_t i = 0; i < (size_t)token_count * m.rows; i++) {
        const uint8_t *row = m.data + i % m.rows * block_format_bytes(m.format, m.columns);
        float expected = ref_dot(m.format, row, inputs + i / m.rows * m.columns, m.columns);
        CHECK_EQ(out[i], expected);
    }
}

static void play_edges(op_batch batch) {
    /* Rows and tokens: whole vectors and panels, a row more or less, and more tokens than a block takes. */
    static const uint32_t shapes[][2] = {{8, 1}, {15, 2}, {16, 3}, {17, 1}, {32, 7}, {MOST_ROWS, 1}, {2, MOST_TOKENS}};
    static float inputs[MOST_TOKENS * MOST_COLUMNS];
    uint64_t seed = 1;
    ref_randomise(FORMAT_F32, (uint8_t *)inputs, COUNT_OF(inputs), 1, &seed);
    uint8_t *guarded = mmap(NULL, ROOM_BYTES + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(guarded != MAP_FAILED);
    CHECK_EQ(mprotect(guarded + GUARD_BYTES, ROOM_BYTES, PROT_READ | PROT_WRITE), 0);
    for (uint32_t format = 0; format < FORMAT_ID_LIMIT; format++) {
        for (size_t i = 0; is_quantised(format) && i < 2 * COUNT_OF(shapes); i++) {
            const block_format *geometry = block_format_find(format);
            matrix m = {.format = format, .columns = ROUND_UP(288, geometry->block_elements), .rows = shapes[i / 2][0]};
            uint64_t count = (uint64_t)m.columns * m.rows;
            uint8_t *data = guarded + GUARD_BYTES + i % 2 * (ROOM_BYTES - block_format_bytes(format, count));
            test_context("%s, %u rows, at the %s of a mapping", geometry->name, m.rows, i % 2 ? "end" : "start");
            ref_randomise(format, data, count, 0.1f, &seed);
            m.data = data;
            check_product(batch, m, inputs, shapes[i / 2][1]);
        }
    }
    munmap(guarded, ROOM_BYTES + 2 * GUARD_BYTES);
}

TEST(products_read_nothing_outside_their_matrix) {
    on_each_level(play_edges);
}

#define FORMAT_ENTRY(name) [FORMAT_##name] = &ref_##name,
static const ref_format *const formats[FORMAT_ID_LIMIT] = {REF_FORMATS(FORMAT_ENTRY)};

/* A tile that is one byte over and over, but for valid scales. */
static void fill_with_byte(uint32_t format, uint8_t *row, int byte) {
    size_t bytes = block_format_bytes(format, TILE_ELEMENTS);
    memset(row, byte, bytes);
    for (size_t at = 0; at < bytes; at += block_format_find(format)->block_bytes) {
        row[at] ^= byte == 128; /* which many formats would tame to a scale of 0 */
        formats[format]->tame(row + at, 0.1f);
    }
}

/* Some byte gives a format its largest weights throughout, and every input is 127 steps or -127. */
static void play_extremes(op_batch batch) {
    float inputs[2][TILE_ELEMENTS];
    for (size_t i = 0; i < TILE_ELEMENTS; i++) {
        inputs[0][i] = 1;
        inputs[1][i] = -1;
    }
    for (uint32_t format = 0; format < FORMAT_ID_LIMIT; format++) {
        for (int byte = 0; is_quantised(format) && byte < 256; byte++) {
            uint8_t row[2 * TILE_ELEMENTS];
            test_context("%s, byte %d", block_format_find(format)->name, byte);
            fill_with_byte(format, row, byte);
            check_product(batch, (matrix){.data = row, .format = format, .columns = TILE_ELEMENTS, .rows = 1},
                          (float *)inputs, 2);
        }
    }
}

TEST(the_largest_products_overflow_no_sum) {
    on_each_level(play_extremes);
}

enum { RUN = 7, HEADS = 4, HEAD_WIDTH = 160, CAPACITY = 64, FIRST_POSITION = 29 };

/* The run crosses from one block of keys to the next. With the windows, its tokens also start in different blocks. */
static void play_runs(op_batch batch) {
    static uint16_t cache[2][CAPACITY * HEAD_WIDTH];
    _Alignas(64) static float q[RUN][HEADS * HEAD_WIDTH], out[RUN + 1][HEADS * HEAD_WIDTH];
    _Alignas(64) static uint8_t packed[sizeof out];
    static const uint32_t windows[] = {0, 1, 2, 16, 19};
    uint64_t seed = 1;
    ref_randomise(FORMAT_F16, (uint8_t *)cache, sizeof cache / sizeof(uint16_t), 1, &seed);
    ref_randomise(FORMAT_F32, (uint8_t *)q, sizeof q / sizeof(float), 1, &seed);
    token_position positions[RUN];
    for (uint32_t t = 0; t < RUN; t++) positions[t] = (token_position){.position = FIRST_POSITION + t};
    attention_layer l = {.head_count = HEADS, .kv_head_count = 1, .head_width = HEAD_WIDTH, .scale = 0.1f};
    l.kv = (kv_cache){.keys = (uint8_t *)cache[0],
                      .values = (uint8_t *)cache[1],
                      .key_format = FORMAT_F16,
                      .value_format = FORMAT_F16,
                      .capacity = CAPACITY};
    for (size_t i = 0; i < COUNT_OF(windows); i++) {
        l.window = windows[i];
        activation all = {.values = out[0], .packed = packed, .width = HEADS * HEAD_WIDTH}, alone = all;
        alone.values = out[RUN];
        batch.token_count = RUN;
        batch.positions = positions;
        batch.ops->attention(&batch, &(attention_args){.out = all, .layer = &l, .q = q[0]});
        for (uint32_t t = 0; t < RUN; t++) {
            test_context("window %u, token %u", l.window, t);
            batch.token_count = 1;
            batch.positions = positions + t;
            batch.ops->attention(&batch, &(attention_args){.out = alone, .layer = &l, .q = q[t]});
            CHECK(isnormal(out[t][0]));
            CHECK_BYTES_EQ((const uint8_t *)out[t], (const uint8_t *)out[RUN], sizeof out[t]);
        }
    }
}

TEST(tokens_that_share_a_reading_of_the_keys_keep_their_bits) {
    on_each_level(play_runs);
}
