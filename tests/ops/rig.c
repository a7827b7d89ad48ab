/* The runs of a scene, and their comparison. */
#include "ops/rig.h"

#include "ops/heap_backend.h"

#include <stdlib.h>

enum { THREADS = 3, OTHER_THREADS = 1 };
typedef enum { PLAY_WHOLE, PLAY_APART, PLAY_HALTED, PLAY_WITHOUT_OPS } play_mode;

static backend *tested, *other_threads, *reference;

static void close_backends(void) {
    if (tested) tested->destroy(tested);
    if (other_threads) other_threads->destroy(other_threads);
    reference->destroy(reference);
}

backend *tested_backend(void) {
    if (tested) return tested;
    tested = open_tested_backend(THREADS);
    if (!tested->is_gpu) other_threads = open_tested_backend(OTHER_THREADS);
    reference = open_heap_backend(CPU_SCALAR, 1);
    atexit(close_backends);
    return tested;
}

void rig_place(rig *r, const token_place *places) {
    memcpy(r->places, places, r->token_count * sizeof *places);
    r->device_places = rig_upload(r, places, r->token_count * sizeof *places);
}

bool rig_begin_step(rig *r, size_t first) {
    if (first >= r->token_count) return false;
    r->current.token_count = MIN(r->batch, r->token_count - first);
    r->current.is_prompt = r->is_prompt;
    r->current.places = r->device_places + first;
    r->current.first = r->is_prompt ? r->places[first] : (token_place){UINT32_MAX, UINT32_MAX};
    return true;
}

bool rig_before_op(rig *r, uint64_t scratch_bytes) {
    r->current.scratch = scratch_bytes && r->b->is_gpu ? rig_dirty(r, scratch_bytes) : NULL;
    return r->current.ops != NULL;
}

void rig_after_op(rig *r) {
    error err;
    CHECK_OK(r->b->finish(r->b, QUEUE_MAIN, &err) && r->b->finish(r->b, QUEUE_COPY, &err), err);
    if (r->current.scratch) r->b->release(r->b, r->blocks[--r->block_count].data);
}

static rig *play_on(backend *b, play_mode mode, scene *play, const void *argument, scene_shape shape,
                    const rig *tested_run) {
    rig *r = calloc(1, sizeof *r);
    CHECK(r && shape.token_count <= MOST_SCENE_TOKENS);
    r->b = b;
    r->seed = 1000 + shape.token_count;
    r->token_count = shape.token_count;
    r->is_prompt = shape.is_prompt;
    r->rounds_prompts = shape.is_prompt && tested->is_gpu;
    r->is_live = mode == PLAY_WHOLE || mode == PLAY_APART;
    r->tested = tested_run;
    r->batch = mode == PLAY_APART ? 1 : shape.token_count;
    r->current = (step){.ops = mode == PLAY_WITHOUT_OPS ? NULL : b->ops, .context = b->context};
    r->current.halt = rig_upload(r, &(uint32_t){mode == PLAY_HALTED}, sizeof(uint32_t));

    token_place places[MOST_SCENE_TOKENS];
    for (uint32_t t = 0; t < shape.token_count; t++) {
        places[t] = shape.is_prompt ? (token_place){0, t} : (token_place){t, 0};
    }
    rig_place(r, places);
    rig_begin_step(r, 0);
    play(r, argument);
    while (r->block_count) b->release(b, r->blocks[--r->block_count].data);
    return r;
}

static void discard(rig *r) {
    for (size_t i = 0; i < r->record_count; i++) free(r->records[i].data);
    free(r);
}

static void compare_bits(const record *got, const record *wanted, const char *against) {
    const uint8_t *a = got->data, *b = wanted->data;
    for (size_t i = 0; i < got->bytes; i++) {
        if (a[i] == b[i]) continue;
        size_t word = i / 4;
        uint32_t a_bits = ((const uint32_t *)got->data)[word], b_bits = ((const uint32_t *)wanted->data)[word];
        FAIL("%s[%zu] is %08x (%.9g), but %08x (%.9g) %s", got->name, word, a_bits, ((const float *)got->data)[word],
             b_bits, ((const float *)wanted->data)[word], against);
    }
}

static void compare_floats(const record *got, const record *wanted) {
    const float *a = got->data, *b = wanted->data;
    size_t count = got->bytes / sizeof(float), outliers = 0;
    float peak = 0;
    for (size_t i = 0; i < count; i++) peak = fmaxf(peak, fabsf(b[i]));
    if (!(peak > 0 && peak < 1e10f)) FAIL("the reference's %s peaks at %g, and so proves nothing", got->name, peak);
    for (size_t i = 0; i < count; i++) {
        if (fabsf(a[i] - b[i]) <= got->tolerance * peak || ++outliers <= got->most_outliers) continue;
        FAIL("%s[%zu] is %.9g, but %.9g in the reference; %g of the peak %g is allowed", got->name, i, a[i], b[i],
             got->tolerance, peak);
    }
}

/* Discards `other`. */
static void compare(const rig *r, rig *other, const char *against) {
    CHECK(r->record_count && r->record_count == other->record_count);
    for (size_t i = 0; i < r->record_count; i++) {
        const record *got = &r->records[i], *wanted = &other->records[i];
        if (got->bytes != wanted->bytes)
            FAIL("%s has %zu bytes, but %zu %s", got->name, got->bytes, wanted->bytes, against);
        if (!other->tested || got->tolerance == EXACT) {
            compare_bits(got, wanted, against);
        } else if (!isinf(got->tolerance)) {
            compare_floats(got, wanted);
        }
    }
    discard(other);
}

static void check_plain_paths(backend *b, scene *play, const void *argument, scene_shape shape) {
    uint32_t fast_paths = *b->fast_paths;
    *b->fast_paths = 0;
    rig *r = play_on(b, PLAY_WHOLE, play, argument, shape, NULL);
    *b->fast_paths = fast_paths;
    compare(r, play_on(reference, PLAY_WHOLE, play, argument, shape, r), "in the reference, against the plain path");
    discard(r);
}

void check_scene(scene *play, const void *argument, scene_shape shape) {
    backend *b = tested_backend();
    rig *r = play_on(b, PLAY_WHOLE, play, argument, shape, NULL);
    compare(r, play_on(reference, PLAY_WHOLE, play, argument, shape, r), "in the reference");
    if (!shape.is_prompt && !shape.is_one_batch && shape.token_count > 1) {
        compare(r, play_on(b, PLAY_APART, play, argument, shape, NULL), "token by token");
    }
    if (other_threads) compare(r, play_on(other_threads, PLAY_WHOLE, play, argument, shape, NULL), "on one thread");
    discard(r);

    if (!b->is_gpu) return;
    if (shape.is_prompt ? shape.token_count > MOST_DECODE_TOKENS : shape.has_fast_decode)
        check_plain_paths(b, play, argument, shape);
    r = play_on(b, PLAY_HALTED, play, argument, shape, NULL);
    compare(r, play_on(b, PLAY_WITHOUT_OPS, play, argument, shape, NULL), "before a halted op");
    discard(r);
}
