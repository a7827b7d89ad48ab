#include "unit/toy_experts.h"

#include "ref/ref.h"
#include "support/check.h"
#include "support/gguf_writer.h"

#include <stdio.h>

float toy_bias(uint32_t expert, uint32_t part, uint32_t row) {
    return (float)((expert * 31 + part * 7 + row) % 23) / 32 - 0.3f;
}

act_fn toy_activation(uint64_t choice) {
    return (act_fn){.kind = choice % ACT_KINDS, .alpha = 1.5f, .limit = (float)(choice / ACT_KINDS % 2)};
}

static void add_bias(gguf_writer *w, const char *part_name, uint32_t part, uint32_t rows) {
    static float values[TOY_EXPERTS * TOY_WIDTH];
    for (uint32_t i = 0; i < TOY_EXPERTS * rows; i++) values[i] = toy_bias(i / rows, part, i % rows);
    char name[64];
    snprintf(name, sizeof name, "blk.%d.ffn_%s_exps.bias", TOY_BIASED_LAYER, part_name);
    writer_add_tensor(w, name, FORMAT_F32, (uint64_t[]){rows, TOY_EXPERTS, 1}, values);
}

static void add_layer(toy_experts *toy, gguf_writer *w, uint32_t layer, uint64_t *seed) {
    static const char *const parts[] = {"gate", "up", "down"};
    static const uint32_t formats[TOY_LAYERS][EXPERT_PARTS] = {
        [1] = {FORMAT_Q4_K, FORMAT_Q5_K, FORMAT_Q6_K}, [2] = {FORMAT_Q4_0, FORMAT_F16, FORMAT_Q8_0}};
    static uint8_t blocks[sizeof(uint16_t) * TOY_EXPERTS * TOY_WIDTH * TOY_WIDTH];
    uint64_t ffn_width = layer == 1 ? 256 : 96, count = ffn_width * TOY_WIDTH * TOY_EXPERTS;
    for (uint32_t part = 0; part < EXPERT_PARTS; part++) {
        char name[64];
        snprintf(name, sizeof name, "blk.%u.ffn_%s_exps.weight", layer, parts[part]);
        uint32_t format = formats[layer][part];
        uint64_t columns = part == EXPERT_DOWN ? ffn_width : TOY_WIDTH;
        ref_randomise(format, blocks, count, 0.1f, seed);
        writer_add_tensor(w, name, format, (uint64_t[]){columns, ffn_width * TOY_WIDTH / columns, TOY_EXPERTS}, blocks);
        buffer_append(&toy->tensors[layer][part], blocks, block_format_bytes(format, count));
        if (layer == TOY_BIASED_LAYER) add_bias(w, parts[part], part, part == EXPERT_DOWN ? TOY_WIDTH : ffn_width);
    }
}

static void write_shard(toy_experts *toy, gguf_writer *w, uint64_t name_seed, uint32_t shard, uint32_t shard_count) {
    char name[64];
    snprintf(name, sizeof name, shard_count > 1 ? "toy-%" PRIu64 "-%05u-of-%05u.gguf" : "toy-%" PRIu64 ".gguf",
             name_seed, shard + 1, shard_count);
    writer_add_u32(w, "split.no", shard);
    writer_add_u32(w, "split.count", shard_count);
    writer_add_u32(w, "split.tensors.count", (TOY_LAYERS - 1) * EXPERT_PARTS + EXPERT_PARTS);
    buffer bytes = writer_finish(w);
    snprintf(toy->path, sizeof toy->path, "%s", write_temporary_file(name, bytes.data, bytes.size));
    buffer_free(&bytes);
    *w = (gguf_writer){0};
}

static toy_experts create(uint64_t seed, bool is_split) {
    toy_experts toy = {0};
    gguf_writer w = {0};
    writer_add_string(&w, "general.architecture", "toy");
    writer_add_u32(&w, "toy.block_count", TOY_LAYERS);
    writer_add_u32(&w, "toy.embedding_length", TOY_WIDTH);
    writer_add_u32(&w, "toy.expert_count", TOY_EXPERTS);
    uint64_t state = seed;
    for (uint32_t layer = 0; layer < TOY_LAYERS; layer++) {
        if (layer) add_layer(&toy, &w, layer, &state);
        if (is_split) write_shard(&toy, &w, seed, layer, TOY_LAYERS);
    }
    if (!is_split) write_shard(&toy, &w, seed, 0, 1);

    error err;
    CHECK_OK(toy.file = gguf_open(toy.path, &err), err);
    CHECK_OK(toy.catalog = catalog_create(toy.file, &err), err);
    return toy;
}

toy_experts toy_experts_create(uint64_t seed) {
    return create(seed, false);
}

toy_experts toy_experts_create_split(uint64_t seed) {
    return create(seed, true);
}

void toy_experts_destroy(toy_experts *toy) {
    for (int i = 0; i < TOY_LAYERS * EXPERT_PARTS; i++) buffer_free(&toy->tensors[i / EXPERT_PARTS][i % EXPERT_PARTS]);
    catalog_destroy(toy->catalog);
    gguf_close(toy->file);
}

slice toy_matrix(const toy_experts *toy, uint32_t layer, uint32_t expert, uint32_t part) {
    const buffer *tensor = &toy->tensors[layer][part];
    return (slice){tensor->data + tensor->size / TOY_EXPERTS * expert, tensor->size / TOY_EXPERTS};
}
