/* multiply and expert_ffn: which kernel takes which matrices. The choice follows from the formats, the shapes and the
 * number of tokens, and never from where the weights lie. */
#include "cuda/product_work.h"
#include "ops/scratch.h"

/* A step with fewer tokens gains nothing from tensor cores, and one with fewer rows could not fill the card. */
enum { LEAST_TILED_TOKENS = 5, LEAST_TILED_ROWS = 4096 };

static row_layout row_layout_of(uint32_t format, uint32_t columns) {
    return (row_layout){.format = format,
                        .row_bytes = (uint32_t)block_format_bytes(format, columns),
                        .tile_bytes = (uint32_t)block_format_bytes(format, TILE_ELEMENTS)};
}

/* ---- Dense matrices. */

static dense_work no_products(const op_batch *batch, const multiply_args *a) {
    return (dense_work){.token_count = batch->token_count, .in = a->in};
}

static dense_matrix *add_dense(dense_work *work, const product *p) {
    dense_matrix *item = &work->items[work->count++];
    *item = (dense_matrix){
        .p = *p, .layout = row_layout_of(p->weights.format, p->weights.columns), .out_stride = p->weights.rows};
    return item;
}

static dense_work all_products(const op_batch *batch, const multiply_args *a) {
    dense_work work = no_products(batch, a);
    for (uint32_t i = 0; i < a->count; i++) add_dense(&work, &a->products[i]);
    return work;
}

static bool is_worth_tiles(const op_batch *batch, const multiply_args *a) {
    const cuda_context *context = batch->context;
    uint32_t rows = 0;
    for (const product *p = a->products; p < a->products + a->count; p++) {
        if (is_float_format(p->weights.format)) return false;
        rows += p->weights.rows;
    }
    return context->fast_paths & FAST_PRODUCTS && batch->token_count >= LEAST_TILED_TOKENS && rows >= LEAST_TILED_ROWS;
}

static void multiply_long_ubatch(const op_batch *batch, const dense_work *all) {
    product_work quantised = {.dense = {.token_count = all->token_count, .in = all->in}};
    product_work singles = quantised, halves = quantised;
    for (const dense_matrix *item = all->items; item < all->items + all->count; item++) {
        uint32_t format = item->layout.format;
        product_work *kind = format == FORMAT_F32 ? &singles : is_float_format(format) ? &halves : &quantised;
        kind->dense.items[kind->dense.count++] = *item;
    }
    if (quantised.dense.count) cuda_tile_products(batch, &quantised);
    if (singles.dense.count) cuda_multiply_f32(batch, &singles);
    if (halves.dense.count) cuda_multiply_by_blas(batch, &halves.dense);
}

/* Each chunk of tokens reads the weights again, so those in host memory first come to scratch, a slice at a time. */
static void multiply_across_link(const op_batch *batch, const multiply_args *a, const product *whole) {
    cuda_context *context = batch->context;
    uint32_t slice_rows = link_slice_rows(&whole->weights);
    for (uint32_t first = 0; first < whole->weights.rows; first += slice_rows) {
        dense_work work = no_products(batch, a);
        dense_matrix *item = add_dense(&work, whole);
        product *part = &item->p;
        part->weights.data = batch->scratch;
        part->weights.rows = MIN(slice_rows, whole->weights.rows - first);
        part->out += first;
        if (part->bias) part->bias += first;

        size_t row_bytes = item->layout.row_bytes;
        cuda_launch_held(context);
        context->ends_in_decode_kernel = false;
        cudaError_t status =
            cudaMemcpyAsync(batch->scratch, whole->weights.data + first * row_bytes, part->weights.rows * row_bytes,
                            cudaMemcpyDefault, context->streams[QUEUE_MAIN]);
        cuda_note(context, status, "multiply");
        multiply_long_ubatch(batch, &work);
    }
}

void cuda_multiply(const op_batch *batch, const multiply_args *a) {
    if (!is_long_ubatch(batch)) {
        product_work work = {.dense = all_products(batch, a)};
        if (is_worth_tiles(batch, a)) {
            cuda_tile_products(batch, &work);
        } else {
            cuda_stream_products(batch, &work);
        }
        return;
    }
    dense_work in_place = no_products(batch, a);
    for (const product *p = a->products; p < a->products + a->count; p++) {
        if (comes_in_slices(&p->weights)) {
            multiply_across_link(batch, a, p);
        } else {
            add_dense(&in_place, p);
        }
    }
    multiply_long_ubatch(batch, &in_place);
}

/* ---- Experts. */

static expert_matrix describe_part(const expert_layout *layout, uint32_t part) {
    bool is_down = part == EXPERT_DOWN;
    return (expert_matrix){
        .offset = layout->offsets[part],
        .scale_offset = is_down ? 0 : layout->vector_offsets[GATE_SCALE + part],
        .bias_offset = layout->vector_offsets[GATE_BIAS + part],
        .layout = row_layout_of(layout->formats[part], is_down ? layout->ffn_width : layout->width),
    };
}

static expert_work describe_experts(const expert_ffn_args *a, bool is_up) {
    const expert_layout *layout = a->layout;
    expert_work work = {
        .args = *a,
        .is_up = is_up,
        .first = describe_part(layout, is_up ? EXPERT_GATE : EXPERT_DOWN),
        .second = describe_part(layout, is_up ? EXPERT_UP : EXPERT_DOWN),
        .rows = is_up ? layout->ffn_width : layout->width,
        .vectors_offset = layout->offsets[EXPERT_DOWN] +
                          block_format_bytes(layout->formats[EXPERT_DOWN], (uint64_t)layout->width * layout->ffn_width),
    };
    work.vectors_bytes = layout->bytes - work.vectors_offset;
    work.args.layout = NULL;
    work.args.beside = NULL;
    return work;
}

static bool suits_tiles(const expert_work *work) {
    return !is_float_format(work->first.layout.format) && !is_float_format(work->second.layout.format);
}

static void project(const op_batch *batch, product_work work) {
    if (is_long_ubatch(batch) && suits_tiles(&work.experts)) {
        cuda_tile_products(batch, &work);
    } else {
        cuda_stream_products(batch, &work);
    }
}

void cuda_expert_ffn(const op_batch *batch, const expert_ffn_args *a) {
    if (a->most_jobs == 0) return;
    product_work down = {.experts = describe_experts(a, false)};
    if (a->beside) down.dense = all_products(batch, a->beside);
    project(batch, (product_work){.experts = describe_experts(a, true)});
    project(batch, down);
}
