#include "catalog/catalog.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NOT_A_MODEL(what) "this is " what ", not a model: name the model's own file"
#define DRAFT_ALONE NOT_A_MODEL("a draft head alone")

static bool check_is_model(const gguf *file, slice *architecture, error *err) {
    slice type = {0};
    size_t tensor_count;
    gguf_tensors(file, &tensor_count);
    gguf_string(gguf_find_key(file, "general.type"), &type);
    if (slice_is(type, "adapter"))
        return error_set(err, "this is a LoRA adapter, not a model: merge it into its model");
    if (slice_is(type, "imatrix")) return error_set(err, NOT_A_MODEL("an importance matrix"));
    if (!gguf_string(gguf_find_key(file, "general.architecture"), architecture)) {
        return error_set(err, "the key general.architecture is missing");
    }
    if (slice_is(*architecture, "clip")) {
        return error_set(err, NOT_A_MODEL("a vision projector"));
    }
    if (slice_is(*architecture, "gemma4-assistant")) return error_set(err, DRAFT_ALONE);
    if (!tensor_count)
        return error_set(err, "this file holds only a vocabulary, and no weights: name the model's own file");
    if (gguf_has_key_prefix(file, "prism.hadamard.")) {
        return error_set(
            err, "its weights are rotated (prism.hadamard), which is not supported: download another quantisation");
    }
    return true;
}

/* An absent key reads as 0. */
static bool read_count(const gguf *file, slice architecture, const char *key, int64_t most, int64_t *out, error *err) {
    char name[256];
    snprintf(name, sizeof name, "%.*s.%s", SLICE_ARGS(architecture), key);
    const gguf_value *value = gguf_find_key(file, name);
    *out = 0;
    if (!value || (gguf_integer(value, 0, out) && *out >= 0 && *out <= most)) return true;
    return error_set(err, "the key %s must be a whole number up to %" PRId64, name, most);
}

static bool check_shape(const gguf_tensor *t, uint64_t columns, uint64_t rows, uint64_t experts, error *err) {
    if (t->shape[0] == columns && t->shape[1] == rows && t->shape[2] == experts && t->shape[3] == 1) return true;
    return error_set(err,
                     "tensor %.*s is [%" PRIu64 ", %" PRIu64 ", %" PRIu64 "], but the keys and the other tensors imply "
                     "[%" PRIu64 ", %" PRIu64 ", %" PRIu64 "]",
                     SLICE_ARGS(t->name), t->shape[0], t->shape[1], t->shape[2], columns, rows, experts);
}

/* NAME.scale lies beside NAME.weight. */
static bool find_scales(const catalog *c, catalog_layer *layer, error *err) {
    for (int part = 0; part < SCALED_PARTS; part++) {
        slice stem = layer->tensors[part]->name;
        stem.size -= strlen("weight");
        const gguf_tensor *t = layer->scales[part] = gguf_find_tensor(c->file, "%.*sscale", SLICE_ARGS(stem));
        if (t &&
            (t->format != FORMAT_F32 || t->shape[0] != c->expert_count || t->bytes != sizeof(float) * t->shape[0])) {
            return error_set(err, "tensor %.*s must hold one F32 for each of the %u experts", SLICE_ARGS(t->name),
                             c->expert_count);
        }
    }
    return true;
}

static bool add_layer(catalog *c, uint32_t index, error *err) {
    const gguf_tensor *fused = gguf_find_tensor(c->file, "blk.%u.ffn_gate_up_exps.weight", index);
    const gguf_tensor *gate = fused ? fused : gguf_find_tensor(c->file, "blk.%u.ffn_gate_exps.weight", index);
    const gguf_tensor *up = fused ? fused : gguf_find_tensor(c->file, "blk.%u.ffn_up_exps.weight", index);
    const gguf_tensor *down = gguf_find_tensor(c->file, "blk.%u.ffn_down_exps.weight", index);
    if (!gate && !up && !down) return true;
    if (!gate || !up || !down) {
        return error_set(err, "tensor blk.%u.ffn_%s_exps.weight is missing", index,
                         !gate ? "gate"
                         : !up ? "up"
                               : "down");
    }
    uint64_t ffn_width = down->shape[0], rows = fused ? 2 * ffn_width : ffn_width;
    if (!check_shape(gate, c->width, rows, c->expert_count, err) ||
        !check_shape(up, c->width, rows, c->expert_count, err) ||
        !check_shape(down, ffn_width, c->width, c->expert_count, err)) {
        return false;
    }
    if (c->width % 32 || ffn_width % 32 || ffn_width > MOST_WIDTH) {
        return error_set(err, "the widths of tensor %.*s must be multiples of 32, up to %d", SLICE_ARGS(down->name),
                         MOST_WIDTH);
    }

    catalog_layer *layer = &c->layers[index];
    *layer =
        (catalog_layer){true, {.width = c->width, .ffn_width = (uint32_t)ffn_width}, c->host_bytes, {gate, up, down}};
    expert_layout *layout = &layer->layout;
    for (int part = 0; part < EXPERT_PARTS; part++) {
        layout->formats[part] = layer->tensors[part]->format;
        layout->offsets[part] = ROUND_UP(layout->bytes, 256);
        layout->bytes = layout->offsets[part] + block_format_bytes(layout->formats[part], c->width * ffn_width);
    }
    if (!find_scales(c, layer, err)) return false;
    if (layer->scales[EXPERT_GATE] || layer->scales[EXPERT_UP]) {
        layout->scales_offset = ROUND_UP(layout->bytes, 16);
        layout->bytes = layout->scales_offset + SCALED_PARTS * sizeof(float);
    }
    layout->bytes = ROUND_UP(layout->bytes, PAGE_BYTES);
    c->host_bytes += layout->bytes * c->expert_count;
    c->largest_expert_bytes = MAX(c->largest_expert_bytes, layout->bytes);
    c->largest_ffn_width = MAX(c->largest_ffn_width, layout->ffn_width);
    return true;
}

static bool has_first_layer(const gguf *file) {
    static const char prefix[] = "blk.0.";
    size_t count;
    const gguf_tensor *tensors = gguf_tensors(file, &count);
    for (const gguf_tensor *t = tensors; t < tensors + count; t++) {
        if (slice_is((slice){t->name.data, MIN(t->name.size, sizeof prefix - 1)}, prefix)) return true;
    }
    return false;
}

static bool fill_catalog(catalog *c, error *err) {
    slice architecture = {0};
    int64_t blocks, drafts, experts, width;
    if (!check_is_model(c->file, &architecture, err) ||
        !read_count(c->file, architecture, "block_count", MOST_LAYERS, &blocks, err) ||
        !read_count(c->file, architecture, "nextn_predict_layers", blocks, &drafts, err) ||
        !read_count(c->file, architecture, "expert_count", MOST_EXPERTS, &experts, err) ||
        !read_count(c->file, architecture, "embedding_length", MOST_WIDTH, &width, err)) {
        return false;
    }
    if (!blocks || !width) {
        return error_set(err, "the key %.*s.%s is missing or 0", SLICE_ARGS(architecture),
                         blocks ? "embedding_length" : "block_count");
    }
    if (drafts && (drafts == blocks || !has_first_layer(c->file))) {
        return error_set(err, DRAFT_ALONE);
    }
    c->layer_count = (uint32_t)(blocks - drafts);
    c->expert_count = (uint32_t)experts;
    c->width = (uint32_t)width;
    for (uint32_t i = 0; i < c->layer_count; i++) {
        if (!add_layer(c, i, err)) return false;
    }
    if (!c->host_bytes) c->expert_count = 0;
    return true;
}

catalog *catalog_create(const gguf *file, error *err) {
    catalog *c = alloc_zeroed(sizeof *c, err);
    if (!c) return NULL;
    c->file = file;
    if (fill_catalog(c, err)) return c;
    error_prefix(err, "%s", gguf_shard_path(file, 0));
    catalog_destroy(c);
    return NULL;
}

void catalog_destroy(catalog *c) {
    free(c);
}

file_extent catalog_extent(const catalog *c, uint32_t layer, uint32_t expert, uint32_t part) {
    const catalog_layer *l = &c->layers[layer];
    const gguf_tensor *t = l->tensors[part];
    uint64_t bytes = block_format_bytes(t->format, (uint64_t)l->layout.width * l->layout.ffn_width);
    bool follows_gate = part == EXPERT_UP && t == l->tensors[EXPERT_GATE];
    return (file_extent){t->shard, t->offset + t->bytes / c->expert_count * expert + (follows_gate ? bytes : 0), bytes};
}

uint64_t catalog_host_offset(const catalog *c, uint32_t layer, uint32_t expert) {
    return c->layers[layer].host_offset + c->layers[layer].layout.bytes * expert;
}

uint64_t catalog_layers_bytes(const catalog *c, uint32_t first, uint32_t last) {
    uint64_t bytes = 0;
    for (uint32_t layer = first; layer <= last; layer++) bytes += c->layers[layer].layout.bytes * c->expert_count;
    return bytes;
}
