/* Runs one scene on the back end under test and on ref/, and compares what it records. A scene draws its inputs from
 * the rig's seed, so every run of it sees the same ones. The back end must also repeat its own bits token by token,
 * and with another thread count; and a GPU that is halted must write nothing. A long piece of a prompt runs on the
 * plain paths too. */
#pragma once

#include "ops/target.h"
#include "ref/ref.h"

enum { MOST_SCENE_TOKENS = 160, MOST_BLOCKS = 512, MOST_RECORDS = 64 };
#define EXACT 0.0f
#define REPEATABLE INFINITY /* compared only with the same back end */

typedef struct {
    uint32_t token_count;
    bool is_prompt;
    bool is_one_batch; /* its tokens cannot be run apart */
    bool has_fast_decode;
} scene_shape;

typedef struct {
    const char *name;
    void *data;
    size_t bytes;
    float tolerance;      /* a share of the reference's largest magnitude, or one of the two above */
    size_t most_outliers; /* floats that may be further off */
} record;

typedef struct rig {
    backend *b;
    uint64_t seed;
    uint32_t token_count;
    bool is_prompt;
    bool rounds_prompts;      /* a prompt on a GPU, which may go through 16-bit tensor cores */
    bool is_live;             /* false while halted, when ops write nothing */
    const struct rig *tested; /* in the reference's run, the back end's; otherwise NULL */

    /* The rig's own. */
    uint32_t batch;
    step current;
    token_place places[MOST_SCENE_TOKENS], *device_places;
    struct {
        uint8_t *data;
        size_t bytes;
    } blocks[MOST_BLOCKS];
    record records[MOST_RECORDS];
    size_t block_count, record_count;
} rig;

typedef void scene(rig *r, const void *argument);
void check_scene(scene *play, const void *argument, scene_shape shape);
backend *tested_backend(void);

/* ---- Steps. `first` is each step's first token. Token t is at position 0 of sequence t, until rig_place. */

#define FOR_EACH_STEP(r, first) for (size_t first = 0; rig_begin_step(r, first); (first) += (r)->batch)
/* Sizes the op's scratch, gives it exactly that much, dirty, and runs it to its end. */
#define RUN(r, op, ...)                                                                                                \
    do {                                                                                                               \
        op_needs needs = {0};                                                                                          \
        step sizing = (r)->current;                                                                                    \
        sizing.ops = &sizing_ops, sizing.context = &needs;                                                             \
        sizing_ops.op(&sizing, __VA_ARGS__);                                                                           \
        if (rig_before_op(r, needs.scratch_bytes)) (r)->b->ops->op(&(r)->current, __VA_ARGS__);                        \
        rig_after_op(r);                                                                                               \
    } while (0)

void rig_place(rig *r, const token_place *places);
bool rig_begin_step(rig *r, size_t first);
bool rig_before_op(rig *r, uint64_t scratch_bytes);
void rig_after_op(rig *r);

/* ---- The device's memory, which lasts to the end of the run. */

/* Filled with a large finite float, which shows what an op failed to write. */
void *rig_dirty(rig *r, size_t bytes);
void *rig_pinned(rig *r, size_t bytes);
void *rig_upload(rig *r, const void *from, size_t bytes);
void rig_copy(rig *r, void *to, const void *from, size_t bytes);
/* A copy on the host, for the caller to free. */
void *rig_download(rig *r, const void *from, size_t bytes);
/* The same number for the same place in any run. */
uint64_t rig_name_address(const rig *r, const void *address);

/* ---- Seeded inputs. */

uint32_t rig_below(rig *r, uint32_t limit);
/* On the host, for the caller to free. */
float *rig_host_floats(rig *r, size_t count, float least, float most);
float *rig_floats(rig *r, size_t count, float least, float most);
uint8_t *rig_blocks(rig *r, uint32_t format, size_t count, float spread);
/* Starts as oddly as a block may. */
matrix rig_matrix(rig *r, uint32_t format, uint32_t columns, uint32_t rows);
activation rig_activation(rig *r, size_t row_count, uint32_t width);
/* Packed by the back end. Its groups differ in size, and some are zero or all at the peak. */
activation rig_input(rig *r, uint32_t width);
activation activation_from(activation a, size_t first_token);

/* ---- Results. */

/* Takes `data`, which is from malloc. */
record *rig_keep(rig *r, const char *name, void *data, size_t bytes, float tolerance);
void rig_record(rig *r, const char *name, const void *from, size_t word_count, float tolerance);
/* Also checks that the packed form is that of these very floats. */
void rig_record_activation(rig *r, const char *name, activation a, float tolerance);

extern const uint32_t block_formats[];
extern const size_t block_format_count;
