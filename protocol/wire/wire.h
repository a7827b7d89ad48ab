/* The messages between a client and the daemon. No I/O. All numbers are little endian.
 *
 * A message is a wire_header and a body. The client sends requests, and the daemon answers each one, in order, with
 * the same kind and id, or with WIRE_ERROR and a line of text.
 *
 *   kind      request                                      reply
 *   HELLO     the client's id, 8 bytes                     wire_welcome
 *   STATUS    nothing                                      wire_status, then the model's path
 *   FETCH     wire_range of a layer's expert               those bytes, laid out as in the catalog
 *   COMPUTE   wire_compute, f32 [tokens][width]            f32 [uses][width], each expert's output unweighted
 *   SUMS      wire_sums, its uses, f32 [tokens][width]     f32 [tokens][width], the weighted sums
 *   MODEL     nothing                                      wire_model, a gguf_shard_size each, then the file's name
 *   HEADER    wire_range of a shard's header               those bytes
 *   TENSOR    wire_range of a tensor, numbered by name     those bytes
 *   ROWS      wire_rows of a tensor                        those rows, in that order
 *   DIGEST    nothing                                      wire_digest, after a turn of work on it
 *
 * A body has exactly its length, and any change to one is a new version. docs/reference/wire.md gives the offsets. */
#pragma once

#include "catalog/catalog.h"

enum { WIRE_MAGIC = 0x44505845 /* "EXPD" */, WIRE_VERSION = 2 };
enum { WIRE_MOST_USES = 256, WIRE_MOST_HINTS = 16, WIRE_MOST_SUM_USES = 1 << 15, WIRE_MOST_RANGE_BYTES = 1 << 20 };

typedef enum {
    WIRE_ERROR,
    WIRE_HELLO,
    WIRE_STATUS,
    WIRE_FETCH,
    WIRE_COMPUTE,
    WIRE_SUMS,
    WIRE_MODEL,
    WIRE_HEADER,
    WIRE_TENSOR,
    WIRE_ROWS,
    WIRE_DIGEST,
    WIRE_KIND_COUNT
} wire_kind;

/* The first six bytes, and WIRE_ERROR, stay the same in every version. */
typedef struct {
    uint32_t magic;
    uint16_t version, kind;
    uint64_t session; /* from the reply to HELLO; it differs after a restart, which some transports hide */
    uint64_t id;
} wire_header;

enum { WIRE_READS_DISK = 1, WIRE_LOCKS_MEMORY = 2 };

typedef struct {
    uint64_t fingerprint;
    uint64_t loaded_bytes, ram_bytes; /* FETCH, COMPUTE and SUMS are refused until these are equal */
    uint64_t expert_bytes;            /* of the daemon's layers, in RAM or on disk */
    uint32_t first_layer, last_layer;
    uint32_t thread_count, flags;
    uint64_t stamp; /* of the daemon's files when it started */
} wire_welcome;

typedef struct {
    wire_welcome model;
    uint64_t uptime_ms, disk_bytes, overhead_bytes, huge_page_bytes;
    uint64_t fetch_count, fetch_bytes, model_bytes;
    uint64_t compute_count, sums_count, computed_experts, computed_bytes, compute_ns;
    uint64_t ram_hits, disk_misses, hinted_reads, hinted_hits; /* in experts; only with WIRE_READS_DISK */
    uint32_t client_count, connection_count, node_count;
    uint32_t layer_count; /* of the whole model */
} wire_status;

typedef struct {
    uint64_t digest;     /* 0 until it is known */
    uint64_t stamp;      /* of the daemon's files as they are; 0 once they have changed */
    uint64_t left_bytes; /* that the daemon must still read for the digest */
} wire_digest;

typedef struct {
    uint64_t shard_count;
} wire_model;

typedef struct {
    uint32_t index;  /* a layer, a shard or a tensor */
    uint32_t expert; /* only in a FETCH */
    uint64_t offset, bytes;
} wire_range;

/* Only `count` rows travel, which take up to MOST_READ_ROWS_BYTES. */
typedef struct {
    uint32_t tensor, count;
    uint64_t rows[MOST_READ_ROWS];
} wire_rows;

typedef struct {
    uint32_t expert, token;
} wire_use;

/* An expert that a later request will probably use. A daemon ignores one outside its layers. */
typedef struct {
    uint32_t layer, expert;
} wire_hint;

/* Only `use_count` uses travel, which may be 0. Neighbouring uses of one expert share a reading of its weights. */
typedef struct {
    uint32_t layer;
    act_fn act;
    uint32_t token_count, use_count;
    uint32_t hint_count, reserved;
    wire_hint hints[WIRE_MOST_HINTS]; /* the likeliest first */
    wire_use uses[WIRE_MOST_USES];
} wire_compute;

typedef struct {
    uint32_t layer;
    act_fn act;
    uint32_t token_count, use_count;
} wire_sums;

/* Sorted by expert. A token's sum starts at 0, and takes weight * output for each of its uses in that order. */
typedef struct {
    uint32_t expert, token;
    float weight;
} wire_weighted_use;

#define WIRE_BYTES(value) ((slice){(const char *)&(value), sizeof(value)})

wire_header wire_header_for(wire_kind kind, uint64_t session, uint64_t id);
slice wire_compute_bytes(const wire_compute *request);
/* The fields that a COMPUTE shares with a SUMS. */
wire_sums wire_work_of(const wire_compute *request);
/* The most tokens in one SUMS: at least 16, and few enough that WIRE_MOST_SUM_USES allows 16 uses for each. */
uint32_t wire_most_sum_tokens(const catalog *c);
/* The longest message, in either direction, for this model. */
uint64_t wire_message_limit(const catalog *c);

/* Says which end to upgrade, in words that either may show. Returns false. */
bool wire_refuse_versions(uint32_t daemon_version, uint32_t client_version, error *err);
/* After wire_read_header has failed: whether that was for the version. */
bool wire_is_other_version(const wire_header *header);

/* Each reader copies what it checks, since a peer may still be able to write the message. */
bool wire_read_header(slice message, wire_header *header, slice *body, error *err);
bool wire_read_fixed(slice *body, void *out, size_t bytes, error *err);
/* Refuses bytes that are left over. */
bool wire_read_end(slice rest, error *err);
/* For FETCH, HEADER and TENSOR. */
bool wire_read_range(slice body, wire_kind kind, const catalog *c, wire_range *request, error *err);
bool wire_read_rows(slice body, const catalog *c, wire_rows *request, error *err);
bool wire_read_compute(slice body, const catalog *c, wire_compute *request, slice *inputs, error *err);
/* `uses` has room for WIRE_MOST_SUM_USES. */
bool wire_read_sums(slice body, const catalog *c, wire_sums *request, wire_weighted_use *uses, slice *inputs,
                    error *err);
