#include "gguf/header.h"

#include <string.h>

uint32_t gguf_type_bytes(gguf_type type) {
    static const uint8_t bytes[] = {
        [GGUF_U8] = 1,  [GGUF_I8] = 1,  [GGUF_BOOL] = 1, [GGUF_U16] = 2, [GGUF_I16] = 2, [GGUF_U32] = 4,
        [GGUF_I32] = 4, [GGUF_F32] = 4, [GGUF_U64] = 8,  [GGUF_I64] = 8, [GGUF_F64] = 8,
    };
    return bytes[type];
}

bool gguf_integer(const gguf_value *v, uint64_t index, int64_t *out) {
    if (!v || index >= v->count || v->type == GGUF_F32 || v->type == GGUF_F64) return false;
    uint32_t bytes = gguf_type_bytes(v->type), spare_bits = 64 - 8 * bytes;
    if (!bytes) return false;
    uint64_t bits = 0;
    memcpy(&bits, v->data + index * bytes, bytes);
    bool is_signed = v->type == GGUF_I8 || v->type == GGUF_I16 || v->type == GGUF_I32 || v->type == GGUF_I64;
    if (!is_signed && bits > INT64_MAX) return false;
    *out = is_signed ? (int64_t)(bits << spare_bits) >> spare_bits : (int64_t)bits;
    return true;
}

bool gguf_real(const gguf_value *v, uint64_t index, double *out) {
    if (!v || index >= v->count) return false;
    int64_t integer;
    if (v->type == GGUF_F64) {
        memcpy(out, v->data + index * sizeof *out, sizeof *out);
    } else if (v->type == GGUF_F32) {
        float single;
        memcpy(&single, v->data + index * sizeof single, sizeof single);
        *out = single;
    } else if (gguf_integer(v, index, &integer)) {
        *out = (double)integer;
    } else {
        return false;
    }
    return true;
}

bool gguf_string(const gguf_value *v, slice *out) {
    if (!v || v->type != GGUF_STRING || v->is_array) return false;
    const uint8_t *cursor = v->data;
    *out = gguf_next_string(&cursor);
    return true;
}

slice gguf_next_string(const uint8_t **cursor) {
    uint64_t size;
    memcpy(&size, *cursor, sizeof size);
    slice string = {(const char *)*cursor + sizeof size, size};
    *cursor += sizeof size + size;
    return string;
}
