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

static void add_quantised_unit(float *sum, const weight_unit *u, bool has_minimum, const float *x, float peak) {
    int dot = 0, total = 0;
    for (int i = 0; i < UNIT_ELEMENTS; i++) {
        int8_t q = (int8_t)lrintf(x[i] * quantise_factor(peak));
        dot += u->q[i] * q;
        total += q;
    }
    *sum = fmaf(u->scale * quantise_step(peak), (float)dot, *sum);
    if (has_minimum) *sum = fmaf(-u->minimum, quantise_step(peak) * (float)total, *sum);
}

float ref_dot(uint32_t format, const uint8_t *row, const float *x, uint32_t columns) {
    const ref_format *f = formats[format];
    float sums[LANES] = {0};
    if (f->element) {
        size_t bytes = block_format_find(format)->block_bytes;
        for (uint32_t i = 0; i < columns; i++) {
            sums[i % LANES] = fmaf(f->element(row + i * bytes), x[i], sums[i % LANES]);
        }
    }
    for (uint32_t start = 0; f->unit && start < columns; start += STEP_ELEMENTS) {
        float peak = quantise_peak(x + start);
        for (uint32_t at = start; at < start + STEP_ELEMENTS; at += UNIT_ELEMENTS) {
            weight_unit u = row_unit(format, row, at / UNIT_ELEMENTS);
            add_quantised_unit(&sums[unit_lane(at / UNIT_ELEMENTS)], &u, f->has_minimum, x + at, peak);
        }
    }
    for (int half = LANES / 2; half; half /= 2) {
        for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    }
    return sums[0];
}
