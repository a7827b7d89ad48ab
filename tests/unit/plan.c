/* The plan through its header: the caller's own pools, and the limits of its lists. */
#include "engine/plan/plan.h"

#include "support/check.h"
#include "support/gguf_writer.h"

enum { WIDTH = 32, VOCABULARY = 256, TRAINED_CONTEXT = 64, LAYERS = 2 };

static const plan_budget card = {.is_gpu = true, .vram_bytes = 8 * GIB, .ram_bytes = 64 * GIB};

typedef struct {
    gguf *file;
    catalog *catalog;
} dense_model;

static void add_tensor(gguf_writer *w, const char *prefix, const char *name, uint64_t rows) {
    static const float zeros[WIDTH * VOCABULARY];
    error full_name;
    error_set(&full_name, "%s%s.weight", prefix, name);
    writer_add_tensor(w, full_name.message, FORMAT_F32, (uint64_t[]){WIDTH, rows, 1}, zeros);
}

static dense_model open_dense_model(void) {
    static const char *const prefixes[LAYERS] = {"blk.0.", "blk.1."};
    static const char *const matrices[] = {"attn_q",   "attn_k", "attn_v",  "attn_output",
                                           "ffn_gate", "ffn_up", "ffn_down"};
    gguf_writer w = {0};
    writer_add_string(&w, "general.architecture", "llama");
    writer_add_u32(&w, "llama.block_count", LAYERS);
    writer_add_u32(&w, "llama.context_length", TRAINED_CONTEXT);
    writer_add_u32(&w, "llama.embedding_length", WIDTH);
    writer_add_u32(&w, "llama.feed_forward_length", WIDTH);
    writer_add_u32(&w, "llama.attention.head_count", 1);
    writer_add_u32(&w, "llama.attention.layer_norm_rms_epsilon", 1);
    add_tensor(&w, "", "token_embd", VOCABULARY);
    add_tensor(&w, "", "output_norm", 1);
    for (size_t layer = 0; layer < LAYERS; layer++) {
        add_tensor(&w, prefixes[layer], "attn_norm", 1);
        add_tensor(&w, prefixes[layer], "ffn_norm", 1);
        for (size_t i = 0; i < COUNT_OF(matrices); i++) add_tensor(&w, prefixes[layer], matrices[i], WIDTH);
    }
    buffer bytes = writer_finish(&w);
    error err;
    dense_model m = {.file = gguf_open(write_temporary_file("dense.gguf", bytes.data, bytes.size), &err)};
    buffer_free(&bytes);
    CHECK_OK(m.file, err);
    m.catalog = catalog_create(m.file, &err);
    CHECK_OK(m.catalog, err);
    return m;
}

static void close_dense_model(dense_model m) {
    catalog_destroy(m.catalog);
    gguf_close(m.file);
}

static choice given(uint64_t value) {
    return (choice){.value = value, .source = FROM_FLAG};
}

static uint64_t ram_pool_bytes(const plan *p, const char *name) {
    for (const memory_pool *each = p->pools; each < p->pools + p->pool_count; each++) {
        if (each->tier == TIER_RAM && strcmp(each->name, name) == 0) return each->bytes;
    }
    FAIL("there is no pool %s", name);
}

TEST(a_callers_pools_follow_the_slots_and_the_context) {
    dense_model m = open_dense_model();
    plan_settings settings = {.sequences = given(3), .context = given(3000)};
    plan plain, p;
    error err;
    CHECK_OK(plan_make(&plain, m.catalog, &settings, &card, &err), err);

    settings.extras = (plan_extras){
        .overhead = {.fixed_bytes = 1, .sequence_bytes = 10, .logit_bytes = 100, .token_bytes = 1000},
        .pools = {{"rounded", "", {.prompt_token_bytes = 3000, .least_prompt_bytes = MIB}},
                  {"floored", "", {.prompt_token_bytes = 3000, .least_prompt_bytes = 5 * MIB}}},
    };
    CHECK_OK(plan_make(&p, m.catalog, &settings, &card, &err), err);
    CHECK_EQ(ram_pool_bytes(&p, "overhead") - ram_pool_bytes(&plain, "overhead"), 3076831);
    CHECK_EQ(ram_pool_bytes(&p, "rounded"), 3 * MIB);
    CHECK_EQ(ram_pool_bytes(&p, "floored"), 5 * MIB);
    CHECK_EQ(p.totals[TIER_RAM] - plain.totals[TIER_RAM], 3076831 + 8 * MIB);
    close_dense_model(m);
}

TEST(a_pool_too_many_fails_the_plan_and_overwrites_nothing) {
    dense_model m = open_dense_model();
    plan_settings settings = {.serves = true, .draft_tokens = {.value = 1, .source = FROM_FLAG}};
    plan plain, p;
    error err;
    CHECK_OK(plan_make(&plain, m.catalog, &settings, &card, &err), err);

    uint32_t refused_count = 0;
    for (uint32_t count = 1; count <= MOST_PLAN_POOLS; count++) {
        test_context("%u extra pools", count);
        settings.extras.pools[count - 1] = (extra_pool){"extra", "", {.fixed_bytes = 1}};
        bool is_made = plan_make(&p, m.catalog, &settings, &card, &err);
        CHECK_EQ(is_made, plain.pool_count + count <= MOST_PLAN_POOLS);
        CHECK_EQ(p.pool_count, MIN(plain.pool_count + count, MOST_PLAN_POOLS));
        CHECK_EQ(p.totals[TIER_VRAM], plain.totals[TIER_VRAM]);
        CHECK_EQ(p.totals[TIER_RAM], plain.totals[TIER_RAM] + count);
        if (is_made) continue;
        CHECK_CONTAINS(err.message, "pools, and the limit is");
        refused_count++;
    }
    CHECK_GT(refused_count, 0);
    close_dense_model(m);
}

TEST(no_notice_crowds_out_another) {
    static const char *const parts[] = {"trained for 64", "KV in host memory", "1 layers", "no experts", "--pin"};
    dense_model m = open_dense_model();
    plan_settings settings = {
        .context = given(TRAINED_CONTEXT + 1),
        .offloads_kv = given(false),
        .device_layers = given(LAYERS - 1),
        .pin_bytes = given(0),
        .has_remote_daemon = true,
    };
    plan p;
    error err;
    CHECK_OK(plan_make(&p, m.catalog, &settings, &card, &err), err);
    CHECK(p.notice_count == COUNT_OF(parts));
    for (size_t i = 0; i < COUNT_OF(parts); i++) CHECK_CONTAINS(p.notices[i].message, parts[i]);
    close_dense_model(m);
}
