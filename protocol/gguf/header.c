#include "gguf/header.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_KEYS = 1 << 16, MOST_TENSORS = 1 << 20, LONGEST_TENSOR_NAME = 63 };
#define MOST_ELEMENTS ((uint64_t)1 << 48)

/* Past the end it yields zeros and remembers, so a caller checks once per item. */
typedef struct {
    const uint8_t *data;
    uint64_t at, end;
    bool overran;
    uint64_t needed; /* where the first overrun would have ended */
} reader;

static const uint8_t *take(reader *r, uint64_t bytes) {
    if (!r->overran && bytes > r->end - r->at) {
        r->overran = true;
        r->needed = r->at + MIN(bytes, MOST_HEADER_BYTES + 1);
    }
    if (r->overran) return NULL;
    r->at += bytes;
    return r->data + r->at - bytes;
}

static uint64_t take_number(reader *r, uint32_t bytes) {
    uint64_t value = 0;
    const uint8_t *data = take(r, bytes);
    if (data) memcpy(&value, data, bytes);
    return value;
}

static slice take_string(reader *r) {
    uint64_t size = take_number(r, 8);
    const uint8_t *data = take(r, size);
    return data ? (slice){(const char *)data, size} : slice_of("");
}

static bool parse_key(reader *r, gguf_value *v, error *err) {
    v->name = take_string(r);
    uint64_t type = take_number(r, 4);
    v->is_array = type == GGUF_ARRAY;
    if (v->is_array) type = take_number(r, 4);
    v->count = v->is_array ? take_number(r, 8) : 1;
    if (type > GGUF_F64 || type == GGUF_ARRAY) {
        return error_set(err, "key %.*s has the unknown value type %" PRIu64, SLICE_ARGS(v->name), type);
    }
    v->type = (gguf_type)type;
    v->data = r->data + r->at;
    if (v->type == GGUF_STRING) {
        for (uint64_t i = 0; i < v->count && !r->overran; i++) take_string(r);
    } else {
        take(r, MIN(v->count, MOST_ELEMENTS) * gguf_type_bytes(v->type));
    }
    return true;
}

static bool parse_tensor(reader *r, gguf_tensor *t, error *err) {
    t->name = take_string(r);
    uint64_t dimensions = take_number(r, 4), elements = 1;
    if (t->name.size > LONGEST_TENSOR_NAME)
        return error_set(err, "its name is longer than %d bytes", LONGEST_TENSOR_NAME);
    if (dimensions > 4) return error_set(err, "it has %" PRIu64 " dimensions, and 4 is the most", dimensions);
    for (uint64_t i = 0; i < 4; i++) t->shape[i] = i < dimensions ? take_number(r, 8) : 1;
    t->format = (uint32_t)take_number(r, 4);
    t->offset = take_number(r, 8);
    if (r->overran) return true;

    for (int i = 0; i < 4; i++) {
        if (!t->shape[i] || __builtin_mul_overflow(elements, t->shape[i], &elements) || elements > MOST_ELEMENTS) {
            return error_set(err, "it has the impossible size %" PRIu64, t->shape[i]);
        }
    }
    const block_format *format = block_format_find(t->format);
    if (!format)
        return error_set(err, "it has the unknown block format id %u: download another quantisation", t->format);
    if (t->shape[0] % format->block_elements) {
        return error_set(err, "its rows of %" PRIu64 " are no whole number of %s blocks", t->shape[0], format->name);
    }
    t->bytes = block_format_bytes(t->format, elements);
    return true;
}

/* Turns offsets in the data into offsets in the file. */
static bool place_tensors(header *h, const reader *r, uint64_t file_bytes, error *err) {
    int64_t alignment = 32;
    const gguf_value *key = header_find_key(h, "general.alignment");
    if (key && (!gguf_integer(key, 0, &alignment) || alignment < 1 || alignment > UINT32_MAX ||
                (alignment & (alignment - 1)))) {
        return error_set(err, "general.alignment is not a power of two");
    }
    uint64_t start = ROUND_UP(r->at, (uint64_t)alignment), end = 0;
    for (size_t i = 0; i < h->tensor_count; i++) {
        gguf_tensor *t = &h->tensors[i];
        if (t->offset % (uint64_t)alignment || t->offset < end || t->offset > MOST_ELEMENTS * 16) {
            return error_set(err, "tensor %.*s has the offset %" PRIu64 ", which is misaligned or overlaps another",
                             SLICE_ARGS(t->name), t->offset);
        }
        end = t->offset + t->bytes;
        t->offset += start;
    }
    if (h->tensor_count && start + end > file_bytes) {
        return error_set(err,
                         "truncated: it has %" PRIu64 " bytes, but its tensors need %" PRIu64 ": download it again",
                         file_bytes, start + end);
    }
    h->size = (gguf_shard_size){r->at, file_bytes};
    return true;
}

static bool refuse_foreign(const uint8_t *file, uint64_t file_bytes, error *err) {
    size_t size = MIN(file_bytes, 512);
    if (!file || !size) return error_set(err, "not a GGUF file: it is empty");
    if (memmem(file, size, "git-lfs", 7)) {
        return error_set(err, "not a GGUF file but a Git LFS pointer: run `git lfs pull`, or download the file itself");
    }
    if (size > 9 && file[8] == '{' && file[7] == 0) {
        return error_set(err, "not a GGUF file but safetensors: convert it, or download a GGUF of the model");
    }
    if (memmem(file, size, "<html", 5) || memmem(file, size, "<HTML", 5) || memmem(file, size, "<!", 2)) {
        return error_set(
            err,
            "not a GGUF file but an HTML page: the download probably failed; fetch the file's own link, or use -hf");
    }
    return error_set(err, "not a GGUF file: it does not start with \"GGUF\"");
}

bool header_refuse_unended(uint64_t end, uint64_t file_bytes, error *err) {
    if (end < file_bytes) {
        return error_set(err, "its header is damaged, or longer than the limit of %s", size_format(end).text);
    }
    return error_set(err, "truncated: it ends inside its header, after %" PRIu64 " bytes: download it again",
                     file_bytes);
}

bool header_parse(header *h, region start, uint64_t file_bytes, error *err) {
    reader r = {.data = start.data, .end = MIN(start.bytes, MOST_HEADER_BYTES)};
    const uint8_t *magic = take(&r, 4);
    if (!magic || memcmp(magic, "GGUF", 4) != 0) return refuse_foreign(start.data, start.bytes, err);
    uint64_t version = take_number(&r, 4), tensor_count = take_number(&r, 8), key_count = take_number(&r, 8);
    if (!r.overran && version != 2 && version != 3) {
        return error_set(err, "GGUF version %" PRIu64 " is not supported: only 2 and 3, little endian, are", version);
    }
    if (key_count > MOST_KEYS || tensor_count > MOST_TENSORS) {
        return error_set(err, "it claims %" PRIu64 " keys and %" PRIu64 " tensors, and the limits are %d and %d",
                         key_count, tensor_count, MOST_KEYS, MOST_TENSORS);
    }
    if (!(h->keys = alloc_array(key_count, sizeof *h->keys, err))) return false;
    if (!(h->tensors = alloc_array(tensor_count, sizeof *h->tensors, err))) return false;

    while (h->key_count < key_count && !r.overran) {
        if (!parse_key(&r, &h->keys[h->key_count++], err)) return false;
    }
    while (h->tensor_count < tensor_count && !r.overran) {
        gguf_tensor *t = &h->tensors[h->tensor_count++];
        if (!parse_tensor(&r, t, err)) return error_prefix(err, "tensor %.*s", SLICE_ARGS(t->name));
    }
    h->needed_bytes = r.needed;
    if (r.overran) return header_refuse_unended(r.end, file_bytes, err);
    return sort_by_name(h->keys, h->key_count, sizeof *h->keys, "key", err) && place_tensors(h, &r, file_bytes, err);
}

void header_free(header *h) {
    free(h->keys);
    free(h->tensors);
    *h = (header){0};
}

const gguf_value *header_find_key(const header *h, const char *name) {
    return find_by_name(h->keys, h->key_count, sizeof *h->keys, name);
}

static int compare_names(const void *left, const void *right) {
    const slice *a = left, *b = right;
    int order = memcmp(a->data, b->data, MIN(a->size, b->size));
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

bool sort_by_name(void *items, size_t count, size_t item_bytes, const char *kind, error *err) {
    qsort(items, count, item_bytes, compare_names);
    for (size_t i = 1; i < count; i++) {
        const char *item = (const char *)items + i * item_bytes;
        if (compare_names(item - item_bytes, item) == 0) {
            return error_set(err, "%s %.*s appears twice", kind, SLICE_ARGS(*(const slice *)item));
        }
    }
    return true;
}

const void *find_by_name(const void *items, size_t count, size_t item_bytes, const char *name) {
    slice wanted = slice_of(name);
    return bsearch(&wanted, items, count, item_bytes, compare_names);
}
