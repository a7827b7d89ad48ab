/* One file's header. Private to this module. */
#pragma once

#include "gguf/gguf.h"

typedef struct {
    gguf_value *keys; /* sorted by name */
    gguf_tensor *tensors;
    size_t key_count, tensor_count;
    gguf_shard_size size;
} header;

#define MOST_HEADER_BYTES (256 * MIB)

/* `start` is the first bytes of the file, and the header points into it. Call header_free whether or not this succeeds.
 */
bool header_parse(header *h, region start, uint64_t file_bytes, error *err);
void header_free(header *h);
const gguf_value *header_find_key(const header *h, const char *name);

/* 0 for a string or an array. */
uint32_t gguf_type_bytes(gguf_type type);

/* For arrays of items that start with their name. Sorting fails on a name that appears twice. */
bool sort_by_name(void *items, size_t count, size_t item_bytes, const char *noun, error *err);
const void *find_by_name(const void *items, size_t count, size_t item_bytes, const char *name);
