/* Every byte that a load will take, as a pure function of the header, the settings and the budget. It reads no weight,
 * and asks nothing of the machine. */
#pragma once

#include "flags/flags.h"
#include "model/model.h"

#define ASSUMED_CUDA_VRAM_BYTES (512 * MIB)
#define ASSUMED_CUDA_RAM_BYTES (256 * MIB)

enum { MOST_PLAN_POOLS = 20, MOST_PLAN_NOTICES = 10, MOST_CHECKPOINTS = 64 };

/* On a GPU an expert's kernel gains from many tokens, and each sees only a few of a ubatch's. */
enum { LEAST_UBATCH = 128, USUAL_UBATCH = 512, STREAMING_UBATCH = 2048 };

/* FROM_AUTOMATIC, which is 0, leaves the value to the plan. It never changes any other. */
typedef struct {
    uint64_t value;
    setting_source source;
} choice;

typedef struct {
    choice context;       /* of all sequences together, and at least their number. 0 is the trained length */
    choice sequences;     /* 1 to MOST_SEQUENCES */
    choice batch_tokens;  /* at least ubatch_tokens */
    choice ubatch_tokens; /* 1 to MOST_UBATCH_TOKENS */
    choice device_layers; /* 0 is the CPU back end; the layer count or more is all */
    choice cache_experts; /* for each layer. An automatic cache may hold a part of one more */
    choice key_format, value_format;
    choice has_kv_on_host;
    choice embeddings; /* an embeddings_tier */
    choice miss, prefetch;
    choice pin_bytes;
    bool has_remote_daemon;           /* over a network */
    choice may_shrink, least_context; /* of an automatic context; the least is for each sequence */

    /* Only for a program that keeps conversations, through a scheduler. */
    bool serves;
    bool has_one_conversation; /* so that none is saved, unless that is asked for */
    choice checkpoints;        /* for each sequence, up to MOST_CHECKPOINTS */
    choice saved_bytes;        /* for conversations that have left their sequence */
    /* The caller's bound on what it allocates for connections, requests and replies. */
    uint64_t (*request_bytes)(const gguf *g, uint32_t sequence_count, uint32_t context);
} plan_settings;

typedef struct {
    bool is_gpu;
    uint64_t vram_bytes, ram_bytes;           /* the most that the client may take of each */
    uint64_t cuda_vram_bytes, cuda_ram_bytes; /* what the context and its libraries take; counted within those */
    uint64_t pinnable_bytes;                  /* of the experts, on a GPU, unless the user says otherwise */
    bool lacks_daemon; /* none holds the experts yet, so that one must find room in `ram_bytes` too */
} plan_budget;

typedef enum { TIER_VRAM, TIER_RAM, TIER_DAEMON, TIER_FILE, TIER_COUNT } memory_tier;

/* A name occurs once in each place. */
typedef struct {
    const char *name;
    memory_tier where;
    uint64_t bytes;
    char detail[112]; /* for a person: what is in it */
} plan_pool;

typedef struct {
    bool fits;
    plan_budget budget;
    plan_settings settings; /* with every value filled in */
    model_facts facts;

    uint32_t pool_count;
    plan_pool pools[MOST_PLAN_POOLS];
    uint64_t totals[TIER_COUNT];
    uint32_t cache_slots;
    uint32_t span_tokens; /* whole ubatches that may go through each layer together */

    uint32_t notice_count;
    char notices[MOST_PLAN_NOTICES][200];

    /* When it does not fit: where, by how much, and flags with which it would, to follow the user's own. TIER_DAEMON
     * means that the client fits, and leaves too little RAM for the experts. */
    memory_tier short_tier;
    uint64_t shortfall_bytes;
    char remedy[200];
    bool needs_other_daemon; /* the experts find no room, even with those flags: they need the disk, or another host */
    uint64_t daemon_ram_bytes; /* then a value for `expertd --ram` that fits, or 0 if none does */

    /* What to load. */
    model_settings model;
    experts_config experts;
    model_sizes sizes;
} plan;

/* Fails for a model that cannot run, or a setting that it cannot obey; not for want of memory. */
bool plan_make(plan *out, const catalog *c, const plan_settings *settings, const plan_budget *budget, error *err);
const char *memory_tier_name(memory_tier where);
/* The saved_bytes, in whole MiB, that hold so many conversations of `token_count` tokens with their checkpoints. */
uint64_t plan_saved_bytes(const plan *p, uint32_t token_count, uint32_t conversation_count);
/* What no setting changes. Fails as plan_make does for a model that cannot run. */
bool plan_describe_model(model_facts *facts, const catalog *c, error *err);
