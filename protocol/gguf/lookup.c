/* Looks up an open model's shards, keys and tensors. */
#include "gguf/internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

uint32_t gguf_shard_count(const gguf *g) {
    return g->shard_count;
}

const char *gguf_shard_path(const gguf *g, uint32_t shard) {
    return g->shards[shard].path;
}

int gguf_shard_fd(const gguf *g, uint32_t shard) {
    return g->shards[shard].fd;
}

gguf_shard_size gguf_measure_shard(const gguf *g, uint32_t shard) {
    return g->shards[shard].head.size;
}

bool gguf_is_remote(const gguf *g) {
    return g->source != NULL;
}

gguf_source *gguf_source_of(const gguf *g) {
    return g->source;
}

const gguf_value *gguf_find_key(const gguf *g, const char *name) {
    return header_find_key(&g->shards[0].head, name);
}

const gguf_value *gguf_find_attached_key(const gguf *g, const char *name) {
    return g->has_attachment ? header_find_key(&g->shards[g->shard_count - 1].head, name) : NULL;
}

bool gguf_has_key_prefix(const gguf *g, const char *prefix) {
    const header *h = &g->shards[0].head;
    for (size_t i = 0; i < h->key_count; i++) {
        slice name = h->keys[i].name;
        if (slice_is((slice){name.data, MIN(name.size, strlen(prefix))}, prefix)) return true;
    }
    return false;
}

const gguf_tensor *gguf_tensors(const gguf *g, size_t *count) {
    *count = g->tensor_count;
    return g->tensors;
}

const gguf_tensor *gguf_find_tensor(const gguf *g, const char *format, ...) {
    char name[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    return find_by_name(g->tensors, g->tensor_count, sizeof *g->tensors, name);
}
