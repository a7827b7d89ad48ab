/* What becomes of a miss. It is resolved once for each connection, by a pure function. Private to this module.
 *
 *   --miss    the host experts are   in decode                                      in prefill
 *   copy      all pinned             copies                                         ABSENT_COPIED
 *             partly pinned          copies, stages                                 ABSENT_COPIED
 *             mapped, or unmapped    stages                                         ABSENT_COPIED
 *   compute   any                    computes                                       ABSENT_COMPUTED
 *   auto      all pinned             copies the measured share, computes the rest   ABSENT_SPLIT
 *             partly pinned          the same, and computes all that are unpinned   ABSENT_SPLIT
 *             mapped                 computes                                       ABSENT_COPIED
 *             unmapped               stages if that is faster and the plan has      ABSENT_CHEAPER
 *                                    staging memory; or else computes
 *   in place  all pinned             has no miss                                    ABSENT_COMPUTED
 *             unmapped               computes                                       ABSENT_COMPUTED
 *
 *   --prefetch   predicts                                                   hints
 *   off          no                                                         no
 *   on           if any expert is pinned                                    if decode computes, and a daemon reads disk
 *   auto         the same, on a GPU that can miss, unless --miss compute    the same
 */
#pragma once

#include "experts/sizes.h"

/* How near the device the host experts are. */
typedef enum { REACH_UNMAPPED, REACH_MAPPED, REACH_PARTLY_PINNED, REACH_ALL_PINNED } host_reach;

typedef struct {
    miss_mode miss;
    prefetch_mode prefetch;
    host_reach reach;
    bool reads_in_place; /* only on the CPU, with --miss auto and no --prefetch on */
    bool is_gpu;
    bool has_staging; /* for decode; always under --miss copy */
    bool has_cache, caches_all;
    bool reads_disk; /* some daemon does */
} miss_facts;

/* What prefill does with the chosen experts that are not on the device. */
typedef enum {
    ABSENT_COPIED,
    ABSENT_COMPUTED,
    ABSENT_CHEAPER, /* all copied or all computed, since both ways share one connection */
    ABSENT_SPLIT    /* both ways at once */
} absent_rule;

typedef struct {
    uint32_t copy_share; /* of a decode layer's misses, out of COPY_SHARE_ALL */
    bool copies;         /* the device copies pinned misses itself */
    bool stages;         /* the host puts the other misses in staging, for the device to copy */
    bool computes;       /* a daemon computes misses */
    bool uses_mailbox;   /* for staging or computing */

    bool predicts;    /* the next layer's likely misses are copied early */
    bool tunes_depth; /* trials choose how many */
    bool hints;       /* predictions go to the daemon, to lead its reads from disk */

    bool fetches;     /* the fetcher's thread brings the cache's fills */
    bool fills_evict; /* a computed miss may earn a fill; a copied one is admitted from its landing slot */

    absent_rule absent;
    bool copies_ahead; /* a long span may copy the next layer's experts before their router has run */
} miss_paths;

typedef enum {
    PROBES_NONE,
    PROBES_FETCH,           /* only to pace the fetcher */
    PROBES_FETCH_OR_DAEMON, /* a FETCH against a COMPUTE, one after the other */
    PROBES_COPY_AND_DAEMON  /* the device's copies and a COMPUTE, side by side */
} probe_set;

probe_set miss_probes_needed(const miss_facts *facts);
/* `best_copy_share` is from 0 to 1, as those probes have found it. */
miss_paths miss_paths_resolve(const miss_facts *facts, double best_copy_share);
