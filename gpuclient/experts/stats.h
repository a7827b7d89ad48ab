/* What the experts report: totals, and the choices in force. */
#pragma once

#include "base/base.h"

typedef struct {
    uint64_t uses, hits; /* in decode */
    uint64_t copied, computed, predicted, predictions_used, filled, evicted;
    uint64_t link_bytes, prefill_link_bytes; /* weights that went to the device, outside prefill and in it */
    uint64_t prefill_ahead_bytes;            /* the part of prefill_link_bytes that went a layer ahead */
    uint64_t prefill_computed;               /* uses that a daemon computed in prefill */
    uint64_t requests, request_ns;           /* decode layers with a miss to answer, and the time until the answer */
    uint64_t blocked_ns;                     /* the part of request_ns in which the answering thread did nothing else */
    uint64_t resumed_steps;

    uint64_t prediction_depth;
    uint64_t pinned_bytes;
    double copy_share;
    bool is_misread; /* the device saw other bytes in a pinned range, which ended the pinning */
} experts_stats;
