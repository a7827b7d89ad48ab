#include "blank/blank.h"

#include "gguf/gguf.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { GGUF_VERSION = 3, ALIGNMENT = 32, WIDTH = 32, VOCABULARY = 256 };

typedef struct {
    buffer keys, tensors;
    uint64_t key_count, tensor_count, data_bytes;
} header;

static void put_number(buffer *b, uint64_t value, size_t bytes) {
    buffer_append(b, &value, bytes);
}

static void put_string(buffer *b, const char *string) {
    put_number(b, strlen(string), sizeof(uint64_t));
    buffer_append(b, string, strlen(string));
}

static void begin_key(header *h, const char *key, gguf_type type) {
    h->key_count++;
    put_string(&h->keys, key);
    put_number(&h->keys, type, sizeof(uint32_t));
}

static void add_count(header *h, const char *key, uint32_t value) {
    begin_key(h, key, GGUF_U32);
    put_number(&h->keys, value, sizeof value);
}

static void add_keys(header *h, blank_shape shape) {
    begin_key(h, "general.architecture", GGUF_STRING);
    put_string(&h->keys, "llama");
    begin_key(h, "llama.attention.layer_norm_rms_epsilon", GGUF_F32);
    buffer_append(&h->keys, &(float){1e-5f}, sizeof(float));
    add_count(h, "llama.block_count", shape.layer_count);
    add_count(h, "llama.expert_count", shape.expert_count);
    add_count(h, "llama.expert_used_count", shape.top_k);
    add_count(h, "llama.context_length", shape.context);
    add_count(h, "llama.embedding_length", WIDTH);
    add_count(h, "llama.attention.head_count", 1);
}

/* `count` matrices of `rows` rows. A single row is a norm's weights. */
static void add_tensor(header *h, const char *prefix, const char *name, uint64_t rows, uint64_t count) {
    uint32_t format = rows == 1 ? FORMAT_F32 : FORMAT_Q8_0;
    uint64_t shape[] = {WIDTH, rows, count};
    char full_name[64];
    snprintf(full_name, sizeof full_name, "%s%s.weight", prefix, name);
    h->tensor_count++;
    put_string(&h->tensors, full_name);
    put_number(&h->tensors, COUNT_OF(shape), sizeof(uint32_t));
    buffer_append(&h->tensors, shape, sizeof shape);
    put_number(&h->tensors, format, sizeof format);
    put_number(&h->tensors, h->data_bytes, sizeof h->data_bytes);
    h->data_bytes += ROUND_UP(block_format_bytes(format, WIDTH * rows * count), ALIGNMENT);
}

static void add_layer(header *h, uint32_t layer, uint32_t expert_count) {
    static const char *const squares[] = {"attn_q", "attn_k", "attn_v", "attn_output"};
    static const char *const experts[] = {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"};
    char prefix[24];
    snprintf(prefix, sizeof prefix, "blk.%u.", layer);
    add_tensor(h, prefix, "attn_norm", 1, 1);
    add_tensor(h, prefix, "ffn_norm", 1, 1);
    add_tensor(h, prefix, "ffn_gate_inp", expert_count, 1);
    for (size_t i = 0; i < COUNT_OF(squares); i++) add_tensor(h, prefix, squares[i], WIDTH, 1);
    for (size_t i = 0; i < COUNT_OF(experts); i++) add_tensor(h, prefix, experts[i], WIDTH, expert_count);
}

static bool write_file(int fd, const header *h, error *err) {
    buffer file = {0};
    buffer_append(&file, "GGUF", 4);
    put_number(&file, GGUF_VERSION, sizeof(uint32_t));
    put_number(&file, h->tensor_count, sizeof h->tensor_count);
    put_number(&file, h->key_count, sizeof h->key_count);
    buffer_append(&file, h->keys.data, h->keys.size);
    buffer_append(&file, h->tensors.data, h->tensors.size);
    bool ok = !(file.failed || h->keys.failed || h->tensors.failed) || error_of_memory(err);
    off_t total_bytes = (off_t)(ROUND_UP(file.size, ALIGNMENT) + h->data_bytes);
    if (ok && (write(fd, file.data, file.size) != (ssize_t)file.size || ftruncate(fd, total_bytes) != 0))
        ok = error_from_errno(err, "writing the model");
    buffer_free(&file);
    return ok;
}

bool blank_write(int fd, blank_shape shape, error *err) {
    header h = {0};
    add_keys(&h, shape);
    add_tensor(&h, "", "token_embd", VOCABULARY, 1);
    add_tensor(&h, "", "output_norm", 1, 1);
    for (uint32_t layer = 0; layer < shape.layer_count; layer++) add_layer(&h, layer, shape.expert_count);
    bool ok = write_file(fd, &h, err);
    buffer_free(&h.keys);
    buffer_free(&h.tensors);
    return ok;
}
