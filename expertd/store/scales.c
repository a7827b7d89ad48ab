/* The file keeps the scales of a layer's gates and ups in tensors of their own. In memory each expert carries its two,
 * so they go wherever it goes. */
#include "store/internal.h"

#include <string.h>

static float *scales_of(const store *s, uint32_t layer, uint32_t part) {
    return s->scales + ((size_t)layer * SCALED_PARTS + part) * s->catalog->expert_count;
}

bool read_scales(store *s, error *err) {
    const catalog *c = s->catalog;
    size_t count = (size_t)c->layer_count * SCALED_PARTS * c->expert_count;
    for (uint32_t layer = s->config.first_layer; layer <= s->config.last_layer; layer++) {
        for (uint32_t part = 0; c->layers[layer].layout.scales_offset && part < SCALED_PARTS; part++) {
            if (!s->scales && !(s->scales = alloc_array(count, sizeof *s->scales, err))) return false;
            const gguf_tensor *t = c->layers[layer].scales[part];
            float *scales = scales_of(s, layer, part);
            for (uint32_t expert = 0; expert < c->expert_count; expert++) scales[expert] = 1;
            if (t && !gguf_read(c->file, t->shard, t->offset, t->bytes, scales, err)) return false;
        }
    }
    return true;
}

void stamp_scales(const store *s, uint32_t layer, uint32_t expert, uint8_t *to) {
    uint64_t offset = s->catalog->layers[layer].layout.scales_offset;
    for (uint32_t part = 0; offset && part < SCALED_PARTS; part++) {
        memcpy(to + offset + part * sizeof(float), scales_of(s, layer, part) + expert, sizeof(float));
    }
}
