#include "ref/format.h"

#define FORMAT_ENTRY(name) [FORMAT_##name] = &ref_##name,
static const ref_format *const formats[FORMAT_ID_LIMIT] = {REF_FORMATS(FORMAT_ENTRY)};

bool ref_supports(uint32_t format) {
    return format < FORMAT_ID_LIMIT && formats[format];
}

bool ref_check_format(const gguf_tensor *tensor, error *err) {
#define FORMAT_NAME(name) " " #name
    if (ref_supports(tensor->format)) return true;
    return error_set(err, "tensor %.*s is %s (id %u), which is not supported: download a quantisation that uses only%s",
                     SLICE_ARGS(tensor->name), block_format_find(tensor->format)->name, tensor->format,
                     REF_FORMATS(FORMAT_NAME));
}

static weight_unit row_unit(uint32_t format, const uint8_t *row, uint32_t unit) {
    const block_format *geometry = block_format_find(format);
    uint32_t units_per_block = geometry->block_elements / UNIT_ELEMENTS;
    return formats[format]->unit(row + (size_t)(unit / units_per_block) * geometry->block_bytes,
                                 unit % units_per_block);
}

void ref_decode(uint32_t format, float *out, const uint8_t *blocks, uint32_t count) {
    if (formats[format]->element) {
        size_t bytes = block_format_find(format)->block_bytes;
        for (uint32_t i = 0; i < count; i++) out[i] = formats[format]->element(blocks + i * bytes);
        return;
    }
    for (uint32_t unit = 0; unit < count / UNIT_ELEMENTS; unit++) {
        weight_unit u = row_unit(format, blocks, unit);
        for (uint32_t i = 0; i < UNIT_ELEMENTS; i++) *out++ = u.scale * (float)u.q[i] - u.minimum;
    }
}

void ref_encode(uint32_t format, uint8_t *blocks, const float *in, uint32_t count) {
    const block_format *geometry = block_format_find(format);
    for (uint32_t i = 0; i < count; i += geometry->block_elements, blocks += geometry->block_bytes) {
        formats[format]->encode(blocks, in + i);
    }
}

void ref_randomise(uint32_t format, uint8_t *blocks, uint64_t count, float spread, uint64_t *seed) {
    const block_format *geometry = block_format_find(format);
    for (uint64_t i = 0; i < count; i += geometry->block_elements, blocks += geometry->block_bytes) {
        for (uint32_t at = 0; at < geometry->block_bytes; at += 8) {
            uint64_t bits = random_next(seed);
            memcpy(blocks + at, &bits, MIN(8, geometry->block_bytes - at));
        }
        formats[format]->tame(blocks, spread);
    }
}

static float dot_floats(uint32_t format, const uint8_t *row, const float *x, uint32_t columns) {
    size_t bytes = block_format_find(format)->block_bytes;
    float sums[LANES] = {0};
    for (uint32_t i = 0; i < columns; i++) {
        sums[i % LANES] = fmaf(formats[format]->element(row + i * bytes), x[i], sums[i % LANES]);
    }
    for (int half = LANES / 2; half; half /= 2) {
        for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    }
    return sums[0];
}

/* Adds the group of `size` weights from column `first` to its tile's sum. */
static float add_group(float sum, uint32_t format, const uint8_t *row, const float *x, uint32_t first, uint32_t size) {
    float peak = quantise_peak(x + (first - first % STEP_ELEMENTS)), factor = quantise_factor(peak);
    int dot = 0, total = 0;
    weight_unit u = {0};
    for (uint32_t at = first; at < first + size; at += UNIT_ELEMENTS) {
        u = row_unit(format, row, at / UNIT_ELEMENTS);
        for (uint32_t i = 0; i < UNIT_ELEMENTS; i++) {
            int8_t q = (int8_t)lrintf(x[at + i] * factor);
            dot += u.q[i] * q;
            total += q;
        }
    }
    float step = quantise_step(peak);
    sum = fmaf(u.scale * (float)dot, step, sum);
    return formats[format]->has_minimum ? fmaf(-u.minimum, step * (float)total, sum) : sum;
}

float ref_dot(uint32_t format, const uint8_t *row, const float *x, uint32_t columns) {
    if (formats[format]->element) return dot_floats(format, row, x, columns);
    uint32_t group_size = HAS_UNIT_GROUPS(format) ? UNIT_ELEMENTS : STEP_ELEMENTS;
    float sum = 0;
    for (uint32_t tile = 0; tile < columns; tile += TILE_ELEMENTS) {
        float tile_sum = 0;
        for (uint32_t at = tile; at < MIN(tile + TILE_ELEMENTS, columns); at += group_size) {
            tile_sum = add_group(tile_sum, format, row, x, at, group_size);
        }
        sum += tile_sum;
    }
    return sum;
}
