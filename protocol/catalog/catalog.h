/* Where each routed expert lies in the file, and how it is laid out in memory. The daemon and the client derive the
 * same catalog from the same header. It is read-only once created, and borrows the gguf. */
#pragma once

#include "gguf/gguf.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MOST_LAYERS = 256, MOST_EXPERTS = 1024, MOST_WIDTH = 1 << 16 };
enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_PARTS };

/* The F32 vectors that an expert may have beside its matrices. A matrix's result is multiplied by its scale, which is
 * one float, and then takes its bias. The client applies down's scale with the routing weights. Each kind is in the
 * order of the parts. */
enum { GATE_SCALE, UP_SCALE, GATE_BIAS, UP_BIAS, DOWN_BIAS, EXPERT_VECTORS };

/* These values travel on the wire. */
typedef enum {
    ACT_SILU,         /* silu(gate) * up */
    ACT_GELU,         /* gelu(gate) * up */
    ACT_OFFSET_SWISH, /* gate * sigmoid(alpha * gate) * (up + 1) */
    ACT_KINDS
} act_kind;

/* How a feed-forward block joins its gate and up projections. */
typedef struct {
    uint32_t kind; /* an act_kind */
    float alpha;
    float limit; /* first clamps `gate` to at most this, and `up` to plus or minus this; or 0 for no limit */
} act_fn;

/* An expert is its three matrices, as in the file, each on a 256-byte boundary, and then its vectors, each on a 16-byte
 * one. `bytes` is a whole number of pages, so memory can be pinned up to any expert. */
typedef struct {
    uint32_t width, ffn_width; /* multiples of 32 */
    uint32_t formats[EXPERT_PARTS];
    uint64_t offsets[EXPERT_PARTS];
    uint64_t vector_offsets[EXPERT_VECTORS]; /* 0 for a vector that the expert lacks */
    uint64_t bytes;
} expert_layout;

typedef struct {
    bool has_experts;
    expert_layout layout;
    uint64_t host_offset; /* of expert 0 in the daemon's memory; the others follow */
    const gguf_tensor *tensors[EXPERT_PARTS];
    const gguf_tensor *vectors[EXPERT_VECTORS]; /* [experts][expert_vector_length]; or NULL */
    uint32_t next_expert_layer;                 /* the first later layer of the body that has experts, or past all */
} catalog_layer;

typedef struct catalog {
    const gguf *file;
    /* The body gives the model's logits. After it may come one more layer, the first block of a draft head. */
    uint32_t layer_count, body_layer_count;
    uint32_t block_count;       /* with all the blocks of the head */
    const struct catalog *body; /* the same without the head's layer, or this very one */
    uint32_t expert_count;      /* in each layer that has any; 0 in a dense model */
    uint32_t width, largest_ffn_width;
    uint64_t largest_expert_bytes, host_bytes;
    catalog_layer layers[MOST_LAYERS];
} catalog;

typedef struct {
    uint32_t shard;
    uint64_t offset, bytes;
} file_extent;

/* Refuses a file that is not a language model. An error names the file. */
catalog *catalog_create(const gguf *file, error *err);
void catalog_destroy(catalog *c);

/* Opens a draft head's file, before the model's catalog is made. Blocks of the model's own architecture are attached to
 * `file`, which from then on is as if it had always held them. Any other file is left in `separate`. An error names the
 * head's file, and leaves `file` as it was. */
bool catalog_open_head(gguf *file, const char *path, gguf **separate, error *err);

/* The floats in one of an expert's EXPERT_VECTORS. */
uint32_t expert_vector_length(const expert_layout *layout, uint32_t vector);

file_extent catalog_extent(const catalog *c, uint32_t layer, uint32_t expert, uint32_t part);
uint64_t catalog_host_offset(const catalog *c, uint32_t layer, uint32_t expert);
/* The bytes of all the experts in layers `first` to `last`, both included. */
uint64_t catalog_layers_bytes(const catalog *c, uint32_t first, uint32_t last);

/* ---- What a model is; docs/internals/same-model.md has the design, and digest.h the third mark. */

/* Hashes the tensor directory and three samples of every tensor, whatever the file's name and however it is split.
 * Equal fingerprints mean one layout, and do not prove equal weights. Saved counts of use are named by it, so it must
 * never change. */
bool catalog_fingerprint(const catalog *c, uint64_t *fingerprint, error *err);
/* Names these very local files in their present state, and is never 0: two processes with one fingerprint and one stamp
 * have the same bytes open. Fails if the files have changed since they were opened. */
bool catalog_stamp(const catalog *c, uint64_t *stamp, error *err);
/* Names the socket of these files' daemon. Unlike the stamp it outlasts a rename or a chmod, and proves nothing. */
uint64_t catalog_file_identity(const catalog *c);

#ifdef __cplusplus
}
#endif
