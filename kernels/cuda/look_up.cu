/* Rows of an embedding table, decoded and scaled. blockIdx.x is the token, and a thread owns a unit. */
#include "cuda/formats.cuh"

namespace {

constexpr uint32_t THREADS = 128;

__global__ void look_up_rows(uint32_t *halt, float *out, matrix table, const uint32_t *tokens, float scale) {
    uint32_t unit = blockIdx.y * THREADS + threadIdx.x;
    if (is_halted(halt) || unit * UNIT_ELEMENTS >= table.columns) return;
    size_t token = load_fresh<uint32_t>(tokens + blockIdx.x);
    float4 values[4] = {};
    weight_formats::choose(table.format, [&](auto format) {
        expand_unit<decltype(format)>(values, table.data + token * bytes_of<decltype(format)>(table.columns), unit);
    });
    out += static_cast<size_t>(blockIdx.x) * table.columns + unit * UNIT_ELEMENTS;
#pragma unroll
    for (uint32_t i = 0; i < 4; i++) store(out + i * QUAD, values[i] * scale);
}

} // namespace

void cuda_look_up(const op_batch *batch, const look_up_args *a) {
    uint32_t units = a->table->columns / UNIT_ELEMENTS;
    launch_shape shape = {{batch->token_count, DIVIDE_UP(units, THREADS)}, threads_for(units, THREADS)};
    launch(batch, "look_up", look_up_rows, shape, a->out, *a->table, a->tokens, a->scale);
}
